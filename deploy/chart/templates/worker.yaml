{{- /*
The value of --host-kv. A pod often has a request and no limit, and its cgroup would then offer it
the whole node. Each process takes about 2 GiB for itself. With --expert-memory the experts may
take all the rest, so the value is 0.
*/}}
{{- define "sheaf.hostKv" -}}
{{- $memory := dig "requests" "memory" (dig "limits" "memory" 0 (.resources | default dict)) (.resources | default dict) | toString }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[a-zA-Z]*$" $memory }}
{{- $mib := divf (mulf (trimSuffix $unit $memory) (get $units $unit | default 0)) 1048576 }}
{{- $spare := subf $mib (mul 2048 (add1 .gpus)) | mulf 0.75 | int64 }}
{{- $offloads := list .extraArgs .extraEnv | toJson | regexMatch "(?i)expert.memory" }}
{{- $asked := dig "hostKv" "auto" . | toString }}
{{- if ne $asked "auto" }}
{{- regexReplaceAll "([MG]i?)$" $asked "${1}B" }}
{{- else if and .gpus (gt $spare 0) (not $offloads) }}
{{- $spare }}MiB
{{- else }}
{{- 0 }}
{{- end }}
{{- end }}

{{- /* A worker's pod. Given the role from sheaf.rankRole, the pod on each of its other nodes. */}}
{{- define "sheaf.modelPod" -}}
{{- $ := first . }}
{{- $serves := last . | hasPrefix "worker" }}
{{- $worker := $.Values.worker }}
{{- $spansNodes := include "sheaf.spansNodes" $ }}
{{- $rankArgs := $.Values.draft | default "auto" | printf "--draft=%s" | list }}
{{- if $.Values.noImages }}{{ $rankArgs = append $rankArgs "--no-images" }}{{ end }}
{{- with $.Values.imageTokens }}{{ $rankArgs = int . | printf "--image-tokens=%d" | append $rankArgs }}{{ end }}
{{- $resources := deepCopy ($worker.resources | default dict) }}
{{- if $worker.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $worker.gpus)) }}
{{- end }}
{{- include "sheaf.pod" . }}
  terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 10 }}
  containers:
    - name: {{ $serves | ternary "worker" "rank" }}
      {{- include "sheaf.container" (list $ ($worker.gpus | empty | ternary "cpu" "gpu")) | nindent 6 }}
      {{- if $serves }}
      {{- include "sheaf.probes" $ | nindent 6 }}
      startupProbe:
        httpGet: {path: /readyz, port: admin}
        periodSeconds: 1
        timeoutSeconds: 2
        failureThreshold: {{ int $worker.startSeconds }}
      args:
        - worker
        - {{ quote $.Values.model }}
        - --devices={{ $worker.gpus | empty | ternary "cpu" "all" }}
        {{- range $rankArgs }}
        - {{ quote . }}
        {{- end }}
        {{- include "sheaf.serverArgs" $ | nindent 8 }}
        - --tls-cert=/etc/sheaf/internal-tls/tls.crt
        - --tls-key=/etc/sheaf/internal-tls/tls.key
        - --tls-client-ca=/etc/sheaf/internal-tls/ca.crt
        {{- if $spansNodes }}
        - --ranks={{ mul $worker.nodes $worker.gpus }}
        - {{ printf "--rank-listen=%s:50052" $.Values.listenHost | quote }}
        - --rank-token=/etc/sheaf/rank-token/token
        {{- end }}
        {{- with $worker.extraArgs }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- else }}
      {{- /* It needs no probes: if a rank stalls, the worker stops, and its group with it. */}}
      args:
        - rank
        - {{ quote $.Values.model }}
        - --devices=all
        {{- range $rankArgs }}
        - {{ quote . }}
        {{- end }}
        - --join=$(LWS_LEADER_ADDRESS):50052
        - --rank-token=/etc/sheaf/rank-token/token
        - --drain-timeout={{ add $.Values.drainSeconds 5 }}
        - --log-format=json
      {{- end }}
      env:
        - {name: HF_HUB_OFFLINE, value: {{ $.Values.modelVolume | empty | not | quote }}}
        - {name: SHEAF_HOST_KV, value: {{ include "sheaf.hostKv" $worker | quote }}}
        {{- if or $.Values.hub.token $.Values.hub.existingSecret }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ include "sheaf.secretName" (list $ "hub") | quote }}, key: token}
        {{- end }}
        {{- with $worker.extraEnv }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- if $serves }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: admin, containerPort: 9090}
      {{- end }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      volumeMounts:
        {{- if $serves }}
        - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
        {{- end }}
        {{- if $spansNodes }}
        - {name: rank-token, mountPath: /etc/sheaf/rank-token, readOnly: true}
        {{- end }}
        - {name: cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if $.Values.modelVolume }}
        - {name: models, mountPath: /models, readOnly: true}
        {{- end }}
        {{- with $worker.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    {{- if $serves }}
    {{- include "sheaf.internalTlsVolume" $ | nindent 4 }}
    {{- end }}
    {{- if $spansNodes }}
    - name: rank-token
      secret: {secretName: {{ include "sheaf.secretName" (list $ "rankToken") | quote }}}
    {{- end }}
    - name: cache
      {{- $.Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $worker.sharedMemory }}}
    {{- with $.Values.modelVolume }}
    - name: models
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with $worker.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "sheaf.workerDeployment" -}}
{{- $ := first . }}
{{- $worker := $.Values.worker -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sheaf.metadata" . | nindent 2 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  minReadySeconds: {{ int $worker.minReadySeconds }}
  progressDeadlineSeconds: {{ add $.Values.drainSeconds $worker.startSeconds $worker.minReadySeconds }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $worker.maxSurge }}
      maxUnavailable: {{ $worker.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "sheaf.selector" . | nindent 6 }}
  template:
    {{- include "sheaf.modelPod" . | nindent 4 }}
{{- end }}

{{- /* Its controller makes a Service with the set's name, so the set can't be RELEASE-worker. */}}
{{- define "sheaf.leaderWorkerSet" -}}
{{- $ := first . }}
{{- $worker := $.Values.worker }}
{{- $rankRole := include "sheaf.rankRole" . }}
{{- if or (not $worker.gpus) (gt (mul $worker.nodes $worker.gpus) 64) }}
{{- fail "with worker.nodes above 1, worker.gpus must be 1 or more, and their product at most 64" }}
{{- end }}
{{- if gt (len (print $.Release.Name "-" $rankRole)) 48 }}
{{- fail (printf "RELEASE-%s is longer than 48 characters, which is too long for its pods' labels" $rankRole) }}
{{- end -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "sheaf.metadata" (list $ $rankRole) | nindent 2 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  {{- /* The leader is ready only once the others have joined it. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: {{ $worker.maxSurge }}
      maxUnavailable: {{ $worker.maxUnavailable }}
  leaderWorkerTemplate:
    size: {{ $worker.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "sheaf.modelPod" . | nindent 6 }}
    workerTemplate:
      {{- include "sheaf.modelPod" (list $ $rankRole) | nindent 6 }}
{{- end }}

{{- define "sheaf.workers" }}
---
{{ include (include "sheaf.spansNodes" (first .) | empty | ternary "sheaf.workerDeployment" "sheaf.leaderWorkerSet") . }}
---
{{ include "sheaf.disruptionBudget" . }}
{{- end }}

{{- include "sheaf.forEachModel" (list $ "sheaf.workers") }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sheaf.metadata" (list $ "worker") | nindent 2 }}
spec:
  clusterIP: None
  {{- /* Coordinators ask a worker whether it is ready, and so need not wait for DNS when it is. */}}
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 50051}
  selector:
    {{- /* The pods of 0.1.0 lack the label that all models share. */}}
    {{- if .Values.extraModels }}
    {{- include "sheaf.allWorkers" $ | nindent 4 }}
    {{- else }}
    {{- include "sheaf.selector" (list $ "worker") | nindent 4 }}
    {{- end }}
