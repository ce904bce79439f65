// Lists of events, and the steps that must follow from them.
#include "worker/scheduler/scheduler.h"

#include <stdio.h>

#include "base/memory.h"
#include "tests/support/check.h"

enum { SAMPLED = 7, END_TOKEN = 9, TOKEN_LIMIT = 10000, WINDOW = 64 };

static scheduler *subject;
static char names[] = "abcd";
static int cached_tokens[4], reported_counts[4];
static sequence_outcome outcomes[4];

static void begin(runner_capacity capacity) {
  static const int32_t end_token = END_TOKEN;
  if (subject) scheduler_destroy(subject);
  capacity.context = TOKEN_LIMIT;
  subject = scheduler_create(&capacity, &(scheduler_options){&end_token, 1, .gap_seconds = 0});
}

static runner_capacity plain(int slots, int step_tokens, int queue_depth, int pages) {
  return (runner_capacity){.slots = slots,
                           .step_tokens = step_tokens,
                           .queue_depth = queue_depth,
                           .pool_count = 1,
                           .pools = {{.page_count = pages}}};
}

static runner_capacity sliding(int window_pages) {
  runner_capacity capacity = plain(2, 64, 1, 1000);
  capacity.pools[capacity.pool_count++] = (pool_shape){WINDOW, .page_count = window_pages};
  return capacity;
}

// A prompt is one token over and over. The seed carries the request's name into the steps.
static sequence *add(char name, int32_t token, sequence_request request) {
  static int32_t tokens[TOKEN_LIMIT];
  for (int i = 0; i < request.prompt.length; i++) tokens[i] = token;
  request.owner = &names[name - 'a'];
  request.prompt.tokens = tokens;
  request.tenant = request.tenant ? request.tenant : "";
  request.prompt.scope = prompt_scope(&(scope_parts){"", "", .tenant = request.tenant});
  request.rules.sampling.seed = (unsigned char)name;
  request.rules.sampling.repetition_penalty = 1;
  outcomes[name - 'a'] = OUTCOME_RUNNING;
  return scheduler_add(subject, &request);
}

#define ADD(name, token, ...) add(name, token, (sequence_request){.prompt.length = __VA_ARGS__})

// "a32+8>1" is 8 tokens of request a from position 32, with one output. "*" marks decode rows.
static const char *next_step(void) {
  static char text[256];
  char *end = text;
  const step_plan *plan = scheduler_plan(subject);
  for (int i = 0; plan && i < plan->step.sequence_count; i++) {
    const step_sequence *row = &plan->step.sequences[i];
    end += sprintf(end, "%s%c%d+%d", i ? " " : "", (char)row->sampling.seed, row->position,
                   row->token_count);
    if (row->kind == ROWS_DECODE) *end++ = '*';
    if (row->output_count) end += sprintf(end, ">%d", row->output_count);
  }
  *end = '\0';
  return text;
}

// Returns the number of reports.
static int end_step(const int32_t *first_tokens, int token_count) {
  static step_output outputs[TOKEN_LIMIT];
  for (int i = 0; i < 128; i++) outputs[i].token = i < token_count ? first_tokens[i] : SAMPLED;
  const sequence_report *reports;
  int count = scheduler_complete(subject, outputs, 1, &reports);
  for (int i = 0; i < count; i++) {
    int who = (char *)reports[i].owner - names;
    cached_tokens[who] = reports[i].cached_tokens;
    outcomes[who] = reports[i].outcome;
    reported_counts[who] = reports[i].output_count;
  }
  return count;
}

#define END_STEP(...) \
  end_step((int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t))
#define QUEUES(expected) assert_string_equal(next_step(), expected)
#define RUNS(expected) (QUEUES(expected), END_STEP(SAMPLED))

static void run_all(void) {
  while (scheduler_plan(subject)) END_STEP(SAMPLED);
}

static int cached_for(int32_t token, int length) {
  ADD('d', token, length);
  run_all();
  return cached_tokens[3];
}

static double usage(void) {
  return scheduler_get_stats(subject).kv_usage;
}

TEST(prompts_take_what_streams_leave_of_a_step) {
  begin(plain(4, 64, 1, 100));
  ADD('a', 1, 100, .max_tokens = 3);
  RUNS("a0+64");
  ADD('b', 2, 150);
  RUNS("a64+36>1 b0+28");
  RUNS("a100+1*>1 b28+63");
  RUNS("a101+1*>1 b91+59");
  QUEUES("");
  assert_true(outcomes[0] == OUTCOME_LENGTH && outcomes[1] == OUTCOME_LENGTH && usage() == 0);
}

