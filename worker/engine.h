// The lowest service of a process with a model (cli/stack.h). It answers stateless Prefill and
// Decode calls (rpc/inference.h) by driving a scheduler and a runner, on a thread of its own.
//
// Create and destroy it from a thread other than the event loop's.
#pragma once

#include "image/processor.h"
#include "model/run/runner.h"
#include "rpc/inference.h"
#include "text/language.h"

// All that it points to must outlive the engine.
typedef struct {
  const int32_t *end_tokens;
  int end_token_count;
  const int32_t *suppressed_tokens;  // never sampled
  int suppressed_count;
  const char *fingerprint;  // of the weights
  // Calls that may wait beyond the runner's slots. More get RESOURCE_EXHAUSTED, unless their tenant
  // has less than its share (session/queue_shares.h).
  int max_queue;
  double step_timeout_seconds;  // a longer step is reported as a stall; 0: no limit
  double gap_seconds;           // as in `scheduler_options`
  bool logs_calls;
  const image_processor *images;  // used only if the runner takes images
  // For grammars, as in `guide_options`.
  const language *lang;
  const named_files *text_files;
  int vocabulary_size;
} engine_options;

// Nothing else may use the runner while the engine exists.
service *engine_create(loop *owner, runner *model_runner, const engine_options *options);

// Once its callers have seen every call end.
void engine_destroy(service *base);

typedef enum {
  ENGINE_WORKING,
  ENGINE_STALLED,
  ENGINE_LOST,  // the backend has failed: from now on every call ends with UNAVAILABLE
} engine_health;

typedef struct {
  engine_health health;
  int slots, max_queue;
  uint32_t cache_tokens, host_cache_tokens;
  int running, waiting;
  uint32_t backlog_tokens;
  double kv_usage;
  double prefill_rate;  // in tokens a second; 0 until it is measured
  double gain;          // the mean tokens that a stream has got from a decode step
} engine_load;

// From any thread.
engine_load engine_get_load(service *base);
