// Drives the scheduler through a million seeded events, over many shapes of runner.
//
// The fake runner checks each page that a step touches. This file checks that every request gets
// exactly the outputs that it would get alone, that it ends once, and that no page is lost.
// Half of the worlds have a host tier, often a full one, whose copies end at random times.
// fairness_test.c checks who gets how much.
#include "base/memory.h"
#include "base/numbers.h"
#include "tests/support/check.h"
#include "tests/worker/fake_runner.h"

enum { WORLDS = 250, EVENTS = 4000, CLIENTS = 12, CONTEXT = 320, TENANTS = 3, SLOT_LIMIT = 8 };

static const int32_t STOP_TOKEN = 1;

// Makes one request after another. Its last list of tokens is a prefix for later ones.
typedef struct {
  sequence *live;
  bool paused;
  sequence_request request;
  int32_t tokens[CONTEXT + 1];
  uint64_t digests[CONTEXT + 2];
  step_output expected[CONTEXT];
  int expected_count;
  sequence_outcome expected_outcome;
  int received;
  uint32_t mask;  // stands for a grammar's: the number of tokens received
  bool owes_mask;
  int mask_count;
  int wrong_drafts;  // out of every 8, on average
} client;

static struct {
  uint64_t random;
  runner_capacity capacity;
  scheduler *scheduler;
  fake_runner *runner;
  client clients[CLIENTS];
  uint64_t requests;
  uint32_t slot_masks[SLOT_LIMIT];
  int slot_bias_counts[SLOT_LIMIT];
  copy_marks queued_copies;
  copy_progress reported;
  int copy_odds;  // a batch of copies ends at one event in so many
} world;

// What the runs have come across, to show that they test what they claim to.
static struct {
  uint64_t preemptions, cached_tokens, cancels, masked_samples, dropped_samples, early_samples;
  uint64_t verified_drafts, accepted_drafts, masked_drafts;
  uint64_t ends_in_runs[OUTCOME_FAILED + 1];
  uint64_t resumed_states, outcomes[OUTCOME_FAILED + 1];
  uint64_t restores, host_evictions, steps_beside_loads, steps_that_waited, cancels_beside_loads;
} seen;

// A cancelled request is in no new step, so its client's next one can't be mistaken for it.
static uint64_t prefix_digest(uint64_t seed, int length) {
  const client *asker = &world.clients[seed % CLIENTS];
  assert_true(asker->live && asker->request.rules.sampling.seed == seed && !asker->paused);
  return asker->digests[length];
}

static int below(int limit) {
  return random_below(&world.random, limit);
}

static void add_token(client *self, int position, int32_t token) {
  self->tokens[position] = token;
  self->digests[position + 1] = fake_digest(self->digests[position], token);
}

// Keeps the first outcome, but goes on as the steps that are queued past it do.
static void expect(client *self, step_output output, bool ends) {
  if (self->expected_outcome != OUTCOME_LENGTH) return;
  if (output.token == TOKEN_FAILED) {
    self->expected_outcome = OUTCOME_FAILED;
    return;
  }
  self->expected[self->expected_count++] = output;
  if (ends) self->expected_outcome = OUTCOME_END_TOKEN;
}

static void work_out_outputs(client *self) {
  const sequence_request *request = &self->request;
  self->expected_count = self->received = self->mask = 0;
  self->expected_outcome = OUTCOME_LENGTH;
  for (int at = request->score_from; at > 0 && at < request->prompt.length; at++) {
    expect(self, fake_score(self->digests[at], self->tokens[at]), false);
  }
  for (int made = 0, at = request->prompt.length; request->max_tokens && at <= CONTEXT;
       made++, at++) {
    step_output output = fake_sample(self->digests[at], request->rules.sampling.seed,
                                     sampling_has_penalties(&request->rules.sampling) ? made : 0);
    add_token(self, at, MAX(output.token, 0));
    if (made >= request->max_tokens) continue;
    expect(self, output,
           (output.token == FAKE_END_TOKEN && !request->rules.ignore_eos) ||
               (output.token == STOP_TOKEN && request->rules.stop_token_count));
  }
}

static void write_prompt(client *self, int tenant, int length) {
  const client *source = &world.clients[below(CLIENTS)];
  int shared = below(3) ? below(CONTEXT) : 0;
  bool has_turns = world.capacity.state_pages || world.capacity.host.block_count;
  if (has_turns && below(2)) source = self, shared = CONTEXT;  // a next turn
  self->digests[0] = tenant + 1;
  for (int at = 0; at < length; at++) {
    int32_t token = below(5000) ? below(FAKE_VOCABULARY) : FAKE_POISON;
    add_token(self, at, at < shared ? source->tokens[at] : token);
  }
}