TEST(a_masked_stream_is_queued_one_step_ahead) {
  begin(plain(2, 64, 3, 10));
  ADD('a', 1, 10, .max_tokens = 9);
  sequence *b = ADD('b', 2, 100, .max_tokens = 3, .rules.mask = &(uint32_t){1});
  QUEUES("a0+10>1 b0+54");
  QUEUES("a10+1*>1 b54+46>1");
  RUNS("a11+1*>1 b100+1*>1");
  RUNS("");
  assert_true(scheduler_needs_mask(b));
  assert_int_equal(scheduler_give_mask(b, false), 1);
  QUEUES("a12+1*>1 b101+1*>1");
  QUEUES("");
}

TEST(a_step_queued_past_the_end_token_is_dropped) {
  begin(plain(1, 64, 2, 4));
  ADD('a', 1, 10, .max_tokens = 20);
  ADD('b', 2, 10, .max_tokens = 1);
  QUEUES("a0+10>1");
  QUEUES("a10+1*>1");
  QUEUES("");
  END_STEP(END_TOKEN);
  assert_int_equal(outcomes[0], OUTCOME_END_TOKEN);
  QUEUES("");
  assert_int_equal(END_STEP(SAMPLED), 0);
  QUEUES("b0+10>1");
  QUEUES("");
}

TEST(a_cancel_frees_pages_once_its_steps_end) {
  begin(plain(2, 32, 2, 4));
  sequence *a = ADD('a', 1, 100);
  QUEUES("a0+32");
  QUEUES("a32+32");
  scheduler_cancel(subject, a);
  assert_int_equal(END_STEP(SAMPLED), 0);
  assert_true(usage() == 0.5);
  assert_int_equal(END_STEP(SAMPLED), 0);
  assert_true(usage() == 0);
}

TEST(a_failed_token_ends_one_stream) {
  begin(plain(2, 64, 1, 10));
  ADD('a', 1, 5, .max_tokens = 9);
  ADD('b', 2, 5, .max_tokens = 9);
  QUEUES("a0+5>1 b0+5>1");
  END_STEP(TOKEN_FAILED);
  assert_int_equal(outcomes[0], OUTCOME_FAILED);
  QUEUES("b5+1*>1");
}

TEST(the_newest_stream_gives_way_and_resumes) {
  begin(plain(2, 128, 1, 5));
  ADD('a', 1, 64, .max_tokens = 3);
  ADD('b', 2, 63, .max_tokens = 4);
  RUNS("a0+64>1 b0+63>1");
  RUNS("a64+1*>1 b63+1*>1");
  RUNS("a65+1*>1");
  assert_int_equal(scheduler_get_stats(subject).preemptions, 1);
  RUNS("b64+1>1");
  RUNS("b65+1*>1");
  assert_true(outcomes[1] == OUTCOME_LENGTH && cached_tokens[1] == 0);
}

TEST(a_paused_stream_gives_up_its_slot_only_when_it_is_wanted) {
  begin(plain(1, 64, 1, 10));
  sequence *a = ADD('a', 1, 40, .max_tokens = 9);
  RUNS("a0+40>1");
  scheduler_pause(a, true);
  QUEUES("");
  assert_int_equal(scheduler_get_stats(subject).running, 1);
  ADD('b', 2, 5);
  RUNS("b0+5");
  QUEUES("");
  scheduler_pause(a, false);
  RUNS("a32+9>1");
}

TEST(scored_positions_are_not_taken_from_the_cache) {
  begin(plain(1, 64, 1, 10));
  assert_int_equal(cached_for(1, 128), 0);
  ADD('a', 1, 128, .score_from = 64);
  RUNS("a32+64>33");
  RUNS("a96+32>31");
  ADD('a', 1, 128, .score_from = 65);
  RUNS("a64+64>63");
}

TEST(tenants_share_nothing) {
  begin(plain(1, 64, 1, 20));
  cached_for(1, 100);
  ADD('a', 1, 100, .tenant = "other");
  run_all();
  assert_int_equal(cached_tokens[0], 0);
  assert_int_equal(cached_for(1, 100), 96);
}

TEST(equal_placeholders_of_unlike_media_share_no_page) {
  begin(plain(1, 64, 1, 40));
  prompt_media media[] = {{0, 10, {{1}}, 2, 5}, {70, 50, {{2}}, 5, 10}};
  static const struct {
    uint8_t first, second;
    int cached_tokens;
  } cases[] = {{1, 2, 0}, {1, 2, 128}, {1, 3, 64}, {4, 2, 0}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    media[0].content.bytes[0] = cases[i].first;
    media[1].content.bytes[0] = cases[i].second;
    ADD('a', 1, 130, .prompt.media = media, .prompt.media_count = 2);
    run_all();
    assert_int_equal(cached_tokens[0], cases[i].cached_tokens);
  }
  assert_int_equal(cached_for(1, 130), 0);
}

