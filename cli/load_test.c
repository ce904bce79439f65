#include "cli/load_test.h"

#include <inttypes.h>
#include <semaphore.h>
#include <time.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "cli/calls.h"

enum { PROGRESS_SECONDS = 2 };

// All of it belongs to the loop until `done` is posted.
typedef struct {
  service *callee;
  const settings *asked;
  load_plan plan;
  load_result *result;
  struct drand48_data random;
  int32_t *prompt;

  int started;
  int ended;
  int prefilling;
  double started_at;
  double prefilling_since;
  status outcome;
  sem_t done;
} load_test;

typedef struct {
  load_test *test;
  double started_at, first_reply_at, last_reply_at;
  int tokens;
  int first_reply_tokens;
} timed_call;

static void start_call(load_test *self);

static void on_reply(void *context, message *received) {
  timed_call *timed = context;
  load_test *self = timed->test;
  load_result *result = self->result;
  const decode_reply *reply = (const decode_reply *)received;
  if (reply->finish_reason && reply->usage) {
    result->prompt_tokens += reply->usage->prompt_tokens;
    result->cached_tokens += reply->usage->cached_tokens;
  }
  if (reply->n_tokens == 0) return;

  double now = clock_seconds();
  if (timed->tokens == 0) {
    timed->first_reply_at = now;
    timed->first_reply_tokens = reply->n_tokens;
    ARRAY_PUSH(&result->first_token_seconds, now - timed->started_at);
    if (--self->prefilling == 0) result->prefill_seconds += now - self->prefilling_since;
  } else {
    // Tokens that come in one reply share its wait.
    double wait = (now - timed->last_reply_at) / reply->n_tokens;
    for (size_t i = 0; i < reply->n_tokens; i++) {
      ARRAY_PUSH(&result->between_tokens_seconds, wait);
    }
  }
  timed->last_reply_at = now;
  timed->tokens += reply->n_tokens;
  result->generated_tokens += reply->n_tokens;
}

static void on_end(void *context, const status *outcome) {
  timed_call *timed = context;
  load_test *self = timed->test;
  int later_tokens = timed->tokens - timed->first_reply_tokens;
  if (later_tokens > 0) {
    ARRAY_PUSH(&self->result->stream_rates,
               later_tokens / (timed->last_reply_at - timed->first_reply_at));
  }
  free(timed);
  self->ended++;
  if (self->outcome.code == STATUS_OK) self->outcome = *outcome;
  start_call(self);
  if (self->ended < self->started) return;
  self->result->seconds = clock_seconds() - self->started_at;
  sem_post(&self->done);
}

static long draw(load_test *self) {
  long value;
  lrand48_r(&self->random, &value);
  return value;
}

static status send_request(load_test *self, timed_call *timed) {
  Sheaf__V1__Tokens tokens = SHEAF__V1__TOKENS__INIT;
  tokens.ids = self->prompt;
  tokens.n_ids = self->asked->prompt_tokens;
  for (size_t i = 0; i < tokens.n_ids; i++) tokens.ids[i] = draw(self) % self->plan.vocabulary_size;
  Sheaf__V1__Prompt prompt = SHEAF__V1__PROMPT__INIT;
  prompt.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  prompt.tokens = &tokens;
  Sheaf__V1__Sampling rules = sampling_message(self->asked);
  rules.optional_seed_case = SHEAF__V1__SAMPLING__OPTIONAL_SEED_SEED;
  rules.seed = draw(self);
  decode_request request = decode_message(self->asked, &prompt, &rules);
  request.model = self->plan.model;
  request.max_tokens = self->plan.max_tokens;
  request.ignore_eos = true;

  call_options options = {.method = &inference_decode,
                          .request = &request.base,
                          .on_reply = on_reply,
                          .on_end = on_end,
                          .context = timed};
  *timed = (timed_call){.test = self, .started_at = clock_seconds()};
  return call_start(self->callee, &options, NULL);
}

// Unless the test is over.
static void start_call(load_test *self) {
  if (self->started == self->plan.requests || self->outcome.code != STATUS_OK) return;
  timed_call *timed = NEW(timed_call);
  self->outcome = send_request(self, timed);
  if (self->outcome.code != STATUS_OK) {
    free(timed);
    return;
  }
  self->started++;
  if (self->prefilling++ == 0) self->prefilling_since = timed->started_at;
}

static void start_streams(void *context) {
  load_test *self = context;
  self->started_at = clock_seconds();
  for (int i = 0; i < self->asked->streams; i++) start_call(self);
  if (self->started == 0) sem_post(&self->done);
}

static void log_progress(void *context) {
  const load_test *self = context;
  log_info("%d of %d calls have ended, %" PRId64 " tokens generated", self->ended,
           self->plan.requests, self->result->generated_tokens);
}

static bool wait_briefly(sem_t *done) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_sec += PROGRESS_SECONDS;
  return sem_timedwait(done, &until) == 0;
}

status load_test_run(service *callee, const settings *asked, load_plan plan, load_result *out) {
  *out = (load_result){0};
  load_test self = {.callee = callee, .asked = asked, .plan = plan, .result = out};
  self.prompt = NEW_ARRAY(int32_t, asked->prompt_tokens);
  srand48_r(plan.seed, &self.random);
  sem_init(&self.done, 0, 0);
  loop_invoke(callee->loop, start_streams, &self);
  while (!wait_briefly(&self.done)) loop_invoke(callee->loop, log_progress, &self);
  sem_destroy(&self.done);
  free(self.prompt);
  return self.outcome;
}

void load_result_deinit(load_result *self) {
  free(self->first_token_seconds.items);
  free(self->between_tokens_seconds.items);
  free(self->stream_rates.items);
}
