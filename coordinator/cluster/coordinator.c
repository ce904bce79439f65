#include "coordinator/cluster/coordinator.h"

#include <math.h>
#include <stdatomic.h>

#include "base/metrics.h"
#include "base/numbers.h"
#include "coordinator/cluster/discovery.h"
#include "coordinator/cluster/member.h"
#include "rpc/call_record.h"

GAUGE(workers_known, "Addresses at which this coordinator looks for workers.");
GAUGE(workers_ready, "Workers to which it sends new calls.");

typedef struct {
  service base;
  session_keeper *keeper;
  member_context shared;
  discovery *discovery;
  ARRAY(member *) members;
  map by_address;
  loop_timer *beat;
  atomic_bool ready, has_worker;
} coordinator;

static void on_discovered(void *context, const address_list *found) {
  coordinator *self = context;
  for (size_t i = 0; i < self->members.count; i++) self->members.items[i]->listed = false;
  for (size_t i = 0; i < found->count; i++) {
    const char *address = found->items[i].address;
    member *known = map_get(&self->by_address, address, strlen(address));
    if (!known) {
      known = member_create(&self->shared, address, found->items[i].host_name);
      map_put(&self->by_address, known->address, strlen(address), known);
      ARRAY_PUSH(&self->members, known);
    }
    known->listed = true;
  }
}

// Kubernetes removes a pod from its Service before the pod has drained, so an unlisted address is
// kept until its link ends.
static void drop_unlisted(coordinator *self) {
  size_t kept = 0;
  for (size_t i = 0; i < self->members.count; i++) {
    member *each = self->members.items[i];
    if (each->listed || each->watch) {
      self->members.items[kept++] = each;
    } else {
      map_remove(&self->by_address, each->address, strlen(each->address));
      member_destroy(each);
    }
  }
  self->members.count = kept;
}

static void publish_totals(coordinator *self) {
  int joined = 0, ready = 0, running = 0, waiting = catalog_waiting_count(self->shared.catalog);
  double kv_usage = 0;
  for (size_t i = 0; i < self->members.count; i++) {
    const member *each = self->members.items[i];
    if (!each->model_version) continue;
    const worker_report *report = each->latest;
    joined++;
    ready += each->listed && report->state == WORKER_STATE(READY);
    running += report->running;
    waiting += report->waiting;
    kv_usage += report->kv_usage;
  }
  publish_load(running, waiting, kv_usage / MAX(joined, 1));
  metric_set(&workers_known, self->members.count);
  metric_set(&workers_ready, ready);
  self->has_worker = ready > 0;
  if (ready) self->ready = true;
}

static void beat(void *context) {
  coordinator *self = context;
  loop_timer_start(self->beat, BEAT_SECONDS);
  for (size_t i = 0; i < self->members.count; i++) member_beat(self->members.items[i]);
  drop_unlisted(self);
  catalog_sweep(self->shared.catalog);
  publish_totals(self);
}

static void answer_status(const coordinator *self, call *incoming) {
  status_reply reply = SHEAF__V1__STATUS_RESPONSE__INIT;
  reply.moving_streams = catalog_waiting_count(self->shared.catalog);
  reply.failovers = router_failover_count();
  reply.n_members = self->members.count;
  reply.members = NEW_ARRAY(Sheaf__V1__Member *, reply.n_members);
  Sheaf__V1__Member *rows = NEW_ARRAY(Sheaf__V1__Member, reply.n_members);
  for (size_t i = 0; i < reply.n_members; i++) {
    const member *each = self->members.items[i];
    sheaf__v1__member__init(reply.members[i] = &rows[i]);
    rows[i].address = byte_string_of(each->address);
    rows[i].report = each->latest;
    rows[i].problem = byte_string_of(each->listed ? each->problem.message : "no longer listed");
  }
  call_answer(incoming, &reply.base);
  free(reply.members);
  free(rows);
}

static status start(service *base, call *incoming) {
  coordinator *self = (coordinator *)base;
  const method *called = call_method(incoming);
  if (called == &cluster_watch || called == &cluster_describe) {
    return failure(STATUS_UNIMPLEMENTED, "this is a coordinator, not a worker");
  }
  if (called == &cluster_status) {
    answer_status(self, incoming);
  } else if (called == &inference_list_models) {
    catalog_list_models(self->shared.catalog, incoming);
  } else if (called == &inference_release) {
    session_keeper_release(self->keeper, incoming);
  } else {
    return catalog_forward(self->shared.catalog, incoming);
  }
  return ok();
}

status coordinator_create(const coordinator_options *options, session_keeper *keeper,
                          service **out) {
  dialer *calls_out;
  TRY(dialer_create(keeper->loop, &options->access, &calls_out));
  coordinator *self = NEW(coordinator);
  self->base = (service){.loop = keeper->loop, .start = start};
  self->keeper = keeper;
  double silent_seconds = MIN(MAX(options->worker_timeout_seconds, 2 * REPORT_SECONDS), 1e6);
  self->shared = (member_context){
      .dialer = calls_out,
      .catalog = catalog_create(keeper, options->failover_timeout_seconds),
      .silent_beat_limit = (int)lround(silent_seconds / BEAT_SECONDS),
  };
  self->beat = loop_timer_create(keeper->loop, beat, self);
  status result =
      discovery_create(keeper->loop, options->workers, on_discovered, self, &self->discovery);
  if (result.code != STATUS_OK) {
    coordinator_destroy(&self->base);
    return with_context(result, "--workers");
  }
  loop_post(keeper->loop, beat, self);
  *out = &self->base;
  return ok();
}

static void hang_up(void *context) {
  coordinator *self = context;
  loop_timer_destroy(self->beat);
  for (size_t i = 0; i < self->members.count; i++) member_hang_up(self->members.items[i]);
}

void coordinator_destroy(service *base) {
  if (!base) return;
  coordinator *self = (coordinator *)base;
  discovery_destroy(self->discovery);
  loop_invoke(base->loop, hang_up, self);
  loop_settle(base->loop);
  catalog_destroy(self->shared.catalog);
  dialer_destroy(self->shared.dialer);
  for (size_t i = 0; i < self->members.count; i++) member_destroy(self->members.items[i]);
  free(self->members.items);
  map_deinit(&self->by_address);
  map_deinit(&self->shared.by_instance);
  free(self);
}

bool coordinator_is_ready(const service *base) {
  return ((const coordinator *)base)->ready;
}

bool coordinator_has_worker(const service *base) {
  return ((const coordinator *)base)->has_worker;
}
