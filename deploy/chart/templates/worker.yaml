{{- define "sheaf.workers" }}
{{- $role := . }}
{{- $ := first . }}
{{- $worker := $.Values.worker }}
{{- $resources := deepCopy ($worker.resources | default dict) }}
{{- if $worker.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $worker.gpus)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sheaf.metadata" $role | nindent 2 }}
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
      {{- include "sheaf.selector" $role | nindent 6 }}
  template:
    {{- include "sheaf.pod" $role | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 10 }}
      containers:
        - name: worker
          {{- include "sheaf.container" (list $ ($worker.gpus | empty | ternary "cpu" "gpu")) | nindent 10 }}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: {{ int $worker.startSeconds }}
          args:
            - worker
            - {{ quote $.Values.model }}
            - --devices={{ $worker.gpus | empty | ternary "cpu" "all" }}
            {{- include "sheaf.serverArgs" $ | nindent 12 }}
            - --tls-cert=/etc/sheaf/internal-tls/tls.crt
            - --tls-key=/etc/sheaf/internal-tls/tls.key
            - --tls-client-ca=/etc/sheaf/internal-tls/ca.crt
            {{- with $worker.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - {name: HF_HUB_OFFLINE, value: {{ $.Values.modelVolume | empty | not | quote }}}
            {{- if or $.Values.hub.token $.Values.hub.existingSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "sheaf.secretName" (list $ "hub") | quote }}, key: token}
            {{- end }}
            {{- with $worker.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 9090}
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if $.Values.modelVolume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- with $worker.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "sheaf.internalTlsVolume" $ | nindent 8 }}
        - name: cache
          {{- $.Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $worker.sharedMemory }}}
        {{- with $.Values.modelVolume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with $worker.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
{{ include "sheaf.disruptionBudget" $role }}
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
