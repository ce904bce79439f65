// Callers that each keep some requests open without end, and what the scheduler gives each.
//
// Time is counted in steps. The seeded worlds check that no request waits for ever.
#include "base/memory.h"
#include "base/numbers.h"
#include "tests/support/check.h"
#include "worker/scheduler/scheduler.h"

enum { STEP_TOKENS = 256, CONTEXT = 8192, DEPTH = 2, CALLER_LIMIT = 6, OPEN_LIMIT = 256 };

typedef struct caller caller;

typedef struct {
  caller *owner;
  bool is_live, has_output;
  int arrived_at;
} open_request;

struct caller {
  const char *tenant;
  int open_count, length, max_tokens;
  uint64_t group_id;
  int32_t priority, priority_step;  // each request adds the step

  open_request requests[OPEN_LIMIT];
  int finished;
  int longest_wait;  // for a first token
  int64_t prompt_tokens, generated_tokens;
};

static struct {
  scheduler *scheduler;
  int now;
  int32_t last_token;
  caller callers[CALLER_LIMIT];
  int caller_count;
} world;

static void begin(int slots, int cache_tokens) {
  if (world.scheduler) scheduler_destroy(world.scheduler);
  memset(&world, 0, sizeof world);
  runner_capacity capacity = {.slots = slots,
                              .context = MIN(cache_tokens, CONTEXT),
                              .step_tokens = STEP_TOKENS,
                              .queue_depth = DEPTH,
                              .pool_count = 1,
                              .pools = {{.page_count = cache_tokens / PAGE_TOKENS}}};
  world.scheduler = scheduler_create(&capacity, &(scheduler_options){0});
}

#define JOIN(...)                                                       \
  (world.callers[world.caller_count] = (caller){.tenant = __VA_ARGS__}, \
   &world.callers[world.caller_count++])

// No two prompts share a page. The seed tells a step's rows apart by caller.
static void send(caller *self, open_request *request) {
  static int32_t tokens[CONTEXT];
  tokens[0] = ++world.last_token;
  *request = (open_request){self, .is_live = true, .arrived_at = world.now};
  scheduler_add(
      world.scheduler,
      &(sequence_request){
          request, self->tenant, .priority = self->priority += self->priority_step,
          .group_id = self->group_id, .prompt = {.tokens = tokens, .length = self->length},
          .max_tokens = self->max_tokens,
          .rules.sampling = {.seed = self - world.callers, .repetition_penalty = 1}});
}

static void hear(const sequence_report *report) {
  open_request *request = report->owner;
  caller *self = request->owner;
  if (!request->has_output) {
    self->longest_wait = MAX(self->longest_wait, world.now - request->arrived_at);
  }
  request->has_output = true;
  request->is_live = report->outcome == OUTCOME_RUNNING;
  self->generated_tokens += report->output_count;
  self->finished += !request->is_live;
}

static void run_step(void) {
  static const step_output outputs[STEP_TOKENS];
  for (caller *each = world.callers; each < world.callers + world.caller_count; each++) {
    for (int i = 0; i < each->open_count; i++) {
      if (!each->requests[i].is_live) send(each, &each->requests[i]);
    }
  }
  for (const step_plan *plan; (plan = scheduler_plan(world.scheduler));) {
    for (int i = 0; i < plan->step.sequence_count; i++) {
      const step_sequence *row = &plan->step.sequences[i];
      if (row->token_count > 1) world.callers[row->sampling.seed].prompt_tokens += row->token_count;
    }
  }
  world.now++;
  const sequence_report *reports;
  int count = scheduler_complete(world.scheduler, outputs, 0.02, &reports);
  for (int i = 0; i < count; i++) hear(&reports[i]);
}

// Counts afresh over these steps.
static void run_for(int steps) {
  for (caller *each = world.callers; each < world.callers + world.caller_count; each++) {
    each->prompt_tokens = each->generated_tokens = each->finished = 0;
  }
  for (int i = 0; i < steps; i++) run_step();
}

