{{- define "sheaf.autoscaler" }}
{{- $role := . }}
{{- $ := first . }}
{{- with $.Values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "sheaf.metadata" $role | nindent 2 }}
spec:
  {{- if include "sheaf.spansNodes" $ }}
  scaleTargetRef:
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ $.Release.Name }}-{{ include "sheaf.rankRole" $role }}
  {{- else }}
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ last $role }}}
  {{- end }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- range $metric, $target := dict "requests_waiting" .waitingCalls "kv_usage_ratio" .kvUsage }}
    - type: Pods
      pods:
        metric: {name: sheaf_{{ $metric }}}
        target: {type: AverageValue, averageValue: {{ mulf $target 1000 | int }}m}
    {{- end }}
  {{- /* A worker's prefix cache is lost with it, so workers are removed one at a time. */}}
  behavior:
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
{{- end }}

{{- include "sheaf.forEachModel" (list $ "sheaf.autoscaler") }}
