// The timings and token counts of one Prefill or Decode. An engine and a coordinator's router both
// keep one, so they export the same metrics and write the same log line. That line holds no prompt,
// key or session id. One thread uses a record.
#pragma once

#include "rpc/call.h"

typedef struct {
  double arrival, start, first_reply, last_reply;  // on `clock_seconds`; 0: not yet
  size_t prompt_tokens, cached_tokens, generated_tokens;
  const char *worker;  // in a router: the last that had the call
  int failovers;
} call_record;

// When the call leaves the queue.
void call_record_start(call_record *self);

// Only the first reply's `cached_tokens` counts.
void call_record_reply(call_record *self, size_t cached_tokens, size_t generated_tokens);

// Just before the call is finished with `result`.
void call_record_log(const call_record *self, const call *ended, const status *result);

// The gauges of an engine, or of all a coordinator's workers.
void publish_load(int running, int waiting, double kv_usage);