static void assert_even(int64_t a, int64_t b) {
  assert_int_in_range(100 * a / (a + b), 40, 60);
}

// A victim's steps under way must end, and then its successor's own.
enum { PREEMPTION_STEPS = 2 * DEPTH };

TEST(a_lone_tenant_has_every_slot_and_then_shares_them) {
  begin(64, 1 << 18);
  const caller *hog = JOIN("a", 256, 8, 2000);
  run_for(10);
  run_for(100);
  assert_int_equal(hog->generated_tokens, 64 * 100);
  const caller *other = JOIN("b", 40, 8, 2000);
  run_for(PREEMPTION_STEPS);
  assert_true(other->generated_tokens > 0);
  run_for(100);
  run_for(100);
  assert_int_equal(hog->generated_tokens, 32 * 100);
  assert_int_equal(other->generated_tokens, 32 * 100);
  assert_int_equal(scheduler_get_stats(world.scheduler).preemptions, 32);
}

TEST(the_choices_of_a_request_do_not_shut_out_its_tenant) {
  begin(64, 1 << 18);
  const caller *choices = JOIN("a", 256, 8, 2000, .group_id = 1);
  run_for(10);
  const caller *single = JOIN("a", 1, 50, 5);
  run_for(200);
  assert_int_in_range(single->longest_wait, 1, PREEMPTION_STEPS);
  assert_true(single->finished > 20 && choices->generated_tokens > 60 * 200);
}

TEST(tenants_share_pages) {
  begin(64, 16384);
  const caller *hog = JOIN("a", 64, 1000, 3000);
  run_for(100);
  const caller *other = JOIN("b", 64, 1000, 3000);
  run_for(PREEMPTION_STEPS + 2 * DIVIDE_UP(1000, STEP_TOKENS));
  assert_true(other->generated_tokens > 0);
  run_for(100);
  run_for(10000);
  assert_even(hog->generated_tokens, other->generated_tokens);
  assert_true(scheduler_get_stats(world.scheduler).preemptions < 100);
}

TEST(tenants_share_the_time_for_prompts_however_many_each_sends) {
  begin(64, 1 << 18);
  const caller *many = JOIN("a", 200, 300, 1), *few = JOIN("b", 3, 700, 1);
  run_for(1000);
  assert_even(many->prompt_tokens, few->prompt_tokens);
}

TEST(short_prompts_pass_a_long_one_but_leave_it_half) {
  begin(64, 1 << 18);
  const caller *slow = JOIN("a", 2, 2000, 1);
  run_for(3);
  caller *quick = JOIN("a", 1, 64, 1);
  run_for(200);
  assert_int_in_range(quick->longest_wait, 1, DEPTH + 1);
  quick->open_count = 40;
  run_for(1000);
  assert_true(3 * slow->prompt_tokens > 1000 * STEP_TOKENS);
  assert_true(3 * quick->prompt_tokens > 1000 * STEP_TOKENS);
}

TEST(a_prompt_that_needs_the_whole_cache_gets_it_in_the_end) {
  for (int same_tenant = 0; same_tenant < 2; same_tenant++) {
    begin(16, CONTEXT);
    const caller *small = JOIN("a", 8, 200, 30);
    run_for(50);
    const caller *huge = JOIN(same_tenant ? "a" : "b", 1, CONTEXT - 1, 1);
    run_for(2000);
    assert_true(huge->finished >= 5 && small->finished >= 200);
  }
}

TEST(tenants_that_come_and_go_do_not_starve_one_that_stays) {
  begin(64, 1 << 18);
  const caller *slow = JOIN("a", 1, 8000, 1);
  static const char *const names[] = {"b", "c", "d", "e"};
  for (size_t i = 0; i < COUNT_OF(names); i++) JOIN(names[i], 1, STEP_TOKENS, 1);
  run_for(1000);
  assert_true(2 * 5 * slow->prompt_tokens > 1000 * STEP_TOKENS);  // half of a fifth
}