TEST(pages_that_another_holds_cost_nothing_to_admit) {
  begin(plain(2, 512, 1, 16));
  ADD('a', 1, 321, .max_tokens = 50);
  RUNS("a0+321>1");
  ADD('b', 1, 321, .max_tokens = 1);
  RUNS("a321+1*>1 b320+1>1");
}

TEST(priority_orders_a_tenant_and_nobody_else) {
  begin(plain(1, 64, 1, 10));
  ADD('a', 1, 10, .priority = 5);
  ADD('b', 2, 10, .priority = -5);
  ADD('c', 3, 10);
  ADD('d', 4, 10, .priority = 9, .tenant = "other");
  RUNS("b0+10");
  RUNS("d0+10");
  RUNS("c0+10");
  RUNS("a0+10");
}

TEST(a_late_mask_costs_only_its_own_stream_a_step) {
  begin(plain(2, 64, 2, 10));
  ADD('a', 1, 10, .max_tokens = 9);
  sequence *b = ADD('b', 2, 10, .max_tokens = 9, .rules.mask = &(uint32_t){1});
  QUEUES("a0+10>1 b0+10>1");
  RUNS("a10+1*>1 b10+1*>1");
  assert_int_equal(scheduler_drop_sample(b), 1);
  QUEUES("a11+1*>1");
  assert_int_equal(END_STEP(SAMPLED, TOKEN_REJECTED), 1);
  RUNS("a12+1*>1");
  scheduler_give_mask(b, true);
  RUNS("a13+1*>1 b10+1*>1");
  RUNS("a14+1*>1");
}

TEST(the_least_recently_used_prefix_is_evicted_from_its_end) {
  begin(plain(1, 64, 1, 7));
  cached_for(1, 97);
  cached_for(2, 97);
  assert_int_equal(cached_for(1, 97), 96);
  cached_for(3, 33);
  assert_int_equal(cached_for(1, 97), 96);
  assert_int_equal(cached_for(2, 97), 64);
}

TEST(a_decode_resumes_from_its_prefill_past_the_window) {
  for (int length = 1000; length <= 1025; length++) {
    begin(sliding(6));
    cached_for(1, length);
    assert_int_equal(cached_for(1, length), (length - 1) / PAGE_TOKENS * PAGE_TOKENS);
  }
}

TEST(a_cut_resumes_from_the_latest_snapshot) {
  begin(sliding(20));
  ADD('a', SAMPLED, 9000, .max_tokens = 900);
  run_all();
  assert_int_equal(cached_for(SAMPLED, 9900), 9888);
  assert_int_equal(cached_for(SAMPLED, 9000), 8992);
  assert_int_equal(cached_for(SAMPLED, 8500), 8192);
  assert_int_equal(cached_for(SAMPLED, 5000), 4096);
}

static runner_capacity drafting(runner_capacity capacity, draft_costs costs) {
  capacity.draft_limit = 4;
  capacity.draft_costs = costs;
  return capacity;
}

static const draft_costs ALWAYS = {.ignored = true};

TEST(a_run_of_drafts_ends_at_its_first_end) {
  begin(drafting(plain(2, 64, 1, 10), ALWAYS));
  ADD('a', 1, 10, .max_tokens = 4);
  ADD('b', 2, 10, .max_tokens = 4);
  RUNS("a0+10>1 b0+10>1");
  QUEUES("a10+5*>5 b10+5*>5");
  END_STEP(1, END_TOKEN, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, END_TOKEN, 1);
  assert_true(outcomes[0] == OUTCOME_END_TOKEN && reported_counts[0] == 2);
  assert_true(outcomes[1] == OUTCOME_LENGTH && reported_counts[1] == 3 && usage() == 0);
}

TEST(drafts_stop_at_the_end_of_the_context) {
  begin(drafting(plain(1, TOKEN_LIMIT, 2, 400), ALWAYS));
  ADD('a', 1, TOKEN_LIMIT - 7, .max_tokens = 7);
  QUEUES("a0+9993>1");
  RUNS("a9993+5*>5");
  QUEUES("a9994+2*>2");
  END_STEP(1, TOKEN_REJECTED);
  END_STEP(1, 1);
  RUNS("a9996+4*>4");
  assert_true(outcomes[0] == OUTCOME_LENGTH && reported_counts[0] == 3);
}

// Runs streams whose drafts are all right or all wrong, and returns the rows of their last step.
static int rows_after(int steps, bool are_right) {
  static step_output outputs[TOKEN_LIMIT];
  int rows = 0;
  for (int i = 0; i < steps; i++) {
    const step *work = &scheduler_plan(subject)->step;
    rows = work->sequences->output_count;
    step_output *next = outputs;
    for (int s = 0; s < work->sequence_count; s++) {
      for (int j = 0; j < rows; j++) next++->token = j && !are_right ? TOKEN_REJECTED : SAMPLED;
      for (int j = 0; j < work->draft_count; j++) next++->token = are_right ? SAMPLED : 0;
    }
    scheduler_complete(subject, outputs, 1, &(const sequence_report *){NULL});
  }
  return rows;
}

