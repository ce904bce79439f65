#include "coordinator/routing/placement.h"

#include <math.h>

#include "base/numbers.h"

// A session does not move to gain less than this, which may be only a report's lag.
enum { STICKINESS_TOKENS = 512 };

enum { STREAM_PENALTY_TOKENS = 32, CROWDING_PENALTY_TOKENS = 512, QUEUE_PENALTY_TOKENS = 2048 };

// On an H200, Gemma 4 and Qwen3.6 load 30 to 80 tokens from host memory while they compute one.
enum { LOADS_PER_TOKEN = 32 };

// A worker may be this far above the mean load before it is penalized. Each token that it has
// lately computed beyond that adds EXCESS_PENALTY tokens to its cost.
#define FAIR_SHARE 1.05
#define EXCESS_PENALTY 0.2

bool can_serve(const target *worker, const route *call) {
  return !worker->draining && call->final_length <= worker->facts.context &&
         (!call->weights || call->weights == worker->facts.weights);
}

static bool is_in_service(const routing *self, const target *worker) {
  bool in_trial = self->on_trial && self->on_trial->worker == worker;
  return !worker->draining && !worker->doubts && !in_trial;
}

bool is_open(const routing *self, const target *worker) {
  return is_in_service(self, worker) && target_room(worker) > 0;
}

typedef struct {
  const route *call;
  double fair_calls, fair_tokens;  // for each unit of `target_capacity`
  placement best;
  double best_tokens;
} search;

static double wait_tokens(const search *self, const target *worker) {
  int calls = target_calls(worker), slots = worker->facts.slots;
  double crowding = MAX(calls - self->fair_calls * target_capacity(worker), 0);
  // Past work is no reason to avoid an idle worker, or for a session to leave one that has room.
  bool exempt = calls == 0 || (worker->facts.instance == self->call->last_instance && !crowding);
  double excess_tokens =
      exempt ? 0 : worker->recent_tokens - self->fair_tokens * target_capacity(worker);
  return (double)(worker->own_backlog_tokens + worker->other_backlog_tokens) +
         STREAM_PENALTY_TOKENS * calls + CROWDING_PENALTY_TOKENS * crowding +
         EXCESS_PENALTY * MAX(excess_tokens, 0) + QUEUE_PENALTY_TOKENS * MAX(calls + 1 - slots, 0);
}

// Looks at the cache only for a prefix that is long enough to win.
static void consider(search *self, target *worker) {
  const route *call = self->call;
  double uncached_cost = wait_tokens(self, worker) + call->length;
  bool is_home = worker->facts.instance == call->last_instance;
  if (is_home) uncached_cost -= STICKINESS_TOKENS;
  double best_tokens = self->best_tokens * worker->speed;  // in this worker's own time
  double needed_tokens = MAX(uncached_cost - best_tokens + 1, 0);
  if (needed_tokens > call->length) return;
  size_t cached = prefix_index_match(&worker->cached, &call->prefixes, (size_t)needed_tokens);
  if (is_home) cached = MAX(cached, call->session_tokens);
  double cost = uncached_cost - cached;
  if (cached) cost += (double)target_host_tokens(worker, call) / LOADS_PER_TOKEN;
  if (cost >= best_tokens) return;
  self->best = (placement){worker, cached};
  self->best_tokens = cost / worker->speed;
}

static placement choose_among(routing *self, const route *call,
                              bool (*is_eligible)(const routing *, const target *)) {
  double share = FAIR_SHARE / MAX(self->capacity, 1e-6);
  search found = {call, share * self->call_count, share * self->recent_tokens, {0}, INFINITY};
  size_t count = self->workers.count, next = self->turn++ % MAX(count, 1);
  for (size_t left = count; left > 0; left--, next = next + 1 < count ? next + 1 : 0) {
    target *each = self->workers.items[next];
    if (can_serve(each, call) && is_eligible(self, each)) consider(&found, each);
  }
  return found.best;
}

placement choose_worker(routing *self, const route *call) {
  return choose_among(self, call, is_open);
}

placement choose_full_worker(routing *self, const route *call) {
  return choose_among(self, call, is_in_service);
}

placement choose_for_trial(const routing *self, const route *call) {
  target *best = NULL;
  for (size_t i = 0; i < self->workers.count; i++) {
    target *each = self->workers.items[i];
    if (!can_serve(each, call) || each->doubts || target_room(each) + each->own_calls <= 0)
      continue;
    if (!best || target_calls(each) < target_calls(best)) best = each;
  }
  return (placement){best, 0};
}