TEST(urgent_calls_go_first_but_leave_others_a_share) {
  for (int change = 0; change >= -1; change--) {  // the second time, each is the most urgent so far
    begin(4, 1 << 18);
    const caller *idle = JOIN("a", 100, 50, 5, .priority = 1);
    run_for(10);
    const caller *urgent = JOIN("a", 8, 50, 5, .priority_step = change);
    run_for(50);
    run_for(2000);
    assert_int_in_range(urgent->finished / idle->finished, 16, 20);
  }
}

TEST(urgent_calls_pass_a_long_prompt_that_they_have_kept_waiting) {
  begin(64, 1 << 18);
  const caller *idle = JOIN("a", 1, 8000, 1, .priority = 1), *urgent = JOIN("a", 8, 128, 1);
  run_for(1000);
  assert_true(idle->finished >= 5);
  assert_int_in_range(urgent->longest_wait, 1, 8000 / STEP_TOKENS / 2);
}

static bool any_is_as_old_as(int time) {
  for (caller *each = world.callers; each < world.callers + world.caller_count; each++) {
    for (int i = 0; i < each->open_count; i++) {
      if (each->requests[i].is_live && each->requests[i].arrived_at <= time) return true;
    }
  }
  return false;
}

// The patience is several times what all the open requests would take, one after another, for each
// caller. With priorities, a request may get one start in seventeen.
TEST(under_endless_load_every_request_ends) {
  static const char *const names[] = {"a", "b", "c"};
  for (uint64_t seed = 1; seed <= 300; seed++) {
    uint64_t random = seed;
    int cache_tokens = 512 << random_below(&random, 4), serial_steps = 0;
    begin(1 + random_below(&random, 20), cache_tokens);
    for (int left = 2 + random_below(&random, CALLER_LIMIT - 1); left > 0; left--) {
      const char *tenant = names[random_below(&random, COUNT_OF(names))];
      int open_count = 1 + random_below(&random, 8), max_tokens = 1 + random_below(&random, 60);
      int length = 1 + random_below(&random, (cache_tokens - 60) >> random_below(&random, 5));
      caller *added =
          JOIN(tenant, open_count, length, max_tokens, .group_id = random_below(&random, 2) * left);
      added->priority = seed % 2 ? random_below(&random, 3) : 0;
      added->priority_step = seed % 4 == 1 ? -random_below(&random, 2) : 0;
      serial_steps += open_count * (length / STEP_TOKENS + max_tokens + DEPTH);
    }
    run_for(100);
    int since = world.now, patience = 20 * (seed % 2 ? 17 : 1) * serial_steps * world.caller_count;
    while (any_is_as_old_as(since) && world.now < since + patience) run_step();
    if (any_is_as_old_as(since)) fail_msg("a request starves in the world of seed %d", (int)seed);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_lone_tenant_has_every_slot_and_then_shares_them),
      cmocka_unit_test(the_choices_of_a_request_do_not_shut_out_its_tenant),
      cmocka_unit_test(tenants_share_pages),
      cmocka_unit_test(tenants_share_the_time_for_prompts_however_many_each_sends),
      cmocka_unit_test(short_prompts_pass_a_long_one_but_leave_it_half),
      cmocka_unit_test(a_prompt_that_needs_the_whole_cache_gets_it_in_the_end),
      cmocka_unit_test(tenants_that_come_and_go_do_not_starve_one_that_stays),
      cmocka_unit_test(urgent_calls_go_first_but_leave_others_a_share),
      cmocka_unit_test(urgent_calls_pass_a_long_prompt_that_they_have_kept_waiting),
      cmocka_unit_test(under_endless_load_every_request_ends),
  };
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  scheduler_destroy(world.scheduler);
  return failures;
}
