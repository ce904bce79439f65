{{/* A template that takes a list wants the root context and a role: (list $ "worker").
The workers of one of the extraModels have the role worker-NAME. Values that came after 0.1.0 may be
absent, as under `helm upgrade --reuse-values`. */}}

{{- define "sheaf.selector" -}}
app.kubernetes.io/name: sheaf
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- range rest . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* The name and labels of a role's object. */}}
{{- define "sheaf.metadata" -}}
name: {{ prepend (rest .) (first .).Release.Name | join "-" | quote }}
labels:
  {{- include "sheaf.selector" . | nindent 2 }}
{{- end }}

{{/* Selects the workers of every model. */}}
{{- define "sheaf.allWorkers" -}}
{{ include "sheaf.selector" (list .) }}
sheaf/worker: "true"
{{- end }}

{{/* Not empty if each worker takes several nodes. Takes a model's root context. */}}
{{- define "sheaf.spansNodes" -}}
{{- if gt (int .Values.worker.nodes) 1 }}yes{{ end }}
{{- end }}

{{/* The role of the pods on a worker's other nodes: ranks for worker, ranks-NAME for worker-NAME. */}}
{{- define "sheaf.rankRole" -}}
{{ regexReplaceAll "^worker" (last .) "ranks" }}
{{- end }}

{{/* Selects a role's pods, and for workers on several nodes the pods on all of them. */}}
{{- define "sheaf.wholeSelector" -}}
{{- $ := first . }}
{{- if and (include "sheaf.spansNodes" $) (regexMatch "^(worker|ranks)" (last .)) -}}
{{ include "sheaf.selector" (list $) }}
sheaf/ranks: {{ include "sheaf.rankRole" . }}
{{- else -}}
{{ include "sheaf.selector" . }}
{{- end }}
{{- end }}

{{/* Includes a template for each model, with the worker's role and a root context that has the
model's own values. Takes the root context and the template's name. */}}
{{- define "sheaf.forEachModel" }}
{{- $ := first . }}
{{- $template := last . }}
{{- include $template (list $ "worker") }}
{{- range $name, $own := $.Values.extraModels }}
{{- if gt (len (print $.Release.Name "-worker-" $name)) 63 }}
{{- fail (printf "extraModels: RELEASE-worker-%s is longer than 63 characters" $name) }}
{{- end }}
{{- $values := deepCopy $.Values }}
{{- $_ := set $values.worker "extraArgs" list }}
{{- $_ := unset $values "draft" }}
{{- $_ := unset $values "imageTokens" }}
{{- range $key, $value := $own }}
{{- if has $key (list "worker" "autoscaling") }}
{{- range $field, $given := $value }}{{ $_ := set (get $values $key) $field $given }}{{ end }}
{{- else }}
{{- $_ := set $values $key $value }}
{{- end }}
{{- end }}
{{- include $template (list (dict "Values" $values "Release" $.Release "Chart" $.Chart) (print "worker-" $name)) }}
{{- end }}
{{- end }}

{{- define "sheaf.serviceAccountName" -}}
{{- with .Values.serviceAccount }}{{ .name | default (.create | empty | ternary "" $.Release.Name) }}{{ end }}
{{- end }}

{{/* Not empty if the chart runs a Valkey of its own. */}}
{{- define "sheaf.ownValkey" -}}
{{- if and (dig "enabled" true .Values.valkey) (not .Values.valkey.external.host) }}yes{{ end }}
{{- end }}

{{/* A pod template, up to its containers and volumes. */}}
{{- define "sheaf.pod" -}}
{{- $ := first . }}
{{- $kind := last . | splitList "-" | first }}
{{- $role := get $.Values (eq $kind "ranks" | ternary "worker" $kind) }}
{{- $labels := merge (include "sheaf.selector" . | fromYaml) (include "sheaf.wholeSelector" . | fromYaml) }}
{{- if eq $kind "worker" }}
{{- $labels = include "sheaf.allWorkers" $ | fromYaml | merge $labels }}
{{- end }}
{{- $account := eq $kind "valkey" | ternary "" (include "sheaf.serviceAccountName" $) -}}
metadata:
  labels:
    {{- merge $labels $role.podLabels | toYaml | nindent 4 }}
  {{- with $role.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $account }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  automountServiceAccountToken: {{ and $account ($.Values.serviceAccount).mountToken | empty | not }}
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
    {{- range $key, $id := $.Values.podUser }}
    {{ $key }}: {{ int64 $id }}
    {{- end }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "sheaf.selector" . | nindent 10 }}
  {{- with $.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key := list "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" }}
  {{- with get $role $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- with $role.initContainers }}
  initContainers:
    {{- range . }}
    {{- $security := .securityContext | empty | ternary (include "sheaf.containerSecurity" $ | fromYaml) dict }}
    - {{ merge $security . | toJson }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "sheaf.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What the containers of Sheaf share. Takes the root context and "gpu" or "cpu". */}}
{{- define "sheaf.container" -}}
{{- $ := first . }}
{{- $name := list $.Values.image.registry (get $.Values.image (last .)) | compact | join "/" -}}
image: {{ printf "%s:%s" $name ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "sheaf.containerSecurity" . }}
{{- end }}

{{/* Probes use the plain admin port, because Kubernetes' gRPC probes can't speak TLS. */}}
{{- define "sheaf.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: admin}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /livez, port: admin}
  timeoutSeconds: 5
  {{- /* A process that is stuck has nothing to drain. */}}
  terminationGracePeriodSeconds: 5
{{- end }}

{{- define "sheaf.serverArgs" -}}
- {{ printf "--listen=%s:50051" .Values.listenHost | quote }}
- {{ printf "--admin=%s:9090" .Values.listenHost | quote }}
- --drain-timeout={{ int .Values.drainSeconds }}
- --log-format=json
{{- end }}

{{/* The name of the Secret for a section of the values, such as (list $ "apiKeys"). */}}
{{- define "sheaf.secretName" -}}
{{- $generated := printf "%s-%s" (first .).Release.Name (kebabcase (last .)) }}
{{- (get (first .).Values (last .) | default dict).existingSecret | default $generated }}
{{- end }}

{{- define "sheaf.valkeyPassword" -}}
valueFrom:
  secretKeyRef: {name: {{ include "sheaf.secretName" (list . "valkey") | quote }}, key: password}
{{- end }}

{{- define "sheaf.internalTlsVolume" -}}
- name: internal-tls
  secret: {secretName: {{ include "sheaf.secretName" (list . "internalTls") | quote }}}
{{- end }}

{{- define "sheaf.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sheaf.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sheaf.wholeSelector" . | nindent 6 }}
{{- end }}
