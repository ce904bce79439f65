#include "coordinator/cluster/router.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "base/random.h"
#include "coordinator/cluster/replay.h"
#include "rpc/call_record.h"
#include "session/request_fields.h"

COUNTER(failovers_total, "Times that a call was replayed on a worker, after a fault or a drain.");
COUNTER(poisonous_calls_total, "Calls failed because three workers crashed while they ran.");

// gRPC's timer and the loop's may differ by this much.
#define DEADLINE_SLACK_SECONDS 0.05

typedef struct relay relay;

// One try of a call, on one worker.
typedef struct {
  relay *owner;
  call *inner;
  uint64_t tag, instance, mux_id;
  // Its replies still come on the Watch, through `router_deliver`. Meanwhile `inner` is paused, so
  // that its replies can't overtake those.
  bool multiplexed;
  bool replied;
} attempt;

// A client's call, over all its attempts.
struct relay {
  router *router;
  call *incoming;
  route *route;  // NULL once the result is known
  replay replay;
  attempt *current;
  int holds;  // attempts that have not ended, and the route
  loop_timer *timeout;
  double give_up_at;  // 0 while all is well
  status result;      // until the end: why it last left a worker
  call_record record;
};

static void release_hold(relay *self) {
  if (--self->holds > 0) return;
  call_record_log(&self->record, self->incoming, &self->result);
  call_finish(self->incoming, self->result);
  replay_deinit(&self->replay);
  free((char *)self->record.worker);
  free(self);
}

static void drop_attempt(relay *self) {
  attempt *dropped = self->current;
  if (!dropped) return;
  self->current = NULL;
  map_remove(&self->router->attempts, &dropped->tag, sizeof dropped->tag);
  call_cancel(dropped->inner, (status){.code = STATUS_CANCELLED});
}

static void update_pause(const attempt *self) {
  // Back-pressure starts only after the first reply, as that ends a suspect's trial (routing.h),
  // which must not wait for a slow reader.
  call_pause(self->inner,
             self->multiplexed || (self->replied && call_backed_up(self->owner->incoming)));
}

static void conclude(relay *self, status result) {
  drop_attempt(self);
  routing_finish(self->router->routing, self->route);
  self->route = NULL;
  loop_timer_destroy(self->timeout);
  self->result = result;
  release_hold(self);
}

static status last_trouble(const relay *self, const char *what) {
  if (self->result.code == STATUS_OK) return failure(STATUS_UNAVAILABLE, "%s", what);
  bool overloaded = self->result.code == STATUS_RESOURCE_EXHAUSTED;
  return failure(overloaded ? STATUS_RESOURCE_EXHAUSTED : STATUS_UNAVAILABLE,
                 "%s; the last one ended it with: %s", what, self->result.message);
}

static void give_up(void *context) {
  relay *self = context;
  router *owner = self->router;
  conclude(self, last_trouble(self, "no worker took over the call in time"));
  router_apply_decisions(owner);
}

static void on_reply(void *context, message *reply) {
  attempt *from = context;
  relay *self = from->owner;
  if (!from->replied) {
    from->replied = true;
    routing_correct(self->router->routing, self->route, reply_cached_tokens(reply));
    self->give_up_at = 0;
    call_get_affinity(self->incoming)->worker = from->instance;
  }
  size_t token_count = replay_note(&self->replay, reply);
  call_record_reply(&self->record, self->replay.cached_tokens, token_count);
  call_reply(self->incoming, reply);
  if (!from->multiplexed) update_pause(from);
  routing_progress(self->router->routing, self->route, token_count);
  router_apply_decisions(self->router);
}

// Whether another worker might do better, and if so, what happened.
static bool is_setback(const relay *self, status_code code, setback *cause) {
  double deadline = call_deadline(self->incoming);
  switch (code) {
    case STATUS_INVALID_ARGUMENT:
    case STATUS_OUT_OF_RANGE:
    case STATUS_FAILED_PRECONDITION:
    case STATUS_UNIMPLEMENTED:
    case STATUS_INTERNAL:
      return false;
    case STATUS_DEADLINE_EXCEEDED:
      *cause = SETBACK_DROP;
      return !deadline || clock_seconds() < deadline - DEADLINE_SLACK_SECONDS;
    case STATUS_RESOURCE_EXHAUSTED:
    case STATUS_NOT_FOUND:  // the address has new weights
    case STATUS_UNAUTHENTICATED:
    case STATUS_PERMISSION_DENIED:
      *cause = SETBACK_REFUSAL;
      return true;
    default:
      *cause = SETBACK_CRASH;
      return true;
  }
}

static void judge(relay *self, const status *result) {
  setback cause;
  self->result = *result;
  if (self->replay.complete) {
    conclude(self, ok());
  } else if (call_cancelled(self->incoming) || !is_setback(self, result->code, &cause)) {
    conclude(self, *result);
  } else if (cause == SETBACK_REFUSAL && self->give_up_at && clock_seconds() > self->give_up_at) {
    conclude(self, last_trouble(self, "no worker takes the call"));
  } else {
    if (cause != SETBACK_REFUSAL || !self->give_up_at) {
      self->give_up_at = clock_seconds() + self->router->failover_seconds;
    }
    routing_interrupt(self->router->routing, self->route, cause);
  }
}

