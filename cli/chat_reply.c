#include "cli/chat_reply.h"

#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"

// All of it belongs to the loop until `done` is posted.
typedef struct {
  service *callee;
  const decode_request *request;
  byte_array *text;
  call *running;
  bool is_reasoning, ran_out;
  double started_at, first_at, last_at;
  uint32_t tokens, first_tokens, prompt_tokens, cached_tokens;
  status result;
  sem_t done;
} shown_reply;

// On a terminal it drops control characters, with which a model could send escape sequences.
static void print_plainly(FILE *to, byte_string text, bool dim) {
  bool is_terminal = text.len && isatty(fileno(to));
  if (dim && is_terminal) fputs("\033[2m", to);
  for (size_t i = 0; i < text.len; i++) {
    uint8_t byte = text.data[i];
    bool is_c1 = byte == 0xC2 && i + 1 < text.len && text.data[i + 1] < 0xA0;
    bool is_hidden = is_terminal && (is_c1 || (byte < ' ' && byte != '\n' && byte != '\t'));
    if (!is_hidden) fputc(byte, to);
    i += is_hidden && is_c1;
  }
  if (dim && is_terminal) fputs("\033[0m", to);
  fflush(to);
}

static void on_reply(void *context, message *received) {
  shown_reply *self = context;
  const decode_reply *reply = (const decode_reply *)received;
  self->last_at = clock_seconds();
  if (!self->tokens) {
    self->first_at = self->last_at;
    self->first_tokens = reply->n_tokens;
    self->prompt_tokens = reply->length - reply->n_tokens;
  }
  self->tokens += reply->n_tokens;
  if (reply->usage) self->cached_tokens = reply->usage->cached_tokens;
  self->ran_out = FINISHED(reply, LENGTH);

  print_plainly(stderr, reply->reasoning, true);
  self->is_reasoning |= reply->reasoning.len > 0;
  if (self->is_reasoning && reply->text.len) {
    fputs("\n\n", stderr);
    self->is_reasoning = false;
  }
  print_plainly(stdout, reply->text, false);
  ARRAY_APPEND(self->text, reply->text.data, reply->text.len);
}

static void on_end(void *context, const status *result) {
  shown_reply *self = context;
  self->running = NULL;
  self->result = *result;
  sem_post(&self->done);
}

static void begin(void *context) {
  shown_reply *self = context;
  self->started_at = clock_seconds();
  call_options options = {&inference_decode, &self->request->base, .on_reply = on_reply,
                          .on_end = on_end, .context = self};
  status started = call_start(self->callee, &options, &self->running);
  if (started.code != STATUS_OK) on_end(self, &started);
}

static void interrupt(void *context) {
  shown_reply *self = context;
  if (self->running) call_cancel(self->running, ok());
}

static void print_speed(const shown_reply *self) {
  uint32_t later_tokens = self->tokens - self->first_tokens;
  double rate = later_tokens ? later_tokens / (self->last_at - self->first_at)
                             : self->tokens / (self->last_at - self->started_at);
  char *line = format_string(
      "[%u tokens, %.1f tokens/s; the first after %.0f ms, with %u of %u cached%s]\n", self->tokens,
      rate, 1e3 * (self->first_at - self->started_at), self->cached_tokens, self->prompt_tokens,
      self->ran_out ? "; cut at the limit" : "");
  print_plainly(stdout, byte_string_of("\n"), false);
  print_plainly(stderr, byte_string_of(line), true);
  free(line);
}

// The handler only has to make `sem_wait` return.
static void on_interrupt(int number) {
  (void)number;
}

status show_reply(service *callee, const decode_request *request, byte_array *text) {
  shown_reply self = {callee, request, .text = text};
  sem_init(&self.done, 0, 0);
  struct sigaction before;
  loop_invoke(callee->loop, begin, &self);
  sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, &before);
  while (sem_wait(&self.done) != 0) loop_invoke(callee->loop, interrupt, &self);
  sigaction(SIGINT, &before, NULL);
  sem_destroy(&self.done);
  if (self.tokens) print_speed(&self);
  return self.result;
}
