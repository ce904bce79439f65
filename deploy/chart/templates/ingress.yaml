{{- with .Values.ingress }}
{{- if .enabled }}
{{- /* ingress-nginx would otherwise cap bodies at 1 MB and cut a long reply. Others ignore these. */}}
{{- $nginx := dict "backend-protocol" (ternary "HTTPS" "HTTP" $.Values.tls.enabled) "proxy-body-size" "64m" "proxy-read-timeout" "3600" }}
{{- $annotations := deepCopy (.annotations | default dict) }}
{{- range $key, $value := $nginx }}
{{- $_ := merge $annotations (dict (print "nginx.ingress.kubernetes.io/" $key) $value) }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "sheaf.metadata" (list $) | nindent 2 }}
  annotations:
    {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- /* Keys pass through it. With no Secret, the controller shows its own certificate. */}}
  tls:
    - hosts: [{{ required "ingress.host must be set" .host | quote }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ quote $.Release.Name }}, port: {number: 8000}}
{{- end }}
{{- end }}
