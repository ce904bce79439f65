#include "coordinator/routing/routing.h"

#include <math.h>

#include "base/numbers.h"
#include "coordinator/routing/placement.h"

// A report that was sent before a crash may still be on its way.
enum { REPORTS_TO_CLEAR_A_CRASH = 2 };

// The time constant with which `recent_tokens` decays: a minute of reports.
enum { REPORTS_REMEMBERED = 300 };

// Workers this near the mean count as equal, since their measurements differ by as much.
static const double SPEED_TOLERANCE = 1.2;

routing *routing_create(uint64_t seed) {
  routing *self = NEW(routing);
  self->seed = seed;
  TAILQ_INIT(&self->waiting);
  TAILQ_INIT(&self->decisions);
  return self;
}

void routing_destroy(routing *self) {
  queue_shares_deinit(&self->shares);
  free(self->workers.items);
  free(self);
}

// ---- Moves

static void withdraw_decision(routing *self, route *call) {
  if (call->has_decision) TAILQ_REMOVE(&self->decisions, call, decision_link);
  call->has_decision = false;
}

static void give_decision(routing *self, route *call, decision_kind kind) {
  withdraw_decision(self, call);
  call->has_decision = true;
  call->decision = kind;
  TAILQ_INSERT_TAIL(&self->decisions, call, decision_link);
}

static void set_backlog(route *call, size_t tokens) {
  call->worker->own_backlog_tokens += tokens - call->backlog_tokens;
  call->backlog_tokens = tokens;
}

static void set_other_calls(routing *self, target *worker, int count) {
  self->call_count += count - worker->other_calls;
  worker->other_calls = count;
}

static void add_recent(routing *self, target *worker, double tokens) {
  worker->recent_tokens += tokens;
  self->recent_tokens += tokens;
}

static void age_caches(target *worker, size_t computed_tokens) {
  prefix_index_age(&worker->cached, computed_tokens);
  prefix_index_age(&worker->on_device, computed_tokens);
}

// Pages loaded from host memory evict others from the GPU, but those stay cached on the host.
static void note_prefix(target *worker, const route *call) {
  if (worker->facts.host_cache_tokens) {
    prefix_index_age(&worker->on_device, target_host_tokens(worker, call));
    prefix_index_add(&worker->on_device, &call->prefixes);
  }
  prefix_index_add(&worker->cached, &call->prefixes);
}

static void count_work(routing *self, target *worker, size_t tokens) {
  age_caches(worker, tokens);
  add_recent(self, worker, tokens);
}

// Takes it off its worker, or out of the queue.
static void detach(routing *self, route *call) {
  if (call->worker) {
    set_backlog(call, 0);
    TAILQ_REMOVE(&call->worker->routes, call, link);
    call->worker->own_calls--;
    self->call_count--;
  } else if (call->waiting) {
    TAILQ_REMOVE(&self->waiting, call, link);
    self->waiting_count--;
  }
  call->worker = NULL;
  call->waiting = false;
  if (self->on_trial == call) self->on_trial = NULL;
}

static void make_wait(routing *self, route *call) {
  detach(self, call);
  call->waiting = true;
  TAILQ_INSERT_TAIL(&self->waiting, call, link);
  self->waiting_count++;
  give_decision(self, call, DECISION_WAIT);
}

static bool place(routing *self, route *call, placement chosen) {
  target *worker = chosen.worker;
  if (!worker) return false;
  detach(self, call);
  call->worker = worker;
  call->offered_weights = worker->facts.weights;
  TAILQ_INSERT_TAIL(&worker->routes, call, link);
  worker->own_calls++;
  self->call_count++;
  set_backlog(call, call->length - chosen.cached_tokens);
  count_work(self, worker, call->backlog_tokens);
  note_prefix(worker, call);
  give_decision(self, call, DECISION_RUN);
  return true;
}

static bool is_suspect(const route *call) {
  return call->crashes >= CRASHES_TO_SUSPECT;
}

static bool start_trial(routing *self) {
  route *call;
  TAILQ_FOREACH(call, &self->waiting, link) {
    placement chosen = is_suspect(call) ? choose_for_trial(self, call) : (placement){0};
    if (!chosen.worker) continue;
    route_list *neighbours = &chosen.worker->routes;
    while (!TAILQ_EMPTY(neighbours)) make_wait(self, TAILQ_FIRST(neighbours));
    place(self, call, chosen);
    self->on_trial = call;
    return true;
  }
  return false;
}

