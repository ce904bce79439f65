#include "rpc/grpc/health.h"

#include <stdatomic.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "proto/grpc/health/v1/health.pb-c.h"

#define HEALTH_METHOD(Name)                                            \
  .path = "/grpc.health.v1.Health/" #Name,                             \
  .request_type = &grpc__health__v1__health_check_request__descriptor, \
  .reply_type = &grpc__health__v1__health_check_response__descriptor

#define SERVING_STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

static const method health_check = {HEALTH_METHOD(Check)};
static const method health_watch = {HEALTH_METHOD(Watch), .kind = METHOD_STREAM};
const method *const health_methods[] = {&health_check, &health_watch, NULL};

typedef struct watcher {
  call *incoming;
  Grpc__Health__V1__HealthCheckResponse told;
  LIST_ENTRY(watcher) others;
} watcher;

typedef struct {
  service base;
  _Atomic health_state state;
  LIST_HEAD(, watcher) watchers;
} health;

static Grpc__Health__V1__HealthCheckResponse answer(const health *self, const call *incoming) {
  byte_string name =
      ((const Grpc__Health__V1__HealthCheckRequest *)call_request(incoming))->service;
  Grpc__Health__V1__HealthCheckResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
  if (name.len > 0 && !byte_string_equals(name, "sheaf.v1.Inference")) {
    reply.status = SERVING_STATUS(SERVICE_UNKNOWN);
  } else {
    reply.status =
        self->state == HEALTH_SERVING ? SERVING_STATUS(SERVING) : SERVING_STATUS(NOT_SERVING);
  }
  return reply;
}

static void update(service *base, call *incoming) {
  health *self = (health *)base;
  watcher *watching = call_state(incoming);
  Grpc__Health__V1__HealthCheckResponse reply = answer(self, incoming);
  if (reply.status != watching->told.status) call_reply(incoming, &reply.base);
  watching->told = reply;
  if (self->state != HEALTH_CLOSED && !call_cancelled(incoming)) return;
  call_finish(incoming, failure(STATUS_UNAVAILABLE, "the server is stopping"));
  LIST_REMOVE(watching, others);
  free(watching);
}

static status start(service *base, call *incoming) {
  health *self = (health *)base;
  if (call_method(incoming) == &health_watch) {
    watcher *watching = NEW(watcher);
    watching->incoming = incoming;
    LIST_INSERT_HEAD(&self->watchers, watching, others);
    call_set_state(incoming, watching);
    update(base, incoming);
    return ok();
  }
  Grpc__Health__V1__HealthCheckResponse reply = answer(self, incoming);
  if (reply.status == SERVING_STATUS(SERVICE_UNKNOWN)) {
    return failure(STATUS_NOT_FOUND, "no such service");
  }
  call_answer(incoming, &reply.base);
  return ok();
}

service *health_create(loop *owner) {
  health *self = NEW(health);
  self->base = (service){.loop = owner, .start = start, .changed = update};
  return &self->base;
}

void health_destroy(service *self) {
  free(self);
}

static void update_all(void *context) {
  health *self = context;
  for (watcher *each = LIST_FIRST(&self->watchers), *next; each; each = next) {
    next = LIST_NEXT(each, others);
    update(&self->base, each->incoming);
  }
}

void health_set(service *self, health_state state) {
  ((health *)self)->state = state;
  loop_invoke(self->loop, update_all, self);
}
