{{- if include "sheaf.ownValkey" $ }}
{{- $role := list $ "valkey" }}
{{- $valkey := .Values.valkey }}
{{- $ping := "[valkey-cli, -e, --tls, --cacert, /etc/sheaf/internal-tls/ca.crt, ping]" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "sheaf.metadata" $role | nindent 2 }}
spec:
  serviceName: {{ .Release.Name }}-valkey
  replicas: 1
  selector:
    matchLabels:
      {{- include "sheaf.selector" $role | nindent 6 }}
  template:
    {{- include "sheaf.pod" $role | nindent 4 }}
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          {{- include "sheaf.containerSecurity" $ | nindent 10 }}
          command: [valkey-server]
          args: [
            --dir, /data, --save, "", --appendonly, "yes", --appendfsync, always,
            --maxmemory, {{ quote $valkey.maxMemory }}, --maxmemory-policy, noeviction,
            --requirepass, $(VALKEYCLI_AUTH), --port, "0", --tls-port, "6379",
            --tls-cert-file, /etc/sheaf/internal-tls/tls.crt,
            --tls-key-file, /etc/sheaf/internal-tls/tls.key,
            --tls-auth-clients, "no", --tls-auto-reload-interval, "60",
          ]
          env:
            - name: VALKEYCLI_AUTH
              {{- include "sheaf.valkeyPassword" $ | nindent 14 }}
          ports:
            - {name: valkey, containerPort: 6379}
          startupProbe:
            exec: {command: {{ $ping }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            exec: {command: {{ $ping }}}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: {{ $ping }}}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            {{- toYaml $valkey.resources | nindent 12 }}
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        {{- include "sheaf.internalTlsVolume" $ | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $valkey.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $valkey.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sheaf.metadata" $role | nindent 2 }}
spec:
  ports:
    - {name: valkey, port: 6379}
  selector:
    {{- include "sheaf.selector" $role | nindent 4 }}
{{- end }}
