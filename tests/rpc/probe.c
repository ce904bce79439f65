#include "tests/rpc/probe.h"

#include <semaphore.h>

#include "base/memory.h"
#include "tests/support/check.h"

// The loop changes it, and the test reads it there too.
struct probe {
  service *callee;
  call_options options;
  call *running;
  ARRAY(message *) replies;
  size_t read_count;
  message *next;
  bool paused;
  status result;
  sem_t news, ended;  // `news` is posted for each reply, and for the end
};

static void on_reply(void *context, message *reply) {
  probe *self = context;
  ARRAY_PUSH(&self->replies, message_copy(reply));
  sem_post(&self->news);
}

static void on_end(void *context, const status *result) {
  probe *self = context;
  self->running = NULL;
  self->result = *result;
  sem_post(&self->news);
  sem_post(&self->ended);
}

static void start(void *context) {
  probe *self = context;
  status result = call_start(self->callee, &self->options, &self->running);
  if (result.code != STATUS_OK) on_end(self, &result);
}

probe *probe_start(service *callee, const method *called, const void *request, double deadline) {
  probe *self = NEW(probe);
  self->callee = callee;
  self->options =
      (call_options){called, request, NULL, deadline, on_reply, on_end, .context = self};
  sem_init(&self->news, 0, 0);
  sem_init(&self->ended, 0, 0);
  loop_invoke(callee->loop, start, self);
  return self;
}

static void take_next(void *context) {
  probe *self = context;
  bool any = self->read_count < self->replies.count;
  self->next = any ? self->replies.items[self->read_count++] : NULL;
}

const void *probe_next(probe *self) {
  sem_wait(&self->news);
  loop_invoke(self->callee->loop, take_next, self);
  return self->next;
}

static void apply_pause(void *context) {
  probe *self = context;
  if (self->running) call_pause(self->running, self->paused);
}

void probe_pause(probe *self, bool paused) {
  self->paused = paused;
  loop_invoke(self->callee->loop, apply_pause, self);
}

static void cancel(void *context) {
  call_cancel(((probe *)context)->running, failure(STATUS_CANCELLED, "by the test"));
}

void probe_cancel(probe *self) {
  loop_invoke(self->callee->loop, cancel, self);
}

status probe_end(probe *self) {
  sem_wait(&self->ended);
  status result = self->result;
  for (size_t i = 0; i < self->replies.count; i++) message_free(self->replies.items[i]);
  free(self->replies.items);
  free(self);
  return result;
}

Sheaf__V1__Prompt *prompt_of_tokens(prompt_storage *storage, const int32_t *ids, size_t count) {
  *storage = (prompt_storage){SHEAF__V1__PROMPT__INIT, SHEAF__V1__TOKENS__INIT};
  storage->tokens.ids = (int32_t *)ids;
  storage->tokens.n_ids = count;
  storage->prompt.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  storage->prompt.tokens = &storage->tokens;
  return &storage->prompt;
}

Sheaf__V1__Prompt *prompt_of_text(prompt_storage *storage, byte_string text) {
  sheaf__v1__prompt__init(&storage->prompt);
  storage->prompt.kind_case = SHEAF__V1__PROMPT__KIND_TEXT;
  storage->prompt.text = text;
  return &storage->prompt;
}

void assert_ids(const int32_t *ids, size_t count, const int32_t *expected, size_t expected_count) {
  assert_int_equal(count, expected_count);
  assert_memory_equal(ids, expected, count * sizeof *ids);
}

void assert_prompt(const call *taken, const int32_t *expected, size_t expected_count) {
  const message *request = call_request(taken);
  const Sheaf__V1__Prompt *prompt = call_method(taken) == &inference_decode
                                        ? ((const decode_request *)request)->prompt
                                        : ((const prefill_request *)request)->prompt;
  assert_int_equal(prompt->kind_case, SHEAF__V1__PROMPT__KIND_TOKENS);
  assert_ids(prompt->tokens->ids, prompt->tokens->n_ids, expected, expected_count);
}
