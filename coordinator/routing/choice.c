#include "coordinator/routing/choice.h"

#include <math.h>

#include "base/numbers.h"

enum { STREAM_TOLL_TOKENS = 32, CROWDING_TOLL_TOKENS = 512, QUEUE_TOLL_TOKENS = 2048 };

#define FAIR_SHARE 1.1

bool can_serve(const target *worker, const route *call) {
  return !worker->draining && call->final_length <= worker->facts.context &&
         (!call->weights || call->weights == worker->facts.weights);
}

bool is_open(const routing *self, const target *worker) {
  bool in_trial = self->on_trial && self->on_trial->worker == worker;
  return !worker->draining && !worker->doubts && !in_trial && target_room(worker) > 0;
}

static double wait_tokens(const target *worker, double calls_per_slot) {
  int calls = target_calls(worker), slots = worker->facts.slots;
  return (double)(worker->own_backlog_tokens + worker->other_backlog_tokens) +
         STREAM_TOLL_TOKENS * calls +
         CROWDING_TOLL_TOKENS * MAX(calls - FAIR_SHARE * calls_per_slot * slots, 0) +
         QUEUE_TOLL_TOKENS * MAX(calls + 1 - slots, 0);
}

typedef struct {
  const route *call;
  double calls_per_slot;
  choice best;
  double best_tokens;
} search;

// Looks at the cache only for a prefix that is long enough to win.
static void consider(search *self, target *worker) {
  const route *call = self->call;
  double uncached_cost = wait_tokens(worker, self->calls_per_slot) + call->length;
  double needed_tokens = MAX(uncached_cost - self->best_tokens + 1, 0);
  if (needed_tokens > call->length) return;
  size_t cached = prefix_index_match(&worker->cached, &call->marks, (size_t)needed_tokens);
  if (worker->facts.instance == call->last_instance) cached = MAX(cached, call->session_tokens);
  if (uncached_cost - cached >= self->best_tokens) return;
  self->best = (choice){worker, cached};
  self->best_tokens = uncached_cost - cached;
}

choice choose_worker(routing *self, const route *call) {
  search found = {call, (double)self->call_count / MAX(self->slot_count, 1), {0}, INFINITY};
  size_t count = self->workers.count, next = self->turn++ % MAX(count, 1);
  for (size_t left = count; left > 0; left--, next = next + 1 < count ? next + 1 : 0) {
    target *each = self->workers.items[next];
    if (can_serve(each, call) && is_open(self, each)) consider(&found, each);
  }
  return found.best;
}

choice choose_for_trial(const routing *self, const route *call) {
  target *best = NULL;
  for (size_t i = 0; i < self->workers.count; i++) {
    target *each = self->workers.items[i];
    if (!can_serve(each, call) || each->doubts || target_room(each) + each->own_calls <= 0) continue;
    if (!best || target_calls(each) < target_calls(best)) best = each;
  }
  return (choice){best, 0};
}