static void arrive(client *self) {
  static const char *const names[TENANTS] = {"a", "b", "c"};
  int tenant = below(TENANTS);
  int length = 1 + below(CONTEXT - 1);
  write_prompt(self, tenant, length);
  bool generates = below(3);
  self->request = (sequence_request){
      .owner = self,
      .tenant = names[tenant],
      .priority = below(4) ? 0 : below(3) - 1,
      .group_id = below(3),
      .prompt = {{{tenant}}, self->tokens, .length = length},
      .score_from = !generates && below(2) ? 1 + below(length) : 0,
      .max_tokens = generates ? 1 + below(MIN(CONTEXT - length, 80)) : 0,
      .rules = {.sampling = {.seed = ++world.requests * CLIENTS + (self - world.clients),
                             .repetition_penalty = 1 + below(2)},
                .ignore_eos = below(2),
                .stop_tokens = &STOP_TOKEN,
                .stop_token_count = !below(4),
                .bias_count = below(2),
                .early_bias_count = 1,
                .min_tokens = below(2) * below(20),
                .mask = generates && !below(8) ? &self->mask : NULL},
  };
  work_out_outputs(self);
  self->paused = self->owes_mask = false;
  self->wrong_drafts = below(2) * below(9);
  self->live = scheduler_add(world.scheduler, &self->request);
}

static void receive(const sequence_report *report) {
  client *self = report->owner;
  assert_non_null(self->live);
  assert_true(self->received + report->output_count <= self->expected_count);
  assert_memory_equal(report->outputs, self->expected + self->received,
                      report->output_count * sizeof(step_output));
  self->received += report->output_count;
  self->owes_mask = self->request.rules.mask != NULL;
  self->mask_count = 1 + report->draft_count;
  self->mask = UINT32_MAX;  // as if half written
  assert_true(report->cached_tokens >= 0 && report->cached_tokens < self->request.prompt.length);
  if (report->outcome == OUTCOME_RUNNING) return;
  seen.cached_tokens += report->cached_tokens;
  seen.resumed_states += world.capacity.state_pages && report->cached_tokens;
  assert_int_equal(report->outcome, self->expected_outcome);
  if (report->outcome != OUTCOME_FAILED) assert_int_equal(self->received, self->expected_count);
  seen.outcomes[report->outcome]++;
  seen.ends_in_runs[report->outcome] += self->request.max_tokens && report->output_count > 1;
  self->live = NULL;
}

static void set_masks(int slot, uint32_t first, int count) {
  world.slot_masks[slot] = first;
  fake_runner_set_mask_count(world.runner, slot, count);
}

static void give_mask(client *self, bool was_late) {
  self->owes_mask = false;
  self->mask = self->received;
  int slot = scheduler_give_mask(self->live, was_late);
  if (slot != NO_SLOT) set_masks(slot, self->mask, self->mask_count);
}

static void settle_masks(void) {
  for (client *each = world.clients; each < world.clients + CLIENTS; each++) {
    if (!each->live || !each->owes_mask) continue;
    if (below(4)) {
      give_mask(each, !below(8));
    } else if (scheduler_needs_mask(each->live)) {
      set_masks(scheduler_drop_sample(each->live), UINT32_MAX, 0);
      seen.dropped_samples++;
    }
  }
}

// NULL once the request has ended.
static const client *find_asker(uint64_t seed) {
  const client *asker = &world.clients[seed % CLIENTS];
  return asker->live && asker->request.rules.sampling.seed == seed ? asker : NULL;
}

static int32_t draft(uint64_t seed, int position) {
  const client *asker = find_asker(seed);
  bool is_right = asker && position <= CONTEXT && below(8) >= asker->wrong_drafts;
  return is_right ? asker->tokens[position] : below(FAKE_VOCABULARY);
}

// A sample past the end of its request may have any mask and biases.
static void check_sample(const step_sequence *rows, int index, int position) {
  const client *asker = find_asker(rows->sampling.seed);
  int made = asker ? position - asker->request.prompt.length : 0;
  if (!asker || made >= asker->request.max_tokens) return;
  const sampling_rules *rules = &asker->request.rules;
  if (rows->masked) assert_int_equal(world.slot_masks[rows->slot] + index, made);
  assert_int_equal(rows->biased ? world.slot_bias_counts[rows->slot] : 0,
                   rules->bias_count + (made < rules->min_tokens));
  seen.masked_samples += rows->masked;
  seen.masked_drafts += rows->masked && index;
  seen.early_samples += made < rules->min_tokens;
}