// Places the waiting calls that it can. `freed` is the only worker that has gained room, or NULL.
static void serve_waiting(routing *self, const target *freed) {
  if (!self->on_trial && start_trial(self)) freed = NULL;
  for (route *call = TAILQ_FIRST(&self->waiting), *next; call; call = next) {
    if (freed && !is_open(self, freed)) return;
    next = TAILQ_NEXT(call, link);
    if (is_suspect(call) || (freed && !can_serve(freed, call))) continue;
    place(self, call, choose_worker(self, call));
  }
}

static void suffer_crash(routing *self, route *call) {
  bool excused = !call->worker || call->worker->draining;
  if (!excused && ++call->crashes >= CRASHES_TO_CONVICT) {
    detach(self, call);
    give_decision(self, call, DECISION_CONVICT);
  } else {
    make_wait(self, call);
  }
}

// ---- Workers

// Other workers' speeds follow the new mean as their own reports come.
static void set_prefill_rate(routing *self, target *worker, double rate) {
  self->rate_sum += rate - worker->prefill_rate;
  self->rate_count += (rate > 0) - (worker->prefill_rate > 0);
  worker->prefill_rate = rate;
  double speed = rate > 0 ? rate * self->rate_count / self->rate_sum : 1;
  self->capacity -= target_capacity(worker);
  worker->speed = MAX(speed, 1 / speed) > SPEED_TOLERANCE ? speed : 1;
  self->capacity += target_capacity(worker);
}

target *routing_add_worker(routing *self, const target_facts *facts) {
  target *worker = NEW(target);
  worker->facts = *facts;
  worker->doubts = 1;
  worker->speed = 1;
  uint64_t both_tiers = (uint64_t)facts->cache_tokens + facts->host_cache_tokens;
  prefix_index_init(&worker->cached, MIN(both_tiers, INT32_MAX));
  prefix_index_init(&worker->on_device, facts->host_cache_tokens ? facts->cache_tokens : 0);
  TAILQ_INIT(&worker->routes);
  ARRAY_PUSH(&self->workers, worker);
  self->capacity += target_capacity(worker);
  return worker;
}

// Moves calls off a draining worker, but only to free slots: a stream that would wait in another
// worker's queue is better off where it is.
static void hand_over(routing *self, target *worker) {
  for (route *call = TAILQ_FIRST(&worker->routes), *next; call; call = next) {
    next = TAILQ_NEXT(call, link);
    placement chosen = is_suspect(call) ? (placement){0} : choose_worker(self, call);
    if (chosen.worker && target_calls(chosen.worker) < chosen.worker->facts.slots) {
      place(self, call, chosen);
    }
  }
}

void routing_report(routing *self, target *worker, target_load load) {
  worker->draining = load.draining;
  set_prefill_rate(self, worker, isfinite(load.prefill_rate) ? MAX(load.prefill_rate, 0) : 0);
  add_recent(self, worker, -worker->recent_tokens / REPORTS_REMEMBERED);
  worker->doubts = MAX(worker->doubts - 1, 0);
  set_other_calls(self, worker, MAX(load.calls - worker->own_calls, 0));
  worker->other_backlog_tokens =
      (size_t)load.backlog_tokens * worker->other_calls / MAX(load.calls, 1);
  if (worker->draining) hand_over(self, worker);
  serve_waiting(self, worker);
}

void routing_doubt(target *worker) {
  worker->doubts = MAX(worker->doubts, 1);
}

void routing_remove_worker(routing *self, target *worker, bool crashed) {
  for (route *call; (call = TAILQ_FIRST(&worker->routes));) {
    (crashed ? suffer_crash : detach)(self, call);
  }
  set_other_calls(self, worker, 0);
  add_recent(self, worker, -worker->recent_tokens);
  set_prefill_rate(self, worker, 0);
  self->capacity -= target_capacity(worker);
  size_t at = 0;
  while (self->workers.items[at] != worker) at++;
  self->workers.items[at] = self->workers.items[--self->workers.count];
  prefix_index_deinit(&worker->cached);
  prefix_index_deinit(&worker->on_device);
  free(worker);
  serve_waiting(self, NULL);
}

double routing_pressure(const routing *self) {
  long calls = self->waiting_count, slots = 0;
  for (size_t i = 0; i < self->workers.count; i++) {
    const target *each = self->workers.items[i];
    if (each->draining) continue;
    calls += target_calls(each);
    slots += each->facts.slots;
  }
  return slots ? (double)calls / slots : INFINITY;
}