static void on_end(void *context, const status *result) {
  attempt *ended = context;
  relay *self = ended->owner;
  router *owner = self->router;
  if (self->current == ended) {
    drop_attempt(self);
    self->holds--;  // never the last hold, as the route has one too
    judge(self, result);
    router_apply_decisions(owner);
  } else {
    release_hold(self);
  }
  free(ended);
}

static void note_worker(relay *self, const worker_link *worker) {
  if (self->record.start) {
    self->record.failovers++;
    metric_add(&failovers_total, 1);
  } else {
    call_record_start(&self->record);
  }
  free((char *)self->record.worker);
  self->record.worker = format_string("%s", worker->address);
}

static void run_on(relay *self, const worker_link *worker) {
  note_worker(self, worker);
  attempt *started = NEW(attempt);
  *started = (attempt){
      .owner = self,
      .tag = ++self->router->last_tag,
      .instance = worker->instance,
      .mux_id = worker->mux_id,
      .multiplexed = call_method(self->incoming) == &inference_decode,
  };
  call_origin origin = *call_get_origin(self->incoming);
  origin.mux_id = started->mux_id;
  origin.tag = started->tag;
  replay_request storage;
  call_options options = {
      .method = call_method(self->incoming),
      .request = replay_build(&self->replay, worker->fingerprint, &storage),
      .deadline = call_deadline(self->incoming),
      .on_reply = on_reply,
      .on_end = on_end,
      .context = started,
      .origin = &origin,
  };
  status result = call_start(worker->client, &options, &started->inner);
  if (result.code != STATUS_OK) {
    free(started);
    conclude(self, result);
    return;
  }
  self->current = started;
  self->holds++;
  map_put(&self->router->attempts, &started->tag, sizeof started->tag, started);
  update_pause(started);
}

static void carry_out(relay *self, const routing_decision *decision) {
  drop_attempt(self);
  loop_timer_stop(self->timeout);
  if (self->replay.complete || call_cancelled(self->incoming)) {
    conclude(self, ok());
  } else if (decision->kind == DECISION_RUN) {
    run_on(self, decision->worker);
  } else if (decision->kind == DECISION_WAIT) {
    loop_timer_start(self->timeout, self->router->failover_seconds);
  } else if (decision->kind == DECISION_REFUSE) {
    conclude(self, last_trouble(self, "no worker takes the call"));
  } else {
    metric_add(&poisonous_calls_total, 1);
    conclude(self, failure(STATUS_INTERNAL,
                           "three workers in a row crashed on this call, the last with no other"));
  }
}

void router_apply_decisions(router *self) {
  for (routing_decision decision; routing_next_decision(self->routing, &decision);)
    carry_out(decision.call, &decision);
}

static void deliver(router *self, const worker_link *from, uint64_t tag, byte_string packed) {
  attempt *found = map_get(&self->attempts, &tag, sizeof tag);
  if (!found || found->mux_id != from->mux_id || !found->multiplexed) return;
  if (packed.len == 0) {
    found->multiplexed = false;
    update_pause(found);
    return;
  }
  message *reply;
  status result = message_parse(inference_decode.reply_type, packed, &reply);
  if (result.code == STATUS_OK) {
    on_reply(found, reply);
    message_free(reply);
  } else {
    conclude(found->owner, failure(STATUS_INTERNAL, "from a worker: %s", result.message));
    router_apply_decisions(self);
  }
}

void router_deliver(router *self, const worker_link *from, const watch_reply *news) {
  byte_string left = news->replies;
  for (size_t i = 0; i < MIN(news->n_tags, news->n_sizes) && news->sizes[i] <= left.len; i++) {
    deliver(self, from, news->tags[i], (byte_string){news->sizes[i], left.data});
    left.len -= news->sizes[i];
    if (left.len > 0) left.data += news->sizes[i];
  }
}

static status start(service *base, call *incoming) {
  router *owner = (router *)base;
  relay *self = NEW(relay);
  *self = (relay){.router = owner, .incoming = incoming, .holds = 1};
  replay_init(&self->replay, incoming);
  const call_affinity *affinity = call_get_affinity(incoming);
  route_request request = {
      .owner = self,
      .tenant = call_get_origin(incoming)->tenant,
      .group_id = common_fields_of(incoming).group_id,
      .prompt = self->replay.prompt,
      .max_tokens = self->replay.max_tokens,
      .last_instance = affinity->worker,
      .session_tokens = affinity->cached_tokens,
  };
  status result = routing_admit(owner->routing, &request, &self->route);
  if (result.code != STATUS_OK) {
    free(self);
    return result;
  }
  self->record = (call_record){.arrival = clock_seconds(), .prompt_tokens = request.prompt.length};
  self->timeout = loop_timer_create(base->loop, give_up, self);
  call_set_state(incoming, self);
  router_apply_decisions(owner);
  return ok();
}

static void changed(service *base, call *incoming) {
  relay *self = call_state(incoming);
  if (!call_cancelled(incoming)) {
    if (self->current) update_pause(self->current);
  } else if (self->route) {
    conclude(self, ok());
    router_apply_decisions((router *)base);
  }
}

void router_init(router *self, loop *owner, double failover_seconds) {
  *self = (router){
      .base = {owner, start, changed},
      .routing = routing_create(secret_bits()),
      .failover_seconds = failover_seconds,
  };
}

void router_deinit(router *self) {
  routing_destroy(self->routing);
  map_deinit(&self->attempts);
}

uint64_t router_failover_count(void) {
  return (uint64_t)failovers_total.value;
}