static void submit_tables(const step_plan *plan) {
  for (int i = 0; i < plan->table_count; i++) {
    const slot_table *each = &plan->tables[i];
    if (each->mask) set_masks(each->slot, *each->mask, 1);
    if (each->bias_count) world.slot_bias_counts[each->slot] = each->bias_count;
  }
}

static bool is_loading(void) {
  return fake_runner_ended_copies(world.runner).batches[TO_DEVICE] <
         world.queued_copies.batches[TO_DEVICE];
}

static bool end_copy(void) {
  copy_direction first = below(DIRECTION_COUNT);
  return fake_runner_end_copy(world.runner, first) || fake_runner_end_copy(world.runner, !first);
}

// The runner stands for any rank, so rank 0's copies may be ahead of its own.
static const step_plan *plan_step(void) {
  copy_marks_raise(&world.reported.ended,
                   below(50) ? fake_runner_ended_copies(world.runner) : world.queued_copies);
  scheduler_note_copies(world.scheduler, &world.reported, 10.0 * world.requests);
  const step_plan *plan = scheduler_plan(world.scheduler);
  const copy_batch *batches;
  int count = scheduler_take_copies(world.scheduler, &batches);
  for (int i = 0; i < count; i++) {
    fake_runner_copy(world.runner, &batches[i]);
    world.queued_copies.batches[batches[i].direction]++;
  }
  return plan;
}

static bool submit_step(void) {
  settle_masks();
  const step_plan *plan = plan_step();
  if (!plan) return false;
  copy_marks ended = fake_runner_ended_copies(world.runner);
  seen.steps_that_waited += !copy_marks_reached(plan->step.awaits, ended);
  submit_tables(plan);
  fake_runner_submit(world.runner, plan);
  seen.steps_beside_loads += is_loading();
  return true;
}

static bool end_step(void) {
  int under_way = scheduler_get_stats(world.scheduler).steps_under_way;
  if (under_way == 0) return false;
  settle_masks();
  const sequence_report *reports;
  double seconds = 1e-6 * (1 << below(20));
  int count =
      scheduler_complete(world.scheduler, fake_runner_collect(world.runner), seconds, &reports);
  for (int i = 0; i < count; i++) receive(&reports[i]);
  return true;
}

static void set_paused(client *self, bool paused) {
  self->paused = paused;
  scheduler_pause(self->live, paused);
}

static void act(client *self) {
  int choice = below(16);
  if (!self->live) {
    arrive(self);
  } else if (choice == 0) {
    scheduler_cancel(world.scheduler, self->live);
    self->live = NULL;
    seen.cancels++;
    seen.cancels_beside_loads += is_loading();
  } else {
    set_paused(self, choice < 3);
  }
}

static void check_counts(void) {
  int live = 0;
  for (int i = 0; i < CLIENTS; i++) live += world.clients[i].live != NULL;
  scheduler_stats stats = scheduler_get_stats(world.scheduler);
  assert_true(stats.waiting + stats.running >= live);
  if (stats.steps_under_way == 0) assert_int_equal(stats.waiting + stats.running, live);
  assert_true(stats.kv_usage >= 0 && stats.kv_usage <= (stats.running > 0));
}

