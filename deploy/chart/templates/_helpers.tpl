{{/* A template that takes a list wants the root context and a role: (list $ "worker"). */}}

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

{{/* A pod template, up to its containers and volumes. */}}
{{- define "sheaf.pod" -}}
{{- $ := first . }}
{{- $role := get $.Values (last .) -}}
metadata:
  labels:
    {{- merge (include "sheaf.selector" . | fromYaml) $role.podLabels | toYaml | nindent 4 }}
  {{- with $role.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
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
{{- end }}

{{- define "sheaf.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What the containers of both roles share. Takes the root context and "gpu" or "cpu". */}}
{{- define "sheaf.container" -}}
{{- $ := first . }}
{{- $name := list $.Values.image.registry (get $.Values.image (last .)) | compact | join "/" -}}
image: {{ printf "%s:%s" $name ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "sheaf.containerSecurity" . }}
{{- /* The admin port has no TLS, which Kubernetes' probes of gRPC could not speak. */}}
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
{{- (get (first .).Values (last .)).existingSecret | default $generated }}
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
      {{- include "sheaf.selector" . | nindent 6 }}
{{- end }}
