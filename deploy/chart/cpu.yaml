# A small model on CPUs, for trying Sheaf on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
worker:
  gpus: 0
  maxSurge: 1
  maxUnavailable: 0
  extraArgs: [--max-streams=16, --kv-tokens=16384]
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
coordinator:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
valkey:
  maxMemory: 64mb
  storage: 1Gi
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}
