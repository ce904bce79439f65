apiVersion: v2
name: sheaf
description: Serves a quantized mixture-of-experts language model over gRPC and HTTP
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
