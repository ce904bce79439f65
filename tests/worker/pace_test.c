// The scheduler on simulated GPUs, whose steps take a time that it has to learn.
//
// Their costs follow the published models' operations and bytes on an H100. They are not of the
// form that the scheduler assumes, and they are measured by a host that is sometimes late.
#include <math.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "tests/support/check.h"
#include "worker/scheduler/scheduler.h"

enum { STEP_TOKENS = 8192, DEPTH = 2, SLOTS = 2048, LONG = 32768, CONTEXT = 4 * LONG + 1 };
static const double GAP_SECONDS = 0.04, LIMIT_SECONDS = 0.05, LATE_SECONDS = 3e-3;

typedef struct {
  double experts_seconds;  // to read them all
  double token_seconds;
  double doubling_position;  // where attention costs a prompt as much as all the rest
  double stream_key_seconds;
  int window;
} gpu;

static const gpu GPUS[] = {
    {4.3e-3, 17e-6, 46000, 7e-9, 1024},  // Gemma 4
    {3.4e-3, 16e-6, 36000, 8e-9, 128},   // gpt-oss-20b
    {5.8e-3, 15e-6, 7700, 30e-9, 0},     // Qwen3-30B
    {9e-3, 60e-6, 5000, 40e-9, 0},       // a larger model than the first prices are for
};

typedef struct {
  double arrived_at, first_token_at, last_token_at;
  int cached_tokens;
} client;

static struct {
  const gpu *device;
  scheduler *scheduler;
  uint64_t random;
  double now, last_heard_at;
  double ends_at[DEPTH];
  int submitted, collected;
  int most_sequences;  // in one step
  double longest_gap_seconds;
  client clients[SLOTS];
  int client_count;
} world;

static void begin_with_slots(const gpu *device, uint64_t seed, int slots) {
  if (world.scheduler) scheduler_destroy(world.scheduler);
  memset(&world, 0, sizeof world);
  runner_capacity capacity = {
      .slots = slots,
      .context = CONTEXT,
      .step_tokens = STEP_TOKENS,
      .queue_depth = DEPTH,
      .pool_count = device->window ? 2 : 1,
      .pools = {{.page_count = 40000}, {.window = device->window, .page_count = 10000}},
  };
  world.device = device;
  world.random = seed;
  world.scheduler = scheduler_create(&capacity, &(scheduler_options){.gap_seconds = GAP_SECONDS});
}

static void begin(const gpu *device, uint64_t seed) {
  begin_with_slots(device, seed, SLOTS);
}

// A prompt is one token over and over.
static client *add_as(const char *tenant, int32_t token, int length, int max_tokens) {
  static int32_t tokens[CONTEXT];
  for (int i = 0; i < length; i++) tokens[i] = token;
  client *added = &world.clients[world.client_count++];
  added->arrived_at = world.now;
  scheduler_add(
      world.scheduler,
      &(sequence_request){added, tenant, .prompt = {.tokens = tokens, .length = length},
                          .max_tokens = max_tokens, .rules.sampling.repetition_penalty = 1});
  return added;
}

static client *add(int32_t token, int length, int max_tokens) {
  return add_as("", token, length, max_tokens);
}

static double prompt_seconds(int position, int count) {
  const gpu *device = world.device;
  return count * device->token_seconds * (1 + (position + count / 2.0) / device->doubling_position);
}

static double run_step(const step *work) {
  double seconds = 1.5e-3;
  int tokens = 0;
  for (int i = 0; i < work->sequence_count; i++) {
    const step_sequence *row = &work->sequences[i];
    tokens += row->token_count;
    seconds += row->token_count > 1
                   ? prompt_seconds(row->position, row->token_count)
                   : world.device->token_seconds + row->position * world.device->stream_key_seconds;
  }
  world.most_sequences = MAX(world.most_sequences, work->sequence_count);
  seconds += world.device->experts_seconds * (1 - exp(-tokens / 16.0));
  return seconds * (0.95 + 1e-3 * random_below(&world.random, 100));
}

static void hear(const sequence_report *report) {
  client *self = report->owner;
  if (self->first_token_at) {
    world.longest_gap_seconds = MAX(world.longest_gap_seconds, world.now - self->last_token_at);
  } else {
    self->first_token_at = world.now;
  }
  self->last_token_at = world.now;
  self->cached_tokens = report->cached_tokens;
}

static void submit_steps(void) {
  for (const step_plan *plan; (plan = scheduler_plan(world.scheduler)); world.submitted++) {
    double start = MAX(world.now, world.ends_at[(world.submitted + DEPTH - 1) % DEPTH]);
    world.ends_at[world.submitted % DEPTH] = start + run_step(&plan->step);
  }
}

