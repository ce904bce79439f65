#include "cli/command.h"
#include "cli/daemon.h"

static status run_worker(const settings *asked) {
  return daemon_run(asked, false);
}

const command worker_command = {
    .name = "worker",
    .summary = "Serve a model over gRPC, for token ids only",
    .example = "/models/gemma-4 --devices 0 --listen 0.0.0.0:50051 --no-auth",
    .groups = OPTIONS_LOADING | OPTIONS_BATCHING | OPTIONS_SERVER,
    .run = run_worker,
};