TEST(drafts_follow_the_gain_and_the_load) {
  for (int trained = 0; trained < 2; trained++) {
    begin(drafting(plain(4, 64, 1, 400), (draft_costs){0, 0.05F * trained, .balanced_rows = 99}));
    ADD('a', 1, 10, .max_tokens = 5000);
    assert_int_equal(rows_after(2, true), trained ? 3 : 1);
    assert_int_equal(rows_after(20, true), 5);
    assert_int_equal(rows_after(20, false), 1);
    assert_int_equal(rows_after(100, true), 5);
  }
  begin(drafting(plain(4, 64, 1, 400), (draft_costs){.balanced_rows = 0}));
  ADD('a', 1, 10, .max_tokens = 5000);
  assert_int_equal(rows_after(100, true), 1);
}

static runner_capacity recurrent(int pages) {
  runner_capacity capacity = plain(2, 8192, 1, pages);
  capacity.state_pages = 5;
  return capacity;
}

TEST(a_recurrent_model_resumes_only_at_snapshots) {
  begin(recurrent(1000));
  assert_int_equal(cached_for(1, 9000), 0);
  assert_int_equal(cached_for(1, 9000), 8960);  // before its last 16 tokens
  assert_int_equal(cached_for(1, 8500), 8192);
  assert_int_equal(cached_for(1, 8000), 4096);
  assert_int_equal(cached_for(1, 3000), 0);
  assert_true(usage() == 0);
}

TEST(a_reply_keeps_only_its_latest_snapshot) {
  begin(recurrent(1000));
  ADD('a', SAMPLED, 100, .max_tokens = 800);
  run_all();
  assert_int_equal(cached_for(SAMPLED, 900), 768);
  assert_int_equal(cached_for(SAMPLED, 700), 64);
}

TEST(a_snapshot_is_taken_where_a_prompt_leaves_the_cache) {
  static int32_t tokens[1000];
  begin(recurrent(1000));
  for (int i = 0; i < 3; i++) {
    tokens[500] = i;
    scheduler_add(subject, &(sequence_request){names, "", .prompt = {.tokens = tokens, 1000}});
    run_all();
    assert_int_equal(cached_tokens[0], i < 2 ? 0 : 480);
  }
}

TEST(states_and_keys_take_the_same_pages_by_need) {
  begin(recurrent(110));
  ADD('a', 1, 100 * PAGE_TOKENS);
  RUNS("a0+3200");
  ADD('a', 2, 40 * PAGE_TOKENS);
  ADD('b', 3, 10);
  QUEUES("b0+10 a0+1280");
  assert_int_equal((int)(110 * usage() + 0.5), 41 + 3 * 5);  // with a's snapshot
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(prompts_take_what_streams_leave_of_a_step),
      cmocka_unit_test(a_masked_stream_is_queued_one_step_ahead),
      cmocka_unit_test(a_step_queued_past_the_end_token_is_dropped),
      cmocka_unit_test(a_cancel_frees_pages_once_its_steps_end),
      cmocka_unit_test(a_failed_token_ends_one_stream),
      cmocka_unit_test(the_newest_stream_gives_way_and_resumes),
      cmocka_unit_test(a_paused_stream_gives_up_its_slot_only_when_it_is_wanted),
      cmocka_unit_test(scored_positions_are_not_taken_from_the_cache),
      cmocka_unit_test(tenants_share_nothing),
      cmocka_unit_test(equal_placeholders_of_unlike_media_share_no_page),
      cmocka_unit_test(pages_that_another_holds_cost_nothing_to_admit),
      cmocka_unit_test(priority_orders_a_tenant_and_nobody_else),
      cmocka_unit_test(a_late_mask_costs_only_its_own_stream_a_step),
      cmocka_unit_test(the_least_recently_used_prefix_is_evicted_from_its_end),
      cmocka_unit_test(a_decode_resumes_from_its_prefill_past_the_window),
      cmocka_unit_test(a_cut_resumes_from_the_latest_snapshot),
      cmocka_unit_test(a_recurrent_model_resumes_only_at_snapshots),
      cmocka_unit_test(a_reply_keeps_only_its_latest_snapshot),
      cmocka_unit_test(a_snapshot_is_taken_where_a_prompt_leaves_the_cache),
      cmocka_unit_test(states_and_keys_take_the_same_pages_by_need),
      cmocka_unit_test(a_run_of_drafts_ends_at_its_first_end),
      cmocka_unit_test(drafts_stop_at_the_end_of_the_context),
      cmocka_unit_test(drafts_follow_the_gain_and_the_load),
  };
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  scheduler_destroy(subject);
  return failures;
}