static void advance(void) {
  static const step_output outputs[STEP_TOKENS];
  submit_steps();
  double late_seconds = random_below(&world.random, 20) ? 0 : LATE_SECONDS;
  world.now = fmax(world.now + 1e-5, world.ends_at[world.collected++ % DEPTH] + late_seconds);
  const sequence_report *reports;
  int count =
      scheduler_complete(world.scheduler, outputs, world.now - world.last_heard_at, &reports);
  world.last_heard_at = world.now;
  for (int i = 0; i < count; i++) hear(&reports[i]);
}

static double seconds_to_first_token(const client *asker) {
  while (!asker->first_token_at) advance();
  return asker->first_token_at - asker->arrived_at;
}

static void start_streams(int count, int length) {
  for (int i = 0; i < count; i++) add(-i - 1, length, 4000);
  seconds_to_first_token(&world.clients[count - 1]);
  for (int i = 0; i < 50; i++) advance();
  world.longest_gap_seconds = 0;
}

// The second and third prompts start where the prices were last learnt deep in another.
static void check_long_prompts(const gpu *device, int streams) {
  begin(device, streams);
  start_streams(streams, 1024);
  for (int32_t token = 1; token <= 3; token++) {
    double slowdown = seconds_to_first_token(add(token, LONG, 1)) / prompt_seconds(0, LONG);
    assert_true(slowdown < 3);
  }
  assert_true(world.longest_gap_seconds < LIMIT_SECONDS);
}

TEST(a_long_prompt_neither_holds_up_streams_nor_starves) {
  for (const gpu *device = GPUS; device < GPUS + COUNT_OF(GPUS); device++) {
    for (int streams = 1; streams <= 64; streams *= 8) check_long_prompts(device, streams);
  }
}

TEST(a_prompt_gets_a_share_of_steps_that_streams_alone_make_too_long) {
  begin(&GPUS[2], 1);
  start_streams(2000, 128);
  assert_int_equal(world.most_sequences, 2000);
  assert_true(seconds_to_first_token(add(1, LONG, 1)) < 4 * prompt_seconds(0, LONG));
}

// On a device so slow that reading the weights takes longer than the gap.
TEST(short_prompts_share_the_page_of_tokens_that_any_step_has_room_for) {
  enum { LENGTH = 4, PROMPTS = 80 };
  static const gpu slow = {0.1, 1e-2, 7700, 30e-9, 0};
  begin(&slow, 1);
  start_streams(1, 128);
  seconds_to_first_token(add(1, 1024, 1));
  int steps_before = world.submitted;
  for (int32_t token = 2; token < 2 + PROMPTS; token++) add(token, LENGTH, 1);
  seconds_to_first_token(&world.clients[world.client_count - 1]);
  int least = LENGTH * PROMPTS / PAGE_TOKENS;
  assert_int_in_range(world.submitted - steps_before, least, least + DEPTH);
}

TEST(without_streams_a_prompt_that_fits_a_step_is_not_cut) {
  begin(&GPUS[2], 1);
  seconds_to_first_token(add(1, STEP_TOKENS, 1));
  assert_int_equal(world.submitted, 1);
}

// The short one arrives just as a step has been queued, which is the worst time.
static void check_short_behind_long(const gpu *device, const char *tenant) {
  enum { LENGTH = 100000, SHORT_PROMPTS = 8 };
  begin(device, 1);
  double alone_seconds = seconds_to_first_token(add(1, LENGTH, 1));
  assert_true(alone_seconds < 1.1 * prompt_seconds(0, LENGTH));
  const client *slow = add(2, LENGTH, 1);
  for (int i = 0; i < SHORT_PROMPTS; i++) {
    while (world.now < slow->arrived_at + alone_seconds * i / SHORT_PROMPTS) advance();
    submit_steps();
    assert_true(seconds_to_first_token(add_as(tenant, 3 + i, 64, 1)) < 0.15);
  }
  assert_true(seconds_to_first_token(slow) < 1.1 * alone_seconds);
}

TEST(a_short_prompt_passes_a_long_one_within_150_ms) {
  for (const gpu *device = GPUS; device < GPUS + 3; device++) {
    check_short_behind_long(device, "");
    check_short_behind_long(device, "other");
  }
}

// It arrives just as a step has been queued, and the other tenant's prompts fill every step.
TEST(a_short_chat_waits_for_one_full_step_of_another_tenant) {
  for (const gpu *device = GPUS; device < GPUS + 3; device++) {
    begin(device, 1);
    double quiet_seconds = seconds_to_first_token(add_as("other", 1, 64, 1));
    start_streams(64, 128);
    for (int32_t token = 2; token < 500; token++) add(token, 512, 1);
    seconds_to_first_token(add_as("other", 500, 64, 1));
    for (int32_t token = 501; token < 510; token++) {
      for (int i = 0; i < 4; i++) advance();
      submit_steps();
      double seconds = seconds_to_first_token(add_as("other", token, 64, 1));
      assert_true(seconds < 3 * quiet_seconds + GAP_SECONDS);
    }
  }
}

