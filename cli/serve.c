#include "cli/command.h"
#include "cli/model_role.h"

static status run_serve(const settings *asked) {
  return serve_model(asked, false);
}

const command serve_command = {
    .name = "serve",
    .summary = "Serve a model over gRPC and the APIs of OpenAI and Anthropic",
    .example = EXAMPLE_MODEL,
    .groups = OPTIONS_LOADING | OPTIONS_BATCHING | OPTIONS_SERVER | OPTIONS_HTTP |
              OPTIONS_TEMPLATE | OPTIONS_ENGINE | OPTIONS_STORE,
    .run = run_serve,
};
