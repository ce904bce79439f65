# The archive on a slim base. The build's context is a folder that holds sheaf.tar.gz: the archive
# with CUDA gives the workers' image, and that of --config=cpu the coordinators' small one.
ARG BASE=debian:13-slim
FROM ${BASE}

ADD sheaf.tar.gz /opt/
RUN install --directory --owner=65532 --group=65532 /cache

# GKE mounts the driver's libraries at this LD_LIBRARY_PATH.
ENV PATH=/opt/sheaf/bin:/usr/bin:/bin \
    HF_HOME=/cache \
    CUDA_CACHE_PATH=/cache/cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 8000 9090 50051
ENTRYPOINT ["sheaf"]
