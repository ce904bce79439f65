{{- $role := list $ "coordinator" }}
{{- $coordinator := .Values.coordinator }}
{{- $external := .Values.valkey.external }}
{{- $ownValkey := include "sheaf.ownValkey" $ }}
{{- $hasPassword := or $ownValkey (and $external.host .Values.valkey.existingSecret) }}
{{- $store := printf "valkeys://:$(VALKEY_PASSWORD)@%s-valkey" .Release.Name }}
{{- with $external.host }}
{{- $login := empty $hasPassword | ternary "" (printf "%s:$(VALKEY_PASSWORD)@" $external.user) }}
{{- $store = printf "%s://%s%s:%v" (ternary "valkeys" "valkey" $external.tls) $login . $external.port }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sheaf.metadata" $role | nindent 2 }}
spec:
  replicas: {{ $coordinator.replicas }}
  {{- /* A coordinator is not ready before a first worker is. */}}
  progressDeadlineSeconds: {{ add .Values.worker.startSeconds 60 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "sheaf.selector" $role | nindent 6 }}
  template:
    {{- include "sheaf.pod" $role | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $coordinator.drainDelaySeconds .Values.drainSeconds 10 }}
      containers:
        - name: coordinator
          {{- include "sheaf.container" (list $ "cpu") | nindent 10 }}
          {{- include "sheaf.probes" $ | nindent 10 }}
          startupProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 60
          args:
            - coordinator
            - --workers={{ .Release.Name }}-worker:50051
            - {{ printf "--http=%s:8000" .Values.listenHost | quote }}
            {{- include "sheaf.serverArgs" $ | nindent 12 }}
            - --drain-delay={{ int $coordinator.drainDelaySeconds }}
            - --api-keys=/etc/sheaf/api-keys/api-keys
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/sheaf/tls/tls.crt
            - --tls-key=/etc/sheaf/tls/tls.key
            {{- end }}
            - --tls-ca=/etc/sheaf/internal-tls/ca.crt
            - --tls-client-cert=/etc/sheaf/internal-tls/tls.crt
            - --tls-client-key=/etc/sheaf/internal-tls/tls.key
            {{- if $ownValkey }}
            - --store-ca=/etc/sheaf/internal-tls/ca.crt
            {{- else if $external.caSecret }}
            - --store-ca=/etc/sheaf/valkey-ca/ca.crt
            {{- end }}
            {{- with $coordinator.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            {{- if $hasPassword }}
            - name: VALKEY_PASSWORD
              {{- include "sheaf.valkeyPassword" $ | nindent 14 }}
            {{- end }}
            {{- if or $ownValkey $external.host }}
            - {name: SHEAF_STORE, value: {{ quote $store }}}
            {{- end }}
            {{- with $coordinator.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9090}
          resources:
            {{- toYaml $coordinator.resources | nindent 12 }}
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
            - {name: api-keys, mountPath: /etc/sheaf/api-keys, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/sheaf/tls, readOnly: true}
            {{- end }}
            {{- if $external.caSecret }}
            - {name: valkey-ca, mountPath: /etc/sheaf/valkey-ca, readOnly: true}
            {{- end }}
            {{- with $coordinator.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "sheaf.internalTlsVolume" $ | nindent 8 }}
        - name: api-keys
          secret: {secretName: {{ include "sheaf.secretName" (list $ "apiKeys") | quote }}}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret: {secretName: {{ include "sheaf.secretName" (list $ "tls") | quote }}}
        {{- end }}
        {{- with $external.caSecret }}
        - name: valkey-ca
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $coordinator.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sheaf.metadata" (list $) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: grpc, port: 50051{{ if not .Values.tls.enabled }}, appProtocol: kubernetes.io/h2c{{ end }}}
    - {name: {{ ternary "https" "http" .Values.tls.enabled }}, port: 8000}
  selector:
    {{- include "sheaf.selector" $role | nindent 4 }}
---
{{ include "sheaf.disruptionBudget" $role }}