// ---- Calls

// A call that no worker takes now may wait here, if a worker has room but is late with its reports
// or is running a trial.
static status check_may_wait(const routing *self, const route *call) {
  long room = 0, able = 0;
  for (size_t i = 0; i < self->workers.count; i++) {
    const target *each = self->workers.items[i];
    if (!can_serve(each, call)) continue;
    able++;
    room += MAX(target_room(each), 0);
  }
  if (!able) return failure(STATUS_UNAVAILABLE, "no worker is ready for this model");
  if (room > self->waiting_count) return ok();
  return failure(STATUS_RESOURCE_EXHAUSTED, "every worker's queue is full; retry in a second");
}

static bool is_within_share(const routing *self, const route *call) {
  size_t limit = 0;
  for (size_t i = 0; i < self->workers.count; i++) {
    const target *each = self->workers.items[i];
    if (can_serve(each, call)) limit += each->facts.slots + each->facts.max_queue;
  }
  return queue_shares_entitle(&self->shares, call->tenant, call->group_id, limit);
}

static status find_place(routing *self, route *call) {
  if (place(self, call, choose_worker(self, call))) return ok();
  status result = check_may_wait(self, call);
  if (result.code == STATUS_OK) {
    make_wait(self, call);
  } else if (is_within_share(self, call) && place(self, call, choose_full_worker(self, call))) {
    return ok();
  }
  return result;
}

status routing_admit(routing *self, const route_request *request, route **out) {
  route *call = NEW(route);
  call->owner = request->owner;
  call->tenant = request->tenant;
  call->group_id = request->group_id;
  call->length = request->prompt.length;
  call->final_length = call->length + request->max_tokens;
  call->last_instance = request->last_instance;
  call->session_tokens = request->session_tokens;
  prefix_hashes_init(&call->prefixes, self->seed, &request->prompt);
  status result = find_place(self, call);
  if (result.code != STATUS_OK) {
    free(call);
    return result;
  }
  queue_shares_add(&self->shares, call->tenant, call->group_id, 1);
  *out = call;
  return ok();
}

void routing_correct(routing *self, route *call, size_t cached_tokens) {
  if (!call->worker) return;
  double unforeseen_tokens = (double)call->length - cached_tokens - call->backlog_tokens;
  age_caches(call->worker, (size_t)MAX(unforeseen_tokens, 0));
  add_recent(self, call->worker, unforeseen_tokens);
}

void routing_progress(routing *self, route *call, size_t token_count) {
  call->length += token_count;
  call->weights = call->offered_weights;
  call->crashes = 0;
  if (!call->worker) return;
  set_backlog(call, 0);
  count_work(self, call->worker, token_count);
  if (self->on_trial != call) return;
  self->on_trial = NULL;
  serve_waiting(self, NULL);
}

void routing_interrupt(routing *self, route *call, setback cause) {
  target *worker = call->worker;
  (cause == SETBACK_CRASH ? suffer_crash : make_wait)(self, call);
  if (worker && cause == SETBACK_CRASH) worker->doubts = REPORTS_TO_CLEAR_A_CRASH;
  if (worker && cause == SETBACK_REFUSAL) {
    set_other_calls(self, worker, worker->other_calls + MAX(target_room(worker), 0));
  }
  if (!self->on_trial && is_suspect(call)) serve_waiting(self, NULL);
  if (!call->waiting || is_suspect(call) || place(self, call, choose_worker(self, call))) return;
  if (cause == SETBACK_REFUSAL && !call->weights) {
    detach(self, call);
    give_decision(self, call, DECISION_REFUSE);
  }
}

void routing_finish(routing *self, route *call) {
  const target *worker = call->worker;
  bool was_on_trial = self->on_trial == call;
  detach(self, call);
  withdraw_decision(self, call);
  queue_shares_add(&self->shares, call->tenant, call->group_id, -1);
  free(call);
  if (worker) serve_waiting(self, was_on_trial ? NULL : worker);
}

bool routing_next_decision(routing *self, routing_decision *out) {
  route *call = TAILQ_FIRST(&self->decisions);
  if (!call) return false;
  withdraw_decision(self, call);
  *out = (routing_decision){call->decision, call->owner,
                            call->worker ? call->worker->facts.owner : NULL};
  return true;
}

int routing_waiting_count(const routing *self) {
  return self->waiting_count;
}
