// What only a failing device shows. This file stands in for the runner at link time.
#include "worker/engine.h"

#include <sched.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "tests/support/check.h"

enum { SLOTS = 2, CALLS = 5 };

struct runner {
  runner_capacity capacity;
  step_output outputs[SLOTS];
  atomic_bool broken;
};

const runner_capacity *runner_get_capacity(const runner *self) {
  return &self->capacity;
}

void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from) {
  (void)self, (void)slot, (void)tokens, (void)count, (void)generated_from;
}

void runner_set_biases(runner *self, int slot, const token_bias *biases, int count) {
  (void)self, (void)slot, (void)biases, (void)count;
}

void runner_set_mask(runner *self, int slot, const uint32_t *mask) {
  (void)self, (void)slot, (void)mask;
}

void runner_submit(runner *self, const step *plan) {
  (void)self, (void)plan;
}

status runner_collect(runner *self, const step_output **outputs) {
  *outputs = self->outputs;
  return self->broken ? failure(STATUS_INTERNAL, "fell off the bus") : ok();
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

static void start_engine(int32_t every_token) {
  device = (runner){.capacity = {.slots = SLOTS,
                                 .context = 20000,
                                 .step_tokens = 16,
                                 .queue_depth = 2,
                                 .pool_count = 1,
                                 .pools = {{.page_count = 2000}}},
                    .outputs = {{.token = every_token}, {.token = every_token}}};
  engine = engine_create(loop_create(), &device, &(engine_options){.max_queue = CALLS});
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
  start_engine(1);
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
  start_engine(TOKEN_FAILED);
  assert_status(decode_and_wait(), STATUS_INTERNAL, "not finite");
  device.outputs[0].token = 1;
  assert_ok(decode_and_wait());
  assert_int_equal(engine_get_load(engine).health, ENGINE_WORKING);
  stop_engine();
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_lost_device_ends_every_call),
      cmocka_unit_test(a_logit_that_is_not_finite_fails_the_call_and_not_the_engine),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
