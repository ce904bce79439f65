// What only a failing device or a stuck grammar shows. This file stands in for the runner and the
// grammars at link time.
#include "worker/engine.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/memory.h"
#include "tests/support/check.h"
#include "text/grammar/grammar.h"

enum { SLOTS = 2, CALLS = 5, DEPTH = 2 };

struct runner {
  runner_capacity capacity;
  step_output *newest[SLOTS];  // of each slot, in the newest step
  step_output outputs[DEPTH][SLOTS];
  int submitted, collected;
  _Atomic int32_t every_token;
  atomic_bool broken;
  atomic_int bias_uploads;
  token_bias last_bias;
};

const runner_capacity *runner_get_capacity(const runner *self) {
  return &self->capacity;
}

void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from) {
  (void)self, (void)slot, (void)tokens, (void)count, (void)generated_from;
}

void runner_set_biases(runner *self, int slot, const token_bias *biases, int count) {
  (void)slot;
  self->last_bias = biases[count - 1];
  self->bias_uploads++;
}

void runner_set_mask(runner *self, int slot, const uint32_t *mask) {
  (void)self, (void)slot, (void)mask;
}

void runner_set_masks(runner *self, int slot, const uint32_t *masks, int count) {
  (void)masks;
  if (!count) self->newest[slot]->token = TOKEN_REJECTED;
}

void runner_copy_pages(runner *self, const copy_batch *copies) {
  (void)self, (void)copies;
  fail();
}

copy_progress runner_get_copy_progress(const runner *self) {
  (void)self;
  return (copy_progress){0};
}

void runner_set_copy_listener(runner *self, copy_listener *listener, void *context) {
  (void)self, (void)listener, (void)context;
}

void runner_submit(runner *self, const step *plan) {
  step_output *next = self->outputs[self->submitted++ % DEPTH];
  for (int i = 0; i < plan->sequence_count; i++) {
    if (plan->sequences[i].output_count) {
      *(self->newest[plan->sequences[i].slot] = next++) = (step_output){self->every_token, 0};
    }
  }
}

status runner_collect(runner *self, const step_output **outputs) {
  *outputs = self->outputs[self->collected++ % DEPTH];
  return self->broken ? failure(STATUS_INTERNAL, "fell off the bus") : ok();
}

// A grammar is one byte: the number of masks that it gives before it sticks, until it is cancelled.
struct grammar_matcher {
  int masks_left;
  grammar_cancel cancel;
};

static atomic_int stuck_grammars;

status grammar_compiler_create(const span *tokens, int token_count, const int32_t *end_tokens,
                               int end_token_count, grammar_compiler **out) {
  (void)tokens, (void)token_count, (void)end_tokens, (void)end_token_count, (void)out;
  return ok();
}

void grammar_compiler_destroy(grammar_compiler *self) {
  (void)self;
}

status grammar_compile(grammar_compiler *compiler, span grammar, grammar_cancel cancel,
                       grammar_matcher **out) {
  (void)compiler;
  *out = duplicate(&(grammar_matcher){grammar.bytes[0], cancel}, sizeof **out);
  return ok();
}

void grammar_matcher_destroy(grammar_matcher *self) {
  free(self);
}

status grammar_accept(grammar_matcher *self, int32_t token) {
  (void)self, (void)token;
  return ok();
}

void grammar_rollback(grammar_matcher *self, size_t count) {
  (void)self, (void)count;
}

status grammar_fill_mask(grammar_matcher *self, uint32_t *mask) {
  (void)mask;
  if (self->masks_left-- > 0) return ok();
  stuck_grammars++;
  while (!self->cancel.is_cancelled(self->cancel.context)) usleep(1000);
  stuck_grammars--;
  return failure(STATUS_CANCELLED, "cancelled");
}

static runner device;
static service *engine;
static atomic_int unavailable;

static void count_end(void *context, const status *result) {
  (void)context;
  unavailable += result->code == STATUS_UNAVAILABLE;
}

static void ignore_reply(void *context, message *reply) {
  (void)context, (void)reply;
}

static call_options decode_call(void) {
  static int32_t ids[] = {1, 2, 3};
  static Sheaf__V1__Tokens tokens = SHEAF__V1__TOKENS__INIT;
  static Sheaf__V1__Prompt prompt = SHEAF__V1__PROMPT__INIT;
  static Sheaf__V1__Sampling rules = SHEAF__V1__SAMPLING__INIT;
  static decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  tokens.ids = ids;
  tokens.n_ids = COUNT_OF(ids);
  prompt.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  prompt.tokens = &tokens;
  request.prompt = &prompt;
  request.sampling = &rules;
  request.optional_max_tokens_case = SHEAF__V1__DECODE_REQUEST__OPTIONAL_MAX_TOKENS_MAX_TOKENS;
  request.max_tokens = 10000;
  return (call_options){.method = &inference_decode,
                        .request = &request.base,
                        .on_reply = ignore_reply,
                        .on_end = count_end};
}

