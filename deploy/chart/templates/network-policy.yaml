{{- /* A role's policy, up to its rules. */}}
{{- define "sheaf.policy" -}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sheaf.metadata" . | nindent 2 }}
spec:
  policyTypes: [Ingress, Egress]
  podSelector:
    matchLabels:
      {{- include "sheaf.selector" . | nindent 6 }}
{{- end }}

{{- define "sheaf.peers" -}}
[{podSelector: {matchLabels: {{ include "sheaf.selector" . | fromYaml | toJson }}}}]
{{- end }}

{{- /* A rule with no peers would admit everyone. */}}
{{- define "sheaf.admit" }}
{{- if first . }}
    - from: {{ first . | toJson }}
      ports:
        {{- range rest . }}
        - port: {{ . }}
        {{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $external := .Values.valkey.external }}
{{- $coordinators := include "sheaf.peers" (list $ "coordinator") }}
{{- $dns := "[{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 5353, protocol: UDP}]" }}
{{ include "sheaf.policy" (list $ "coordinator") }}
  ingress:
    {{- include "sheaf.admit" (list $policy.clients 50051 8000) }}
    {{- include "sheaf.admit" (list $policy.scrapers 9090) }}
  egress:
    - ports: {{ $dns }}
    - to: {{ include "sheaf.peers" (list $ "worker") }}
      ports: [{port: 50051}]
    {{- if $external.host }}
    - ports: [{port: {{ $external.port }}}]
    {{- else }}
    - to: {{ include "sheaf.peers" (list $ "valkey") }}
      ports: [{port: 6379}]
    {{- end }}
{{ include "sheaf.policy" (list $ "worker") }}
  ingress:
    - from: {{ $coordinators }}
      ports: [{port: 50051}]
    {{- include "sheaf.admit" (list $policy.scrapers 9090) }}
  egress:
    {{- if not .Values.modelVolume }}
    - ports: {{ $dns }}
    - ports: [{port: 443}]
    {{- end }}
    {{- with $policy.workerEgress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- if not $external.host }}
{{ include "sheaf.policy" (list $ "valkey") }}
  ingress:
    - from: {{ $coordinators }}
      ports: [{port: 6379}]
{{- end }}
{{- end }}
