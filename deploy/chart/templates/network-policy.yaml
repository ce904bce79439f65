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

{{- define "sheaf.dns" -}}
[{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 5353, protocol: UDP}]
{{- end }}

{{- define "sheaf.reachWorkers" }}
    - to: {{ include "sheaf.peers" . }}
      ports: [{port: 50051}]
{{- end }}

{{- define "sheaf.reachHub" }}
    {{- if not .Values.modelVolume }}
    - ports: {{ include "sheaf.dns" . }}
    - ports: [{port: 443}]
    {{- end }}
    {{- with .Values.networkPolicy.workerEgress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- /* Every rank connects to every other, on ports that NCCL picks at random. */}}
{{- define "sheaf.workerPolicy" }}
{{- $ := first . }}
{{- $spansNodes := include "sheaf.spansNodes" $ }}
{{- $ranks := list $ (include "sheaf.rankRole" .) }}
{{ include "sheaf.policy" . }}
  ingress:
    - from: {{ include "sheaf.peers" (list $ "coordinator") }}
      ports: [{port: 50051}]
    {{- include "sheaf.admit" (list $.Values.networkPolicy.scrapers 9090) }}
    {{- if $spansNodes }}
    - from: {{ include "sheaf.peers" $ranks }}
    {{- end }}
  egress:
    {{- include "sheaf.reachHub" $ }}
    {{- if $spansNodes }}
    - to: {{ include "sheaf.peers" $ranks }}
{{- $all := include "sheaf.wholeSelector" . | fromYaml | dict "matchLabels" | dict "podSelector" | list | toJson }}
{{ include "sheaf.policy" $ranks }}
  ingress:
    - from: {{ $all }}
  egress:
    - to: {{ $all }}
    {{- if $.Values.modelVolume }}
    - ports: {{ include "sheaf.dns" $ }}
    {{- end }}
    {{- include "sheaf.reachHub" $ }}
    {{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $external := .Values.valkey.external }}
{{ include "sheaf.policy" (list $ "coordinator") }}
  ingress:
    {{- include "sheaf.admit" (list $policy.clients 50051 8000) }}
    {{- if (.Values.ingress).enabled }}
    {{- include "sheaf.admit" (list .Values.ingress.controllers 8000) }}
    {{- end }}
    {{- include "sheaf.admit" (list $policy.scrapers 9090) }}
  egress:
    - ports: {{ include "sheaf.dns" $ }}
    {{- include "sheaf.forEachModel" (list $ "sheaf.reachWorkers") }}
    {{- if $external.host }}
    - ports: [{port: {{ $external.port }}}]
    {{- else if include "sheaf.ownValkey" $ }}
    - to: {{ include "sheaf.peers" (list $ "valkey") }}
      ports: [{port: 6379}]
    {{- end }}
{{- include "sheaf.forEachModel" (list $ "sheaf.workerPolicy") }}
{{- if include "sheaf.ownValkey" $ }}
{{ include "sheaf.policy" (list $ "valkey") }}
  ingress:
    - from: {{ include "sheaf.peers" (list $ "coordinator") }}
      ports: [{port: 6379}]
{{- end }}
{{- end }}
