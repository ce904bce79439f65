// The bottom of every stack: a service that answers stateless Prefill and Decode calls
// (rpc/inference.h) by driving a scheduler and a runner, on a thread of its own.
//
// Create and destroy it from a thread other than the loop.
#pragma once

#include "model/runner.h"
#include "rpc/inference.h"

typedef struct {
  const int32_t *end_tokens;  // must outlive the engine
  int end_token_count;
  int max_queue;  // calls that may wait beyond the runner's slots; more get RESOURCE_EXHAUSTED

  // Optional. Runs once, on the engine's thread, if the backend fails. From then on every call ends
  // with UNAVAILABLE.
  void (*on_lost)(void);
} engine_options;

// Nothing else may use the runner while the engine exists.
service *engine_create(loop *owner, runner *model_runner, const engine_options *options);

// Once its callers have seen every call end.
void engine_destroy(service *base);
