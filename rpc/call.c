#include "rpc/call.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/memory.h"

// Some hundreds of tokens: enough that a reader's short pause never reaches the engine.
enum { BACKLOG_LIMIT_BYTES = 2048 };

struct call {
  loop *loop;
  call_options options;  // with a request of its own
  call_origin origin;

  // Used only on the loop.
  service *callee;
  void *state;
  call_affinity affinity;
  loop_timer *expiry;
  LIST_HEAD(, call) children;
  LIST_ENTRY(call) siblings;
  bool paused;
  bool ended;  // the caller has been told

  // Shared with the service's threads, and changed only under the lock.
  pthread_mutex_t lock;
  message *waiting;
  atomic_size_t backlog_bytes;
  atomic_bool cancelled;
  bool finished;
  bool scheduled;  // `deliver` is posted
  status result;
};

static void call_free(call *self) {
  message_free((message *)self->options.request);
  message_free(self->waiting);
  loop_timer_destroy(self->expiry);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

static void end(call *self) {
  self->ended = true;
  if (self->options.parent) LIST_REMOVE(self, siblings);
  self->options.on_end(self->options.context, &self->result);
}

// Tells both sides what is new, and frees the call once both are done with it.
static void deliver(void *context) {
  call *self = context;
  pthread_mutex_lock(&self->lock);
  bool cancelled = self->cancelled, finished = self->finished;
  bool changed = cancelled && !self->ended;
  message *reply = NULL;
  if (!self->paused || cancelled) {
    changed |= !cancelled && call_backed_up(self);
    reply = self->waiting;
    self->waiting = NULL;
    self->backlog_bytes = 0;
  }
  bool over = cancelled || (finished && !self->waiting);
  self->scheduled = over && finished;  // the last delivery: nothing may post another
  pthread_mutex_unlock(&self->lock);

  if (changed && !finished && self->callee->changed) self->callee->changed(self->callee, self);
  if (reply && !cancelled) self->options.on_reply(self->options.context, reply);
  message_free(reply);
  if (over && !self->ended) end(self);
  if (over && finished) call_free(self);
}

static void unlock_and_deliver(call *self) {
  bool post = !self->scheduled;
  self->scheduled = true;
  pthread_mutex_unlock(&self->lock);
  if (post) loop_post_for(self->loop, self->origin.tenant, deliver, self);
}

static void expire(void *self) {
  call_cancel(self, failure(STATUS_DEADLINE_EXCEEDED, "the deadline has passed"));
}

status call_start(service *callee, const call_options *options, call **out) {
  call *parent = options->parent;
  if (parent && parent->cancelled) {
    if (options->takes_request) message_free((message *)options->request);
    bool failed = parent->result.code != STATUS_OK;
    return failed ? parent->result : failure(STATUS_CANCELLED, "the caller has all that it wants");
  }

  call *self = NEW(call);
  self->loop = callee->loop;
  self->callee = callee;
  self->options = *options;
  if (!options->takes_request) self->options.request = message_copy(options->request);
  message_freeze((message *)self->options.request);
  if (parent && !options->deadline) self->options.deadline = parent->options.deadline;
  if (options->origin) {
    self->origin = *options->origin;
  } else if (parent) {
    self->origin = parent->origin;
  }
  self->paused = parent && parent->paused;
  pthread_mutex_init(&self->lock, NULL);

  status result = callee->start(callee, self);
  if (result.code != STATUS_OK) {
    call_free(self);
    return result;
  }
  if (parent) LIST_INSERT_HEAD(&parent->children, self, siblings);
  if (options->deadline) {
    self->expiry = loop_timer_create(self->loop, expire, self);
    loop_timer_start(self->expiry, options->deadline - clock_seconds());
  }
  if (out) *out = self;
  return ok();
}

void call_cancel(call *self, status reason) {
  if (self->cancelled || self->ended) return;
  pthread_mutex_lock(&self->lock);
  self->result = reason;
  self->cancelled = true;
  unlock_and_deliver(self);
  call *child;
  LIST_FOREACH(child, &self->children, siblings) call_cancel(child, reason);
}

// Children pause too, so replies wait in the innermost call, where their source sees the backlog.
void call_pause(call *self, bool paused) {
  self->paused = paused;
  pthread_mutex_lock(&self->lock);
  if (!paused && self->waiting) {
    unlock_and_deliver(self);
  } else {
    pthread_mutex_unlock(&self->lock);
  }
  call *child;
  LIST_FOREACH(child, &self->children, siblings) call_pause(child, paused);
}

typedef struct {
  service *callee;
  const call_options *options;
  status result;
  sem_t done;
} waiter;

static void pass_reply(void *context, message *reply) {
  const call_options *options = ((waiter *)context)->options;
  if (options->on_reply) options->on_reply(options->context, reply);
}

static void wake_waiter(void *context, const status *result) {
  waiter *self = context;
  self->result = *result;
  sem_post(&self->done);
}

static void start_for_waiter(void *context) {
  waiter *self = context;
  call_options options = *self->options;
  options.on_reply = pass_reply;
  options.on_end = wake_waiter;
  options.context = self;
  status result = call_start(self->callee, &options, NULL);
  if (result.code != STATUS_OK) wake_waiter(self, &result);
}

status call_and_wait(service *callee, const call_options *options) {
  waiter self = {.callee = callee, .options = options};
  sem_init(&self.done, 0, 0);
  loop_post(callee->loop, start_for_waiter, &self);
  await_post(&self.done);
  sem_destroy(&self.done);
  return self.result;
}

const method *call_method(const call *self) {
  return self->options.method;
}

const message *call_request(const call *self) {
  return self->options.request;
}

double call_deadline(const call *self) {
  return self->options.deadline;
}

const call_origin *call_get_origin(const call *self) {
  return &self->origin;
}

bool call_cancelled(const call *self) {
  return self->cancelled;
}

status_code call_cancel_code(const call *self) {
  return self->result.code;
}

bool call_backed_up(const call *self) {
  return self->backlog_bytes >= BACKLOG_LIMIT_BYTES;
}

void call_reply(call *self, const message *reply) {
  const method *called = self->options.method;
  message *spare = message_copy(reply);
  size_t size_bytes = called->merge ? protobuf_c_message_get_packed_size(reply) : 0;
  pthread_mutex_lock(&self->lock);
  if (self->waiting && called->merge) {
    called->merge(self->waiting, spare);
  } else {
    message *replaced = self->waiting;
    self->waiting = spare;
    spare = replaced;
  }
  self->backlog_bytes += size_bytes;
  unlock_and_deliver(self);
  message_free(spare);
}

void call_finish(call *self, status result) {
  pthread_mutex_lock(&self->lock);
  self->finished = true;
  if (!self->cancelled) self->result = result;
  unlock_and_deliver(self);
}

void call_answer(call *self, const message *reply) {
  call_reply(self, reply);
  call_finish(self, ok());
}

void call_set_state(call *self, void *state) {
  self->state = state;
}

void *call_state(const call *self) {
  return self->state;
}

call_affinity *call_get_affinity(call *self) {
  while (!self->ended && self->options.parent) self = self->options.parent;
  return &self->affinity;
}

status call_forward(call *self, service *callee) {
  self->callee = callee;
  return callee->start(callee, self);
}
