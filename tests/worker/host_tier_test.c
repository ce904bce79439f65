// What the host tier keeps, for whom, and when it copies. simulation_test.c checks the contents.
#include "base/memory.h"
#include "model/state/host_plan.h"
#include "tests/support/check.h"
#include "worker/scheduler/scheduler.h"

enum { CONTEXT = 20000, PAGE_BYTES = 1024, WINDOW = 64, TEN_PAGES = 10 * PAGE_TOKENS + 1 };

// Requests have these as their owners.
typedef struct {
  int cached_tokens;
  bool has_ended;
} caller;

static struct {
  scheduler *scheduler;
  copy_progress progress;
  copy_marks queued;
  bool holds_copies;
  double now;
  int prefill_tokens;
} world;

static runner_capacity plain(int device_pages) {
  return (runner_capacity){.slots = 4,
                           .context = CONTEXT,
                           .step_tokens = 512,
                           .queue_depth = 1,
                           .pool_count = 1,
                           .pools = {{0, device_pages, PAGE_BYTES}}};
}

static void begin(runner_capacity capacity, int host_pages) {
  if (world.scheduler) scheduler_destroy(world.scheduler);
  memset(&world, 0, sizeof world);
  capacity.host = host_plan(&capacity, (size_t)host_pages * PAGE_BYTES);
  world.scheduler = scheduler_create(&capacity, &(scheduler_options){0});
}

// A prompt is one token over and over, and so is its reply.
static sequence *add(caller *owner, const char *tenant, int32_t token, int length, int max_tokens) {
  static int32_t tokens[CONTEXT];
  for (int i = 0; i < length; i++) tokens[i] = token;
  *owner = (caller){0};
  sequence_request request = {
      owner, tenant, .max_tokens = max_tokens, .rules.sampling.repetition_penalty = 1,
      .prompt = {prompt_scope(&(scope_parts){"", "", .tenant = tenant}), tokens, .length = length}};
  return scheduler_add(world.scheduler, &request);
}

// Returns whether anything happened.
static bool run_step(void) {
  static const step_output outputs[8];
  if (!world.holds_copies) world.progress.ended = world.queued;
  scheduler_note_copies(world.scheduler, &world.progress, world.now);
  const step_plan *plan = scheduler_plan(world.scheduler);
  const copy_batch *batches;
  int batch_count = scheduler_take_copies(world.scheduler, &batches);
  for (int i = 0; i < batch_count; i++) world.queued.batches[batches[i].direction]++;
  if (!plan) return batch_count > 0;
  if (world.holds_copies) assert_true(copy_marks_reached(plan->step.awaits, world.progress.ended));
  for (int i = 0; i < plan->step.sequence_count; i++) {
    const step_sequence *rows = &plan->step.sequences[i];
    if (rows->kind == ROWS_PREFILL) world.prefill_tokens += rows->token_count;
  }
  const sequence_report *reports;
  int count = scheduler_complete(world.scheduler, outputs, 1, &reports);
  for (int i = 0; i < count; i++) {
    *(caller *)reports[i].owner =
        (caller){reports[i].cached_tokens, reports[i].outcome != OUTCOME_RUNNING};
  }
  return true;
}

static void run_all(void) {
  while (run_step()) continue;
}

// Runs a prompt, and returns how many of its pages were cached.
static int visit(const char *tenant, int32_t token, int length) {
  caller owner;
  add(&owner, tenant, token, length, 0);
  run_all();
  assert_true(owner.has_ended);
  return owner.cached_tokens / PAGE_TOKENS;
}

static void flood(const char *tenant, int prompts, int length) {
  static int32_t token = 1000;
  for (int i = 0; i < prompts; i++) visit(tenant, token++, length);
}

static int copied_pages(copy_direction direction) {
  return (int)(scheduler_get_stats(world.scheduler).copied_bytes[direction] / PAGE_BYTES);
}

TEST(nothing_is_saved_while_the_device_has_room) {
  begin(plain(1000), 400);
  flood("a", 80, TEN_PAGES);
  assert_int_equal(copied_pages(TO_HOST), 0);
  flood("a", 20, TEN_PAGES);
  assert_int_in_range(copied_pages(TO_HOST), 90, 110);  // a quarter of the tier, ahead of eviction
}

TEST(the_tiers_add_up_even_where_the_host_is_the_smaller) {
  begin(plain(400), 200);
  for (int token = 0; token < 50; token++) visit("a", token, TEN_PAGES);
  for (int token = 0; token < 50; token++) assert_int_equal(visit("a", token, TEN_PAGES), 10);
}

TEST(a_page_is_saved_once_however_often_it_returns) {
  begin(plain(11), 100);
  for (int turn = 0; turn < 10; turn++) {
    assert_int_equal(visit("a", turn % 2, TEN_PAGES), turn < 2 ? 0 : 10);
  }
  assert_int_equal(copied_pages(TO_HOST), 20);
  assert_int_equal(copied_pages(TO_DEVICE), 80);
}

TEST(streams_run_while_a_session_returns_and_a_cancel_leaves_it_cached) {
  begin(plain(14), 100);
  visit("a", 1, TEN_PAGES);
  flood("a", 2, TEN_PAGES);
  caller stream, returning, again;
  add(&stream, "a", 2, 1, 20);
  run_step();
  run_step();
  world.holds_copies = true;
  sequence *cancelled = add(&returning, "a", 1, TEN_PAGES, 0);
  run_all();
  assert_true(stream.has_ended && !returning.has_ended);
  scheduler_cancel(world.scheduler, cancelled);
  assert_true(scheduler_get_stats(world.scheduler).kv_usage == 0);
  add(&again, "a", 1, TEN_PAGES, 0);
  run_all();
  assert_false(again.has_ended);
  world.holds_copies = false;
  run_all();
  assert_int_equal(again.cached_tokens, TEN_PAGES - 1);
  assert_int_equal(copied_pages(TO_DEVICE), 10);
}

