# Written by deploy/render-manifests. Needs the Secrets of deploy/make-secrets.
---
# Source: sheaf/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "sheaf-coordinator"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: coordinator
spec:
  policyTypes: [Ingress, Egress]
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: coordinator
  ingress:
    - from: [{"podSelector":{}}]
      ports:
        - port: 50051
        - port: 8000
    - from: [{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}]
      ports:
        - port: 9090
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 5353, protocol: UDP}]
    - to: [{podSelector: {matchLabels: {"app.kubernetes.io/component":"worker","app.kubernetes.io/instance":"sheaf","app.kubernetes.io/name":"sheaf"}}}]
      ports: [{port: 50051}]
    - to: [{podSelector: {matchLabels: {"app.kubernetes.io/component":"valkey","app.kubernetes.io/instance":"sheaf","app.kubernetes.io/name":"sheaf"}}}]
      ports: [{port: 6379}]
---
# Source: sheaf/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "sheaf-worker"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: worker
spec:
  policyTypes: [Ingress, Egress]
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: worker
  ingress:
    - from: [{podSelector: {matchLabels: {"app.kubernetes.io/component":"coordinator","app.kubernetes.io/instance":"sheaf","app.kubernetes.io/name":"sheaf"}}}]
      ports: [{port: 50051}]
    - from: [{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}]
      ports:
        - port: 9090
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 5353, protocol: UDP}]
    - ports: [{port: 443}]
---
# Source: sheaf/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "sheaf-valkey"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: valkey
spec:
  policyTypes: [Ingress, Egress]
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: valkey
  ingress:
    - from: [{podSelector: {matchLabels: {"app.kubernetes.io/component":"coordinator","app.kubernetes.io/instance":"sheaf","app.kubernetes.io/name":"sheaf"}}}]
      ports: [{port: 6379}]
---
# Source: sheaf/templates/coordinator.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "sheaf-coordinator"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: coordinator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: coordinator
---
# Source: sheaf/templates/worker.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "sheaf-worker"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: worker
---
# Source: sheaf/templates/coordinator.yaml
apiVersion: v1
kind: Service
metadata:
  name: "sheaf"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
spec:
  type: ClusterIP
  ports:
    - {name: grpc, port: 50051}
    - {name: https, port: 8000}
  selector:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: coordinator
---
# Source: sheaf/templates/valkey.yaml
apiVersion: v1
kind: Service
metadata:
  name: "sheaf-valkey"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: valkey
spec:
  ports:
    - {name: valkey, port: 6379}
  selector:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: valkey
---
# Source: sheaf/templates/worker.yaml
apiVersion: v1
kind: Service
metadata:
  name: "sheaf-worker"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 50051}
  selector:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: worker
---
# Source: sheaf/templates/coordinator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "sheaf-coordinator"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: coordinator
spec:
  replicas: 2
  progressDeadlineSeconds: 3660
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: coordinator
        app.kubernetes.io/instance: sheaf
        app.kubernetes.io/name: sheaf
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 65532
        runAsGroup: 65532
        runAsUser: 65532
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: sheaf
              app.kubernetes.io/instance: "sheaf"
              app.kubernetes.io/component: coordinator
      terminationGracePeriodSeconds: 615
      containers:
        - name: coordinator
          image: "sheaf-cpu:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 5
          startupProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 60
          args:
            - coordinator
            - --workers=sheaf-worker:50051
            - "--http=0.0.0.0:8000"
            - "--listen=0.0.0.0:50051"
            - "--admin=0.0.0.0:9090"
            - --drain-timeout=600
            - --log-format=json
            - --drain-delay=5
            - --api-keys=/etc/sheaf/api-keys/api-keys
            - --tls-cert=/etc/sheaf/tls/tls.crt
            - --tls-key=/etc/sheaf/tls/tls.key
            - --tls-ca=/etc/sheaf/internal-tls/ca.crt
            - --tls-client-cert=/etc/sheaf/internal-tls/tls.crt
            - --tls-client-key=/etc/sheaf/internal-tls/tls.key
            - --store-ca=/etc/sheaf/internal-tls/ca.crt
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: "sheaf-valkey", key: password}
            - {name: SHEAF_STORE, value: "valkeys://:$(VALKEY_PASSWORD)@sheaf-valkey"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9090}
          resources:
            requests:
              cpu: 1
              memory: 1Gi
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
            - {name: api-keys, mountPath: /etc/sheaf/api-keys, readOnly: true}
            - {name: tls, mountPath: /etc/sheaf/tls, readOnly: true}
      volumes:
        - name: internal-tls
          secret: {secretName: "sheaf-internal-tls"}
        - name: api-keys
          secret: {secretName: "sheaf-api-keys"}
        - name: tls
          secret: {secretName: "sheaf-tls"}
