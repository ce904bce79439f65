#include "tests/rpc/fake_engine.h"

#include <semaphore.h>
#include <stdatomic.h>

#include "base/memory.h"

enum { QUEUE_LENGTH = 4096 };

struct fake_engine {
  service base;
  atomic_bool refusing;
  call *queue[QUEUE_LENGTH];
  size_t started, taken;
  sem_t arrived, changed;
};

static status start(service *base, call *incoming) {
  fake_engine *self = (fake_engine *)base;
  if (atomic_exchange(&self->refusing, false)) {
    return failure(STATUS_RESOURCE_EXHAUSTED, "the queue is full");
  }
  self->queue[self->started++ % QUEUE_LENGTH] = incoming;
  sem_post(&self->arrived);
  return ok();
}

static void changed(service *base, call *incoming) {
  (void)incoming;
  sem_post(&((fake_engine *)base)->changed);
}

fake_engine *fake_engine_create(void) {
  fake_engine *self = NEW(fake_engine);
  self->base = (service){.loop = loop_create(), .start = start, .changed = changed};
  sem_init(&self->arrived, 0, 0);
  sem_init(&self->changed, 0, 0);
  return self;
}

void fake_engine_destroy(fake_engine *self) {
  loop_destroy(self->base.loop);
  free(self);
}

service *fake_engine_service(fake_engine *self) {
  return &self->base;
}

void fake_engine_refuse_next(fake_engine *self) {
  self->refusing = true;
}

call *fake_engine_take(fake_engine *self) {
  sem_wait(&self->arrived);
  return self->queue[self->taken++ % QUEUE_LENGTH];
}

void fake_engine_await_room(fake_engine *self, call *taken) {
  while (call_backed_up(taken) && !call_cancelled(taken)) sem_wait(&self->changed);
}

void fake_engine_finish_cancelled(fake_engine *self, call *taken) {
  while (!call_cancelled(taken)) sem_wait(&self->changed);
  call_finish(taken, failure(STATUS_INTERNAL, "no caller should see this"));
}

static void send_tokens(call *taken, const int32_t *ids, size_t count,
                        Sheaf__V1__FinishReason reason) {
  Sheaf__V1__Usage usage = SHEAF__V1__USAGE__INIT;
  usage.cached_tokens = FAKE_CACHED_TOKENS;
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.tokens = (int32_t *)ids;
  reply.n_tokens = reply.n_logprobs = count;
  reply.logprobs = NEW_ARRAY(float, count);
  for (size_t i = 0; i < count; i++) reply.logprobs[i] = -(float)ids[i];
  reply.finish_reason = reason;
  reply.usage = &usage;
  call_reply(taken, &reply.base);
  free(reply.logprobs);
}

void fake_send(call *taken, const int32_t *ids, size_t count) {
  send_tokens(taken, ids, count, FINISH_REASON(UNSPECIFIED));
}

void fake_send_last(call *taken, const int32_t *ids, size_t count) {
  send_tokens(taken, ids, count, FINISH_REASON(LENGTH));
  call_finish(taken, ok());
}
