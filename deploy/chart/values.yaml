# A Hugging Face ID[@REVISION][:FILE], or with modelVolume a path under /models.
model: ""
# Speculative decoding: auto, none, lookup, or a drafter's ID or path, written as for `model`.
draft: auto
# If true, images are refused, which leaves the vision tower's memory to the KV cache.
noImages: false
# The most tokens that an image becomes. 0: as the checkpoint says.
imageTokens: 0
# A volume that holds models, such as {persistentVolumeClaim: {claimName: models}}. It is mounted
# read-only at /models, and the workers then have no way to the hub.
modelVolume: {}
# The volume for downloads. By default each worker has an emptyDir, so a new pod downloads again.
cacheVolume: {}
# More models behind the same coordinators, each with workers of its own. An entry has a `model`,
# and may replace the values above and any key of `worker` and `autoscaling`. It inherits all but
# `draft`, `imageTokens` and worker.extraArgs. For example:
# {small: {model: Qwen/Qwen3-8B, worker: {replicas: 1}}}
extraModels: {}

hub:
  # For gated and private models: a token, or a Secret with the key `token`.
  token: ""
  existingSecret: ""

image:
  # The prefix of both images' names: REGISTRY/sheaf and REGISTRY/sheaf-cpu.
  registry: ""
  gpu: sheaf
  # For coordinators, and for workers with no GPU.
  cpu: sheaf-cpu
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# How long a pod that is told to stop lets its streams go on. It leaves as soon as it has none.
drainSeconds: 600
# Where the servers listen. On an IPv6 cluster, "[::]".
listenHost: 0.0.0.0

# The user of every pod. Where the cluster picks it, as OpenShift does, set each to null.
podUser:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532

# For workers and coordinators, as a cloud's workload identity needs. Sheaf itself never calls
# Kubernetes.
serviceAccount:
  create: false
  # An existing account's name. With `create`, the new account's, by default the release's name.
  name: ""
  annotations: {}
  mountToken: false

# Each existingSecret replaces one that the chart would generate.
apiKeys:
  # With the key `api-keys`, a file of lines TENANT KEY.
  existingSecret: ""
# TLS between clients and coordinators.
tls:
  enabled: true
  # With `tls.crt` and `tls.key`.
  existingSecret: ""
# TLS between coordinators, workers and Valkey.
internalTls:
  # With `tls.crt`, `tls.key` and `ca.crt`. The certificate is for servers and clients, its common
  # name is `coordinator`, and its DNS names are RELEASE-worker and RELEASE-valkey.
  existingSecret: ""
# The shared secret with which the nodes of one worker join each other.
rankToken:
  # With the key `token`, of 16 characters or more.
  existingSecret: ""

service:
  type: ClusterIP
  annotations: {}

# For the HTTP port.
ingress:
  enabled: false
  host: ""
  className: ""
  # With the host's `tls.crt` and `tls.key`. By default the controller uses its own.
  tlsSecret: ""
  annotations: {}
  # The ingress controller's pods, for the network policy: by default those of any namespace.
  controllers:
    - namespaceSelector: {}

worker:
  replicas: 2
  # GPUs on each node of a worker, which all share one copy of the model. 0 runs it on the CPU.
  gpus: 1
  # Nodes for each worker. More than 1 needs the LeaderWorkerSet controller. Each node's pod gets
  # the values of this section, but only the first gets extraArgs.
  nodes: 1
  # The size of /dev/shm, which NCCL uses between a worker's GPUs.
  sharedMemory: 1Gi
  # Host memory for KV pages that are evicted from a pod's GPUs, such as 100Gi, or 0. auto takes the
  # pod's memory request, subtracts 2Gi for each GPU and 2Gi more, and uses 3/4 of what is left.
  hostKv: auto
  # How long the download and the load may take.
  startSeconds: 3600
  # With no surge, an update needs no spare GPU.
  maxSurge: 0
  maxUnavailable: 1
  # An update waits this long after each new worker, so that coordinators find it before the next
  # one stops. It must be longer than the cluster's DNS keeps a record, which is 30 s at most.
  minReadySeconds: 35
  resources:
    requests: {cpu: 2, memory: 8Gi}
  # Init containers may mount the volumes `cache` and `models`, and extraVolumes. One with no
  # securityContext gets that of the other containers.
  initContainers: []
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  runtimeClassName: ""

coordinator:
  replicas: 2
  # How long it still takes calls after it is told to stop, while load balancers learn of that.
  drainDelaySeconds: 5
  resources:
    requests: {cpu: 1, memory: 1Gi}
  initContainers: []
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  runtimeClassName: ""

valkey:
  # With false and no external host, each coordinator keeps its own sessions in memory.
  enabled: true
  # With the key `password`, percent-encoded as in a URL. The chart's own Valkey takes only
  # letters and digits.
  existingSecret: ""
  # A primary to use in place of the chart's own.
  external:
    host: ""
    port: 6379
    user: ""
    tls: true
    # With `ca.crt`, unless a public authority signed its certificate.
    caSecret: ""
  image: valkey/valkey:9.1.0
  # Once it is full, the tenant that holds the most loses its idle sessions. A token takes 4 bytes.
  maxMemory: 1gb
  storage: 4Gi
  storageClassName: ""
  # Rewriting its log may take as much memory again as maxMemory.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 2560Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  runtimeClassName: ""

networkPolicy:
  enabled: true
  # Who may call the coordinators: by default the pods of this namespace.
  clients:
    - podSelector: {}
  # Who may read the metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Further rules for the workers, such as one for a proxy.
  workerEgress: []

# Scales the workers. The custom metrics API must serve their gauges, as prometheus-adapter does.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Targets for the mean over the workers.
  waitingCalls: 4
  kvUsage: 0.8

monitoring:
  # The first two need the Prometheus Operator, and the dashboard Grafana's sidecar.
  podMonitor: false
  alerts: false
  dashboard: false
  # Labels for all three objects, by which Prometheus and Grafana can select them.
  labels: {}