// Pools range from the least that one sequence needs to several times that.
static runner_capacity random_capacity(void) {
  runner_capacity capacity = {.slots = 1 + below(SLOT_LIMIT), .context = CONTEXT};
  capacity.step_tokens = capacity.slots + below(below(2) ? 200 : 20);
  capacity.queue_depth = 1 + below(FAKE_DEPTH);
  capacity.draft_limit = below(3) ? below(DECODE_ROW_LIMIT) : 0;
  capacity.draft_costs = (draft_costs){0, 0.02F * below(2), 100, .ignored = !below(3)};
  capacity.drafter_stores = below(2);
  capacity.draft_sequences = below(2) * below(SLOT_LIMIT);
  int queued =
      capacity.queue_depth * capacity.step_tokens + draft_reach(&capacity, capacity.draft_limit);
  capacity.pool_count = 1 + below(POOL_LIMIT);
  for (pool_shape *pool = capacity.pools; pool < capacity.pools + capacity.pool_count; pool++) {
    pool->window = below(2) ? 1 + below(100) : 0;
    int least = kv_pages_held(pool, CONTEXT, queued);
    pool->page_count = least + below(below(2) ? 4 : 60);
  }
  capacity.state_pool = below(capacity.pool_count);
  pool_shape *shared = &capacity.pools[capacity.state_pool];
  if (!shared->window && below(3)) capacity.state_pages = 1 + below(3);
  shared->page_count += LEAST_STATES * capacity.state_pages;
  if (below(2)) return capacity;
  capacity.host.block_count = 1 + below(below(4) ? 1000 : 30);
  for (int pool = 0; pool < capacity.pool_count; pool++) {
    capacity.host.page_blocks[pool] = 1 + below(3);
    capacity.pools[pool].page_bytes = (size_t)1 << (20 + below(8));  // so batches vary in length
  }
  return capacity;
}

static bool give_one_mask(void) {
  for (client *each = world.clients; each < world.clients + CLIENTS; each++) {
    if (!each->live || !each->owes_mask) continue;
    give_mask(each, true);
    return true;
  }
  return false;
}

// Those that are not paused must end while the others still are.
static void drain(void) {
  while (submit_step() || end_step() || give_one_mask() || end_copy()) check_counts();
  for (client *each = world.clients; each < world.clients + CLIENTS; each++) {
    assert_true(!each->live || each->paused);
    if (each->live) set_paused(each, false);
  }
  while (submit_step() || end_step() || give_one_mask() || end_copy()) check_counts();
  for (int i = 0; i < CLIENTS; i++) assert_null(world.clients[i].live);
}

static void run_world(uint64_t seed) {
  static const int32_t end_token = FAKE_END_TOKEN;
  memset(&world, 0, sizeof world);
  world.random = seed;
  world.capacity = random_capacity();
  world.scheduler =
      scheduler_create(&world.capacity, &(scheduler_options){&end_token, 1, 0.01 * below(3)});
  world.runner =
      fake_runner_create(&world.capacity, (fake_hooks){prefix_digest, draft, check_sample});
  world.copy_odds = 1 << below(7);
  for (int event = 0; event < EVENTS;) {
    if (!below(world.copy_odds)) end_copy();
    int choice = below(8);
    if (choice == 0) act(&world.clients[below(CLIENTS)]);
    event += choice == 0 || (choice < 5 ? submit_step() : end_step());
    check_counts();
  }
  drain();
  scheduler_stats stats = scheduler_get_stats(world.scheduler);
  assert_true(stats.kv_usage == 0);
  seen.restores += stats.restores;
  seen.host_evictions += stats.host_evicted_pages;
  seen.preemptions += stats.preemptions;
  seen.verified_drafts += stats.verified_drafts;
  seen.accepted_drafts += stats.accepted_drafts;
  assert_int_equal(stats.backlog_tokens, 0);
  fake_runner_destroy(world.runner);
  scheduler_destroy(world.scheduler);
}

static uint64_t current_seed;

TEST(pages_add_up_and_every_request_ends_once) {
  for (current_seed = 1; current_seed <= WORLDS; current_seed++) run_world(current_seed);
  assert_true(seen.resumed_states > 100);
  assert_true(seen.preemptions > 1000 && seen.cached_tokens > 100000 && seen.cancels > 1000);
  assert_true(seen.outcomes[OUTCOME_LENGTH] > 1000 && seen.outcomes[OUTCOME_END_TOKEN] > 1000);
  assert_true(seen.outcomes[OUTCOME_FAILED] > 100 && seen.masked_samples > 1000);
  assert_true(seen.dropped_samples > 500 && seen.early_samples > 1000);
  assert_true(seen.accepted_drafts > 10000 && seen.verified_drafts > seen.accepted_drafts + 10000);
  assert_true(seen.ends_in_runs[OUTCOME_LENGTH] > 100 &&
              seen.ends_in_runs[OUTCOME_END_TOKEN] > 100);
  assert_true(seen.masked_drafts > 500);
  assert_true(seen.restores > 1000 && seen.host_evictions > 10000);
  assert_true(seen.steps_beside_loads > 1000 && seen.steps_that_waited > 1000);
  assert_true(seen.cancels_beside_loads > 100);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(pages_add_up_and_every_request_ends_once)};
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  if (failures) print_error("in the world of seed %d\n", (int)current_seed);
  return failures;
}
