{{- /*
A generated Secret, given the root context, a section of the values and new contents. An upgrade keeps
the old contents. It is immutable, so a tool that renders without reading the cluster gets an error
where it would otherwise replace every key.
*/}}
{{- define "sheaf.secret" }}
{{- $ := first . }}
{{- $section := index . 1 }}
{{- $old := lookup "v1" "Secret" $.Release.Namespace (include "sheaf.secretName" (list $ $section)) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "sheaf.metadata" (list $ (kebabcase $section)) | nindent 2 }}
immutable: true
data:
  {{- range $key, $text := last . }}
  {{ $key }}: {{ dig "data" $key (b64enc $text) $old }}
  {{- end }}
{{- end }}

{{- /* Likewise a certificate, given a common name and DNS names. Its authority's key is not kept. */}}
{{- define "sheaf.certificate" }}
{{- $authority := genCA "Sheaf CA" 3650 }}
{{- $issued := genSignedCert (index . 2) (list "127.0.0.1") (index . 3) 3650 $authority }}
{{- $files := dict "ca.crt" $authority.Cert "tls.crt" $issued.Cert "tls.key" $issued.Key }}
{{- include "sheaf.secret" (append (slice . 0 2) $files) }}
{{- end }}

{{- define "sheaf.needsRankToken" }}{{ include "sheaf.spansNodes" (first .) }}{{ end }}

{{- $name := .Release.Name }}
{{- if gt (len $name) 45 }}
{{- fail "the release's name is longer than 45 characters, which is too long for its pods' names" }}
{{- end }}

{{- if not .Values.apiKeys.existingSecret }}
{{- $keys := dict "default" (randAlphaNum 40) "coordinator" (randAlphaNum 40) }}
{{- $_ := set $keys "api-keys" (printf "default %s\ncoordinator %s\n" $keys.default $keys.coordinator) }}
{{- include "sheaf.secret" (list $ "apiKeys" $keys) }}
{{- end }}

{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $host := printf "%s.%s" $name .Release.Namespace }}
{{- $names := list $name $host (print $host ".svc") (print $host ".svc.cluster.local") "localhost" }}
{{- include "sheaf.certificate" (list $ "tls" $name $names) }}
{{- end }}

{{- if not .Values.internalTls.existingSecret }}
{{- $names := list (print $name "-worker") (print $name "-valkey") }}
{{- include "sheaf.certificate" (list $ "internalTls" "coordinator" $names) }}
{{- end }}

{{- if and (include "sheaf.ownValkey" $) (not .Values.valkey.existingSecret) }}
{{- include "sheaf.secret" (list $ "valkey" (dict "password" (randAlphaNum 40))) }}
{{- end }}

{{- if and (include "sheaf.forEachModel" (list $ "sheaf.needsRankToken")) (not (.Values.rankToken).existingSecret) }}
{{- include "sheaf.secret" (list $ "rankToken" (dict "token" (randAlphaNum 40))) }}
{{- end }}

{{- if and .Values.hub.token (not .Values.hub.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "sheaf.metadata" (list $ "hub") | nindent 2 }}
data:
  token: {{ b64enc .Values.hub.token | quote }}
{{- end }}