---
# Source: sheaf/templates/worker.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "sheaf-worker"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: worker
spec:
  replicas: 2
  minReadySeconds: 35
  progressDeadlineSeconds: 4235
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
        app.kubernetes.io/instance: sheaf
        app.kubernetes.io/name: sheaf
        sheaf/worker: "true"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 65532
        runAsGroup: 65532
        runAsUser: 65532
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: sheaf
              app.kubernetes.io/instance: "sheaf"
              app.kubernetes.io/component: worker
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      terminationGracePeriodSeconds: 610
      containers:
        - name: worker
          image: "sheaf:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 5
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 3600
          args:
            - worker
            - "nvidia/Gemma-4-26B-A4B-NVFP4"
            - --devices=all
            - "--draft=auto"
            - "--listen=0.0.0.0:50051"
            - "--admin=0.0.0.0:9090"
            - --drain-timeout=600
            - --log-format=json
            - --tls-cert=/etc/sheaf/internal-tls/tls.crt
            - --tls-key=/etc/sheaf/internal-tls/tls.key
            - --tls-client-ca=/etc/sheaf/internal-tls/ca.crt
          env:
            - {name: HF_HUB_OFFLINE, value: "false"}
            - {name: SHEAF_HOST_KV, value: "3072MiB"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 9090}
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: 2
              memory: 8Gi
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: internal-tls
          secret: {secretName: "sheaf-internal-tls"}
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
# Source: sheaf/templates/valkey.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: "sheaf-valkey"
  labels:
    app.kubernetes.io/name: sheaf
    app.kubernetes.io/instance: "sheaf"
    app.kubernetes.io/component: valkey
spec:
  serviceName: sheaf-valkey
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: sheaf
      app.kubernetes.io/instance: "sheaf"
      app.kubernetes.io/component: valkey
  template:
    metadata:
      labels:
        app.kubernetes.io/component: valkey
        app.kubernetes.io/instance: sheaf
        app.kubernetes.io/name: sheaf
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 65532
        runAsGroup: 65532
        runAsUser: 65532
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: sheaf
              app.kubernetes.io/instance: "sheaf"
              app.kubernetes.io/component: valkey
      containers:
        - name: valkey
          image: "valkey/valkey:9.1.0"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command: [valkey-server]
          args: [
            --dir, /data, --save, "", --appendonly, "yes", --appendfsync, always,
            --maxmemory, "1gb", --maxmemory-policy, noeviction,
            --requirepass, $(VALKEYCLI_AUTH), --port, "0", --tls-port, "6379",
            --tls-cert-file, /etc/sheaf/internal-tls/tls.crt,
            --tls-key-file, /etc/sheaf/internal-tls/tls.key,
            --tls-auth-clients, "no", --tls-auto-reload-interval, "60",
          ]
          env:
            - name: VALKEYCLI_AUTH
              valueFrom:
                secretKeyRef: {name: "sheaf-valkey", key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          startupProbe:
            exec: {command: [valkey-cli, -e, --tls, --cacert, /etc/sheaf/internal-tls/ca.crt, ping]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            exec: {command: [valkey-cli, -e, --tls, --cacert, /etc/sheaf/internal-tls/ca.crt, ping]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [valkey-cli, -e, --tls, --cacert, /etc/sheaf/internal-tls/ca.crt, ping]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            limits:
              memory: 2560Mi
            requests:
              cpu: 250m
              memory: 1Gi
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/sheaf/internal-tls, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: internal-tls
          secret: {secretName: "sheaf-internal-tls"}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
