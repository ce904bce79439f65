#include "cli/command.h"
#include "cli/model_role.h"

static status run_worker(const settings *asked) {
  return serve_model(asked, true);
}

const command worker_command = {
    .name = "worker",
    .summary = "Serve a model to a coordinator, or to clients that send token ids",
    .example = "/models/gemma-4 --devices 0 --listen 0.0.0.0:50051 --api-keys keys.txt",
    .groups =
        OPTIONS_LOADING | OPTIONS_BATCHING | OPTIONS_SERVER | OPTIONS_TEMPLATE | OPTIONS_ENGINE,
    .run = run_worker,
};
