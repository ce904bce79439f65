#include "rpc/call_record.h"

#include <math.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/metrics.h"

GAUGE(requests_waiting, "Calls that wait for a slot or for KV pages.");
GAUGE(requests_running, "Calls that hold a slot and KV pages.");
GAUGE(kv_usage_ratio, "The share of KV pages in use, in the fullest pool. Cached pages are free.");
COUNTER(prompt_tokens_total, "Tokens in the prompts that have been computed.");
COUNTER(cached_tokens_total, "Prompt tokens that were found in the cache.");
COUNTER(generated_tokens_total, "Tokens generated.");
HISTOGRAM(queue_seconds, "Time from a call's arrival to its first step, or to its first worker.");
HISTOGRAM(first_token_seconds, "Time from a Decode's arrival to its first token.");
HISTOGRAM(between_tokens_seconds, "Time from one reply of a stream to the next.");

void call_record_start(call_record *self) {
  self->start = clock_seconds();
  metric_observe(&queue_seconds, self->start - self->arrival);
}

void call_record_reply(call_record *self, size_t cached_tokens, size_t generated_tokens) {
  double now = clock_seconds();
  if (self->first_reply) {
    metric_observe(&between_tokens_seconds, now - self->last_reply);
  } else {
    self->first_reply = now;
    self->cached_tokens = cached_tokens;
    metric_add(&prompt_tokens_total, self->prompt_tokens);
    metric_add(&cached_tokens_total, cached_tokens);
    if (generated_tokens) metric_observe(&first_token_seconds, now - self->arrival);
  }
  self->last_reply = now;
  self->generated_tokens += generated_tokens;
  metric_add(&generated_tokens_total, generated_tokens);
}

static log_field milliseconds(const char *name, double from, double to) {
  return (log_field){name, NULL, round(1e4 * (to - from)) / 10};
}

void call_record_log(const call_record *self, const call *ended, const status *result) {
  const call_origin *origin = call_get_origin(ended);
  double now = clock_seconds(), start = self->start ? self->start : now;
  double first_reply = self->first_reply ? self->first_reply : now;
  status_code code = call_cancelled(ended) ? call_cancel_code(ended) : result->code;
  const log_field fields[] = {
      {"request_id", origin->request_id, 0},
      {TRACE_HEADER, origin->traceparent, 0},
      {"tenant", origin->tenant, 0},
      {"status", status_code_name(code), 0},
      {"prompt_tokens", NULL, self->prompt_tokens},
      {"cached_tokens", NULL, self->cached_tokens},
      {"generated_tokens", NULL, self->generated_tokens},
      milliseconds("queue_ms", self->arrival, start),
      milliseconds("prefill_ms", start, first_reply),
      milliseconds("decode_ms", first_reply, now),
      {"worker", self->worker ? self->worker : "", 0},
      {"failovers", self->failovers ? NULL : "", self->failovers},
  };
  log_event(LOG_LEVEL_INFO, strrchr(call_method(ended)->path, '/') + 1, fields, COUNT_OF(fields));
}

void publish_load(int running, int waiting, double kv_usage) {
  metric_set(&requests_running, running);
  metric_set(&requests_waiting, waiting);
  metric_set(&kv_usage_ratio, kv_usage);
}