TEST(a_preempted_stream_computes_no_full_page_again) {
  for (int host_pages = 0; host_pages <= 100; host_pages += 100) {
    begin(plain(30), host_pages);
    caller streams[2];
    for (int i = 0; i < 2; i++) add(&streams[i], "a", i + 1, TEN_PAGES, 600);
    run_all();
    assert_true(streams[0].has_ended && streams[1].has_ended);
    assert_int_equal(scheduler_get_stats(world.scheduler).preemptions, 1);
    assert_int_equal(world.prefill_tokens <= 2 * TEN_PAGES + PAGE_TOKENS, host_pages > 0);
  }
}

TEST(a_tenant_keeps_its_share_under_a_flood_and_finds_only_its_own) {
  begin(plain(11), 100);
  for (int token = 0; token < 8; token++) visit("modest", token, TEN_PAGES);
  flood("greedy", 100, TEN_PAGES);
  assert_int_equal(visit("greedy", 7, TEN_PAGES), 0);
  for (int token = 7; token > 3; token--) assert_int_equal(visit("modest", token, TEN_PAGES), 10);
  assert_int_equal(visit("modest", 0, TEN_PAGES), 0);
}

TEST(a_tenant_that_has_left_loses_its_share) {
  for (int hours = 0; hours <= 2; hours += 2) {
    begin(plain(11), 100);
    flood("gone", 10, TEN_PAGES);
    flood("stays", 1, TEN_PAGES);
    world.now = 3600 * hours;
    for (int token = 0; token < 9; token++) visit("stays", token, TEN_PAGES);
    assert_int_equal(visit("stays", 0, TEN_PAGES), hours ? 10 : 0);
  }
}

TEST(a_tier_stops_growing_when_the_machine_lacks_memory) {
  begin(plain(11), 1000);
  for (int token = 0; token < 5; token++) visit("a", token, TEN_PAGES);
  world.progress.lacks_memory = true;
  flood("a", 2, TEN_PAGES);
  assert_int_equal(visit("a", 4, TEN_PAGES), 10);
  assert_int_equal(visit("a", 0, TEN_PAGES), 0);
}

// Of the snapshots at 4,096, 8,192, 12,288 and 16,384, only the last leaves the device.
TEST(a_long_prompt_keeps_its_last_snapshots) {
  enum { LENGTH = 17000, PAGES = LENGTH / PAGE_TOKENS };
  runner_capacity sliding = plain(600), recurrent = plain(600);
  sliding.pools[sliding.pool_count++] = (pool_shape){WINDOW, 32, PAGE_BYTES};
  recurrent.state_pages = 3;
  for (int i = 0; i < 2; i++) {
    begin(i ? recurrent : sliding, 100000);
    visit("a", 1, LENGTH);
    assert_int_in_range(copied_pages(TO_HOST), PAGES, PAGES + 6);
    flood("a", 5, LENGTH);
    assert_int_in_range(visit("a", 1, LENGTH), PAGES - 1, PAGES);
    flood("a", 5, LENGTH);
    assert_int_equal(visit("a", 1, 16500), 16384 / PAGE_TOKENS);
    assert_int_equal(visit("a", 1, 9000), 0);
  }
}

TEST(blocks_waste_little_and_fit_every_rank) {
  uint64_t seed = 1;
  for (int round = 0; round < 1000; round++) {
    runner_capacity ranks[2] = {{.pool_count = 1 + random_below(&seed, POOL_LIMIT)}};
    ranks[1] = ranks[0];
    for (int i = 0; i < 2 * POOL_LIMIT; i++) {
      ranks[i % 2].pools[i / 2].page_bytes = (size_t)(1 + random_below(&seed, 100)) << 16;
    }
    host_layout layout = host_plan(&ranks[0], 1 << 30);
    ranks[1].host = host_plan(&ranks[1], (size_t)(1 + random_below(&seed, 4)) << 29);
    host_layout_narrow(&layout, &ranks[1]);
    for (int rank = 0; rank < 2; rank++) {
      size_t block_bytes = host_block_bytes(&ranks[rank], &layout);
      assert_true(layout.block_count * block_bytes <= (rank ? ranks[1].host : layout).size_bytes);
      for (int pool = 0; pool < ranks[0].pool_count; pool++) {
        double room = (double)block_bytes * layout.page_blocks[pool];
        double page_bytes = (double)ranks[rank].pools[pool].page_bytes;
        assert_true(room >= page_bytes && (rank || room < 1.12 * page_bytes));
      }
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(nothing_is_saved_while_the_device_has_room),
      cmocka_unit_test(the_tiers_add_up_even_where_the_host_is_the_smaller),
      cmocka_unit_test(a_page_is_saved_once_however_often_it_returns),
      cmocka_unit_test(streams_run_while_a_session_returns_and_a_cancel_leaves_it_cached),
      cmocka_unit_test(a_preempted_stream_computes_no_full_page_again),
      cmocka_unit_test(a_tenant_keeps_its_share_under_a_flood_and_finds_only_its_own),
      cmocka_unit_test(a_tenant_that_has_left_loses_its_share),
      cmocka_unit_test(a_tier_stops_growing_when_the_machine_lacks_memory),
      cmocka_unit_test(a_long_prompt_keeps_its_last_snapshots),
      cmocka_unit_test(blocks_waste_little_and_fit_every_rank),
  };
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  scheduler_destroy(world.scheduler);
  return failures;
}
