#include "cli/command.h"
#include "cli/daemon.h"

static status run_serve(const settings *asked) {
  return daemon_run(asked, true);
}

const command serve_command = {
    .name = "serve",
    .summary = "Serve a model over gRPC, for text and token ids",
    .example = EXAMPLE_MODEL,
    .groups = OPTIONS_LOADING | OPTIONS_BATCHING | OPTIONS_SERVER,
    .run = run_serve,
};
