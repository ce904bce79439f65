#include "coordinator/cluster/member.h"

#include "base/log.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "base/random.h"

COUNTER(workers_lost_total, "Times that a worker died, hung or was cut off.");

enum {
  LATE_BEATS = 6,         // three reports
  CONNECTING_BEATS = 50,  // the least that a new link gets for its first report
  RETRY_BEAT_LIMIT = 10,
};

member *member_create(member_context *shared, const char *address, const char *host_name) {
  member *self = NEW(member);
  self->shared = shared;
  self->address = format_string("%s", address);
  self->host_name = format_string("%s", host_name);
  self->problem = failure(STATUS_UNAVAILABLE, "connecting");
  return self;
}

void member_destroy(member *self) {
  free(self->address);
  free(self->host_name);
  free(self);
}

static status join(member *self, const worker_report *report) {
  map *joined = &self->shared->by_instance;
  const member *twin = map_get(joined, &report->instance, sizeof report->instance);
  if (twin) return failure(STATUS_ALREADY_EXISTS, "it is also at %s", twin->address);
  model_version *model;
  TRY(catalog_obtain(self->shared->catalog, report->model_version, self->link.client, &model));
  self->model_version = model;
  self->link.instance = report->instance;
  self->link.fingerprint = duplicate(report->fingerprint.data, report->fingerprint.len);
  map_put(joined, &self->link.instance, sizeof self->link.instance, self);
  self->target = model_version_add_worker(model, &self->link, report);
  log_info("worker %s has joined, with %s (%.8s)", self->address, model->served.name,
           self->link.fingerprint);
  return ok();
}

// A worker that has drained leaves with OK.
static void leave(member *self, const status *why) {
  if (!self->model_version) return;
  bool crashed = why->code != STATUS_OK;
  if (crashed) {
    log_warning("worker %s is lost: %s", self->address, why->message);
    metric_add(&workers_lost_total, 1);
  } else {
    log_info("worker %s has left", self->address);
  }
  map_remove(&self->shared->by_instance, &self->link.instance, sizeof self->link.instance);
  model_version_remove_worker(self->model_version, self->target, crashed);
  self->model_version = NULL;
  free(self->link.fingerprint);
}

// Logs a problem when its code changes, except for the usual ones, such as a worker not yet up.
static void set_problem(member *self, status problem) {
  bool usual = problem.code == STATUS_OK || problem.code == STATUS_UNAVAILABLE ||
               problem.code == STATUS_ALREADY_EXISTS;
  if (!usual && problem.code != self->problem.code) {
    log_warning("worker %s: %s", self->address, problem.message);
  }
  self->problem = problem;
}

static void take_report(member *self, const worker_report *report) {
  message_free((message *)self->latest);
  self->latest = (worker_report *)message_copy(&report->base);
  self->quiet_beats = self->failures = 0;
  bool ready = report->state == WORKER_STATE(READY);
  if (!ready && report->state != WORKER_STATE(DRAINING)) {
    set_problem(self, failure(STATUS_UNAVAILABLE, "its device has failed or stalled"));
    leave(self, &self->problem);
    return;
  }
  if (!self->model_version && ready) set_problem(self, join(self, report));
  if (self->model_version)
    model_version_report(self->model_version, self->target, report, !ready || !self->listed);
}

static void on_news(void *context, message *received) {
  member *self = context;
  const watch_reply *news = (watch_reply *)received;
  if (self->model_version) router_deliver(&self->model_version->router, &self->link, news);
  if (news->report) take_report(self, news->report);
}

static void on_link_end(void *context, const status *result) {
  member *self = context;
  leave(self, result);
  // Log once why links keep failing. The cause may be a wrong certificate, say.
  if (self->failures == RETRY_BEAT_LIMIT && result->code == STATUS_UNAVAILABLE) {
    log_warning("worker %s is out of reach: %s", self->address, result->message);
  }
  set_problem(self, result->code ? *result : failure(STATUS_UNAVAILABLE, "it has stopped"));
  dialer_close(self->link.client);
  message_free((message *)self->latest);
  self->latest = NULL;
  self->watch = NULL;
  self->quiet_beats = 0;
  self->failures++;
}

static void open_link(member *self) {
  self->link = (worker_link){
      .client = dialer_open(self->shared->dialer, self->address, self->host_name),
      .address = self->address,
      .mux_id = secret_bits() | 1,
  };
  Sheaf__V1__WatchRequest request = SHEAF__V1__WATCH_REQUEST__INIT;
  request.mux_id = self->link.mux_id;
  call_options options = {
      .method = &cluster_watch,
      .request = &request.base,
      .on_reply = on_news,
      .on_end = on_link_end,
      .context = self,
  };
  self->quiet_beats = 0;
  status result = call_start(self->link.client, &options, &self->watch);
  if (result.code != STATUS_OK) on_link_end(self, &result);
}

void member_beat(member *self) {
  self->quiet_beats++;
  if (!self->watch) {
    if (self->listed && self->quiet_beats >= MIN(self->failures, RETRY_BEAT_LIMIT)) open_link(self);
    return;
  }
  if (self->model_version && self->quiet_beats > LATE_BEATS) routing_doubt(self->target);
  int limit = MAX(self->shared->silent_beat_limit, self->latest ? 0 : CONNECTING_BEATS);
  if (self->quiet_beats <= limit) return;
  call_cancel(self->watch,
              failure(STATUS_UNAVAILABLE, "it has been silent for %.1f s", limit * BEAT_SECONDS));
}

void member_hang_up(member *self) {
  if (self->watch) call_cancel(self->watch, ok());
}