static double mean_step_seconds(void) {
  enum { STEPS = 20 };
  double start = world.now;
  for (int i = 0; i < STEPS; i++) advance();
  return (world.now - start) / STEPS;
}

static void check_chat_beside_streams(const gpu *device, int streams, int slots) {
  begin_with_slots(device, streams, slots);
  double quiet_seconds = seconds_to_first_token(add_as("other", 1, 64, 1));
  start_streams(streams, 32);
  for (int32_t token = 2; token < 20; token++) {
    double step_seconds = mean_step_seconds();
    submit_steps();
    double seconds = seconds_to_first_token(add_as("other", token, 64, 1));
    assert_true(seconds < 3 * quiet_seconds + step_seconds + LATE_SECONDS);
  }
}

TEST(a_short_chat_waits_for_one_step_of_another_tenants_streams) {
  for (const gpu *device = GPUS; device < GPUS + COUNT_OF(GPUS); device++) {
    for (int streams = 16; streams <= 1024; streams *= 2) {
      check_chat_beside_streams(device, streams, SLOTS);
      check_chat_beside_streams(device, streams, streams);
    }
  }
}

TEST(streams_keep_their_pace_beside_another_tenants_chats) {
  begin(&GPUS[0], 1);
  start_streams(1024, 32);
  world.longest_gap_seconds = 0;
  for (int32_t token = 2; token < 50; token++)
    seconds_to_first_token(add_as("other", token, 64, 1));
  advance();
  assert_true(world.longest_gap_seconds < GAP_SECONDS);
}

TEST(short_steps_are_queued_ahead_on_a_shared_worker_too) {
  begin(&GPUS[0], 1);
  seconds_to_first_token(add_as("other", 1, 64, 1));
  start_streams(64, 1024);
  submit_steps();
  assert_int_equal(world.submitted - world.collected, DEPTH);
}

// Other prompts first take all the window's pages but the snapshots. The lengths put the cut just
// before a snapshot, and half way to the next.
TEST(a_second_turn_that_drops_2000_tokens_takes_under_a_fifth_of_the_first) {
  for (const gpu *device = GPUS; device->window; device++) {
    for (int length = LONG - 2096; length <= LONG; length += 2096) {
      begin(device, 1);
      double first_seconds = seconds_to_first_token(add(1, length, 1));
      for (int32_t token = 2; token < 6; token++) seconds_to_first_token(add(token, 3 * LONG, 1));
      const client *second = add(1, length - 2000, 1);
      assert_true(seconds_to_first_token(second) < first_seconds / 5);
      assert_int_equal(second->cached_tokens, (length - 2001) / 4096 * 4096);
    }
  }
}

// Whatever the prompts, it must be within 20%, at which a coordinator takes workers for equally
// fast.
TEST(the_prefill_rate_is_learnt) {
  for (const gpu *device = GPUS; device < GPUS + COUNT_OF(GPUS); device++) {
    for (int length = 300; length <= 30000; length *= 10) {
      begin(device, length);
      seconds_to_first_token(add(0, length, 1));
      assert_true(scheduler_get_stats(world.scheduler).prefill_rate == 0);
      for (int i = 1; i < 120000 / length; i++) {
        seconds_to_first_token(add(i, length / 2 + random_below(&world.random, length), 1));
      }
      double seconds = 1.5e-3 + device->experts_seconds + prompt_seconds(0, 2048);
      double ratio = scheduler_get_stats(world.scheduler).prefill_rate * seconds / 2048;
      assert_true(ratio > 1 / 1.2 && ratio < 1.2);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_long_prompt_neither_holds_up_streams_nor_starves),
      cmocka_unit_test(a_prompt_gets_a_share_of_steps_that_streams_alone_make_too_long),
      cmocka_unit_test(short_prompts_share_the_page_of_tokens_that_any_step_has_room_for),
      cmocka_unit_test(without_streams_a_prompt_that_fits_a_step_is_not_cut),
      cmocka_unit_test(the_prefill_rate_is_learnt),
      cmocka_unit_test(a_short_prompt_passes_a_long_one_within_150_ms),
      cmocka_unit_test(a_short_chat_waits_for_one_full_step_of_another_tenant),
      cmocka_unit_test(a_short_chat_waits_for_one_step_of_another_tenants_streams),
      cmocka_unit_test(streams_keep_their_pace_beside_another_tenants_chats),
      cmocka_unit_test(short_steps_are_queued_ahead_on_a_shared_worker_too),
      cmocka_unit_test(a_second_turn_that_drops_2000_tokens_takes_under_a_fifth_of_the_first),
  };
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  scheduler_destroy(world.scheduler);
  return failures;
}
