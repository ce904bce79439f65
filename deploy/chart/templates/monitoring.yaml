{{- /* A file whose queries say RELEASE where they select this release's pods. */}}
{{- define "sheaf.queries" }}
{{- $ := first . }}
{{- $pods := printf "namespace='%s',job='%s'" $.Release.Namespace $.Release.Name }}
{{- $.Files.Get (last .) | replace "RELEASE" $pods }}
{{- end }}

{{- define "sheaf.monitoringMetadata" }}
  {{- include "sheaf.metadata" (list .) | nindent 2 }}
    {{- range $key, $value := .Values.monitoring.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "sheaf.monitoringMetadata" $ }}
spec:
  selector:
    matchLabels:
      {{- include "sheaf.selector" (list $) | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: {{ quote .Release.Name }}}
        - targetLabel: role
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: ([a-z]+).*
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sheaf.monitoringMetadata" $ }}
spec:
  {{- include "sheaf.queries" (list $ "files/alerts.yaml") | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
{{- $dashboard := include "sheaf.queries" (list $ "files/dashboard.json") | mustFromJson }}
{{- $title := printf "Sheaf: %s/%s" .Release.Namespace .Release.Name }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sheaf.monitoringMetadata" $ }}
    grafana_dashboard: "1"
data:
  sheaf-{{ .Release.Namespace }}-{{ .Release.Name }}.json: |
    {{- merge (dict "title" $title "uid" (sha1sum $title)) $dashboard | toJson | nindent 4 }}
{{- end }}
