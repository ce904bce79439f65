// The bottom of every stack: a service that answers stateless Prefill and Decode calls
// (rpc/inference.h) by driving a scheduler and a runner, on a thread of its own.
//
// Create and destroy it from a thread other than the loop.
#pragma once

#include "image/processor.h"
#include "model/run/runner.h"
#include "rpc/inference.h"
#include "text/language.h"

typedef struct {
  const int32_t *end_tokens;  // must outlive the engine
  int end_token_count;
  const int32_t *suppressed_tokens;  // never drawn; likewise
  int suppressed_count;
  const char *fingerprint;  // of the weights; likewise
  // Calls that may wait beyond the runner's slots. More get RESOURCE_EXHAUSTED, unless their tenant
  // has less than its share (session/queue_shares.h).
  int max_queue;
  double step_timeout_seconds;  // it is stalled while a step takes longer; 0: never
  double gap_seconds;           // as in `scheduler_options`
  bool logs_calls;
  const image_processor *images;  // must outlive the engine, if the runner takes images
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
  double gain;          // the rows that a decode step has committed for a stream, on average so far
} engine_load;

// From any thread.
engine_load engine_get_load(service *base);
