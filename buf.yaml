version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    - SERVICE_SUFFIX
  ignore:
    # gRPC's standard protocols fix their own names.
    - proto/grpc