static status decode_and_wait(void) {
  call_options options = decode_call();
  return call_and_wait(engine, &options);
}

static void start_engine(int32_t every_token, int suppressed_count) {
  device = (runner){.capacity = {.slots = SLOTS,
                                 .context = 20000,
                                 .step_tokens = 16,
                                 .queue_depth = DEPTH,
                                 .pool_count = 1,
                                 .pools = {{.page_count = 2000}}},
                    .every_token = every_token};
  static const int32_t end_token = 0, suppressed_token = 5;
  static const language no_words;
  engine =
      engine_create(loop_create(), &device,
                    &(engine_options){&end_token, 1, &suppressed_token, suppressed_count,
                                      .fingerprint = "", .max_queue = CALLS, .lang = &no_words});
}

static void stop_engine(void) {
  loop *owner = engine->loop;
  engine_destroy(engine);
  loop_destroy(owner);
}

// Nobody reads them, so they stay in the engine.
static void start_paused_calls(void *context) {
  call **calls = context;
  call_options options = decode_call();
  for (int i = 0; i < CALLS; i++) {
    if (call_start(engine, &options, &calls[i]).code == STATUS_OK) call_pause(calls[i], true);
  }
}

static void resume_calls(void *calls) {
  for (int i = 0; i < CALLS; i++) call_pause(((call **)calls)[i], false);
}

TEST(a_lost_device_ends_every_call) {
  start_engine(1, 0);
  call *calls[CALLS];
  loop_invoke(engine->loop, start_paused_calls, calls);
  assert_ok(decode_and_wait());
  device.broken = true;
  assert_status(decode_and_wait(), STATUS_UNAVAILABLE, "fell off the bus");
  assert_status(decode_and_wait(), STATUS_UNAVAILABLE, "fell off the bus");
  loop_invoke(engine->loop, resume_calls, calls);
  while (engine_get_load(engine).health != ENGINE_LOST) sched_yield();
  stop_engine();
  assert_int_equal(unavailable, CALLS);
}

TEST(a_logit_that_is_not_finite_fails_the_call_and_not_the_engine) {
  start_engine(TOKEN_FAILED, 0);
  assert_status(decode_and_wait(), STATUS_INTERNAL, "not finite");
  device.every_token = 1;
  assert_ok(decode_and_wait());
  assert_int_equal(engine_get_load(engine).health, ENGINE_WORKING);
  stop_engine();
}

typedef struct {
  uint8_t masks;
  uint32_t max_tokens;
  call *started;
  atomic_int tokens;
  atomic_bool has_ended;
} guided_call;

static void count_tokens(void *context, message *reply) {
  ((guided_call *)context)->tokens += (int)((decode_reply *)reply)->n_tokens;
}

static void note_end(void *context, const status *result) {
  (void)result;
  ((guided_call *)context)->has_ended = true;
}

static void start_guided(void *context) {
  guided_call *self = context;
  Sheaf__V1__ReplyFormat format = SHEAF__V1__REPLY_FORMAT__INIT;
  format.grammar = (byte_string){1, &self->masks};
  decode_request request = *(const decode_request *)decode_call().request;
  request.reply_format = &format;
  request.max_tokens = self->max_tokens;
  call_options options = {&inference_decode, &request.base, .on_reply = count_tokens,
                          .on_end = note_end, .context = self};
  if (call_start(engine, &options, &self->started).code != STATUS_OK) abort();
}

static void cancel_guided(void *context) {
  call_cancel(((guided_call *)context)->started, ok());
}

TEST(a_stuck_grammar_holds_up_only_its_own_call_and_stops_with_it) {
  start_engine(1, 0);
  for (uint8_t masks = 0; masks <= 3; masks += 3) {
    guided_call stuck = {masks, .max_tokens = 100}, quick = {100, .max_tokens = 100};
    loop_invoke(engine->loop, start_guided, &stuck);
    while (!stuck_grammars) sched_yield();
    assert_ok(decode_and_wait());
    loop_invoke(engine->loop, start_guided, &quick);
    while (!quick.has_ended) usleep(1000);
    assert_int_equal(quick.tokens, 100);
    assert_int_equal(stuck.tokens, masks);
    loop_invoke(engine->loop, cancel_guided, &stuck);
    while (stuck_grammars || !stuck.has_ended || engine_get_load(engine).running) sched_yield();
  }
  stop_engine();
}

TEST(suppressed_tokens_are_set_once_in_a_slot) {
  start_engine(1, 1);
  for (int i = 0; i < 3; i++) assert_ok(decode_and_wait());
  assert_int_equal(device.bias_uploads, 1);
  assert_true(device.last_bias.token == 5 && device.last_bias.bias == -INFINITY);
  stop_engine();
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_lost_device_ends_every_call),
      cmocka_unit_test(a_logit_that_is_not_finite_fails_the_call_and_not_the_engine),
      cmocka_unit_test(a_stuck_grammar_holds_up_only_its_own_call_and_stops_with_it),
      cmocka_unit_test(suppressed_tokens_are_set_once_in_a_slot),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
