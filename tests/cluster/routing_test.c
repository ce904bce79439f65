#include "coordinator/routing/routing.h"

#include "base/memory.h"
#include "tests/support/check.h"

enum { WORKERS = 4, CALLS = 32, SLOTS = 32, QUEUE = 2, NOWHERE = -1, LENGTH = 2000 };

// What the router would know from the decisions.
typedef struct {
  route *route;
  int worker;
  decision_kind last_decision;
  uint64_t weights;
  int tokens;
} known_call;

static routing *rules;
static target *workers[WORKERS];
static uint64_t weights[WORKERS];
static uint32_t host_cache_tokens;
static double prefill_rates[WORKERS];
static known_call calls[2 * (SLOTS + QUEUE)];

static void carry_out(void) {
  for (routing_decision decision; routing_next_decision(rules, &decision);) {
    known_call *call = decision.call;
    call->last_decision = decision.kind;
    call->worker =
        decision.kind == DECISION_RUN ? (int)((target **)decision.worker - workers) : NOWHERE;
    if (decision.kind != DECISION_REFUSE && decision.kind != DECISION_CONVICT) continue;
    routing_finish(rules, call->route);
    call->route = NULL;
  }
}

static int calls_on(int worker) {
  int count = 0;
  for (size_t i = 0; i < COUNT_OF(calls); i++) count += calls[i].route && calls[i].worker == worker;
  return count;
}

static void report(int worker, bool draining, int other_calls) {
  routing_report(rules, workers[worker],
                 (target_load){draining, calls_on(worker) + other_calls, 0, prefill_rates[worker]});
  carry_out();
}

static void add_worker(int worker, uint64_t its_weights) {
  weights[worker] = its_weights;
  target_facts facts = {&workers[worker], worker + 1, its_weights, 4096, 10000, SLOTS, QUEUE,
                        host_cache_tokens};
  workers[worker] = routing_add_worker(rules, &facts);
  report(worker, false, 0);
}

static void remove_worker(int worker, bool crashed) {
  routing_remove_worker(rules, workers[worker], crashed);
  workers[worker] = NULL;
  carry_out();
}

static status admit_as(int call, route_request request, int32_t text) {
  static int32_t tokens[LENGTH];
  for (int i = 0; i < LENGTH; i++) tokens[i] = text;
  calls[call] = (known_call){0};
  request.owner = &calls[call];
  request.prompt.scope = prompt_scope(&(scope_parts){"", "", .tenant = request.tenant});
  request.prompt.tokens = tokens;
  request.prompt.length = LENGTH;
  TRY(routing_admit(rules, &request, &calls[call].route));
  carry_out();
  return ok();
}

static status admit(int call, int32_t text) {
  return admit_as(call, (route_request){.tenant = "a"}, text);
}

static void progress(int call) {
  routing_progress(rules, calls[call].route, 1);
  carry_out();
}

static void interrupt(int call, setback cause) {
  routing_interrupt(rules, calls[call].route, cause);
  carry_out();
}

static void finish(int call) {
  if (calls[call].route) routing_finish(rules, calls[call].route);
  calls[call].route = NULL;
  carry_out();
}

static int set_up(void **state) {
  (void)state;
  rules = routing_create(1);
  host_cache_tokens = 0;
  memset(prefill_rates, 0, sizeof prefill_rates);
  return 0;
}

static int tear_down(void **state) {
  (void)state;
  for (size_t i = 0; i < COUNT_OF(calls); i++) finish((int)i);
  for (int i = 0; i < WORKERS; i++) {
    if (workers[i]) remove_worker(i, false);
  }
  assert_int_equal(routing_waiting_count(rules), 0);
  routing_destroy(rules);
  return 0;
}

TEST(a_prefix_draws_calls_of_its_own_tenant_until_it_is_evicted) {
  for (int i = 0; i < 2; i++) add_worker(i, 1);
  assert_ok(admit(0, 7));
  progress(0);
  int home = calls[0].worker;
  assert_ok(admit(1, 7));
  assert_int_equal(calls[1].worker, home);
  assert_ok(admit_as(2, (route_request){.tenant = "b"}, 7));
  assert_int_not_equal(calls[2].worker, home);
  finish(2);
  routing_progress(rules, calls[0].route, 10000);
  assert_ok(admit(2, 7));
  assert_int_not_equal(calls[2].worker, home);
}

// Has a call with this text run on a worker, which then computes so many more tokens.
static void cache_on(int worker, int32_t text, size_t later_tokens) {
  route_request request = {.tenant = "a", .last_instance = worker + 1, .session_tokens = LENGTH};
  assert_ok(admit_as(0, request, text));
  assert_int_equal(calls[0].worker, worker);
  routing_progress(rules, calls[0].route, later_tokens);
  finish(0);
}

static int worker_for(int32_t text) {
  assert_ok(admit(0, text));
  int worker = calls[0].worker;
  finish(0);
  return worker;
}

TEST(a_prefix_in_host_memory_draws_calls_but_less_than_one_on_a_device) {
  host_cache_tokens = 50000;
  for (int i = 0; i < WORKERS; i++) add_worker(i, 1);
  for (int home = 0; home < WORKERS; home++) {
    int other = (home + 1) % WORKERS;
    cache_on(home, home, 30000);
    assert_int_equal(worker_for(home), home);
    cache_on(home, 100, 30000);
    cache_on(other, home, 0);
    assert_int_equal(worker_for(home), other);
  }
}

TEST(calls_follow_the_speeds_that_workers_report) {
  static const struct {
    double rates[2];
    int least, most;  // of 20 calls, on worker 0
  } cases[] = {{{0, 0}, 10, 10},
               {{60000, 0}, 10, 10},
               {{60000, 50000}, 10, 10},
               {{60000, 20000}, 14, 16},
               {{20000, 60000}, 4, 6}};
  for (size_t at = 0; at < COUNT_OF(cases); at++) {
    memcpy(prefill_rates, cases[at].rates, sizeof cases[at].rates);
    for (int i = 0; i < 2; i++) add_worker(i, 1);
    report(0, false, 0);
    for (int i = 0; i < 20; i++) assert_ok(admit(i, i));
    assert_int_in_range(calls_on(0), cases[at].least, cases[at].most);
    for (int i = 0; i < 20; i++) finish(i);
    for (int i = 0; i < 2; i++) remove_worker(i, false);
  }
}

TEST(a_session_stays_with_its_pages_unless_the_wait_is_longer) {
  for (int i = 0; i < WORKERS; i++) add_worker(i, 1);
  route_request request = {.tenant = "a", .last_instance = 3, .session_tokens = LENGTH - 10};
  report(2, false, 3);
  assert_ok(admit_as(0, request, 1));
  assert_int_equal(calls[0].worker, 2);
  report(2, false, SLOTS);
  assert_ok(admit_as(1, request, 2));
  assert_int_not_equal(calls[1].worker, 2);
}

TEST(overload_and_absence_are_refused_at_once) {
  assert_status(admit(0, 0), STATUS_UNAVAILABLE, "no worker");
  add_worker(0, 1);
  assert_status(admit_as(0, (route_request){.tenant = "", .max_tokens = 4000}, 0),
                STATUS_UNAVAILABLE, "no worker");
  for (int i = 0; i < SLOTS + QUEUE; i++) assert_ok(admit(i, i));
  assert_status(admit(SLOTS + QUEUE, 0), STATUS_RESOURCE_EXHAUSTED, "retry");
  progress(0);
  interrupt(0, SETBACK_REFUSAL);
  assert_int_equal(calls[0].last_decision, DECISION_WAIT);
  interrupt(1, SETBACK_REFUSAL);
  assert_int_equal(calls[1].last_decision, DECISION_REFUSE);
  report(0, false, 0);
  assert_int_equal(calls[0].worker, 0);
}

TEST(a_prefix_draws_only_calls_with_the_same_media) {
  for (int i = 0; i < 2; i++) add_worker(i, 1);
  prompt_media image = {3, 100, {{1}}, 10, 10};
  route_request request = {.tenant = "a", .prompt = {.media = &image, .media_count = 1}};
  assert_ok(admit_as(0, request, 7));
  progress(0);
  assert_ok(admit_as(1, request, 7));
  assert_int_equal(calls[1].worker, calls[0].worker);
  image.content.bytes[0]++;
  assert_ok(admit_as(2, request, 7));
  assert_int_not_equal(calls[2].worker, calls[0].worker);
}

TEST(full_workers_take_calls_up_to_a_tenants_share) {
  enum { LIMIT = SLOTS + QUEUE };
  add_worker(0, 1);
  route_request choice = {.tenant = "a", .group_id = 1};
  int next = 0;
  while (next < LIMIT) assert_ok(admit_as(next++, choice, 0));
  assert_status(admit_as(next, choice, 0), STATUS_RESOURCE_EXHAUSTED, "retry");
  assert_ok(admit(next++, 0));
  for (int i = 0; i < LIMIT / 2; i++) {
    assert_ok(admit_as(next++, (route_request){.tenant = "b"}, 0));
  }
  assert_int_equal(calls_on(0), next);
  assert_status(admit_as(next, (route_request){.tenant = "b"}, 0), STATUS_RESOURCE_EXHAUSTED,
                "retry");
}

TEST(a_call_waits_for_a_worker_that_is_late) {
  add_worker(0, 1);
  routing_doubt(workers[0]);
  assert_ok(admit(0, 0));
  assert_int_equal(calls[0].worker, NOWHERE);
  report(0, false, 0);
  assert_int_equal(calls[0].worker, 0);
}

TEST(a_drain_moves_only_what_a_peer_can_take) {
  add_worker(0, 1);
  for (int i = 0; i < 2; i++) assert_ok(admit(i, i));
  progress(0);
  add_worker(1, 2);
  report(0, true, 0);
  assert_int_equal(calls[0].worker, 0);
  assert_int_equal(calls[1].worker, 1);
  add_worker(2, 1);
  report(2, false, SLOTS);
  report(0, true, 0);
  assert_int_equal(calls[0].worker, 0);
  report(2, false, 0);
  report(0, true, 0);
  assert_int_equal(calls[0].worker, 2);
}

// Call 0 kills each worker that computes it. Returns whether it did.
static bool compute(int call, uint64_t *seed) {
  int worker = calls[call].worker;
  if (!calls[call].route || worker == NOWHERE) return false;
  if (call > 0) {
    assert_true(!calls[call].weights || calls[call].weights == weights[worker]);
    calls[call].weights = weights[worker];
    progress(call);
    if (++calls[call].tokens == 5) finish(call);
    return false;
  }
  // Some streams break before the worker's own link does.
  for (int i = 0; i < CALLS; i++) {
    if (calls[i].route && calls[i].worker == worker && random_below(seed, 2)) {
      interrupt(i, SETBACK_CRASH);
    }
  }
  remove_worker(worker, true);
  return true;
}

static void run_world(uint64_t seed) {
  int worker_count = 1 + random_below(&seed, WORKERS), deaths = 0;
  for (int i = 0; i < worker_count; i++) add_worker(i, 1 + i / 2);
  for (int i = 0; i < CALLS; i++) assert_ok(admit(i, random_below(&seed, 3)));
  for (int step = 0; step < 5000; step++) {
    int worker = random_below(&seed, worker_count);
    if (random_below(&seed, 8)) {
      deaths += compute(random_below(&seed, CALLS), &seed);
    } else if (workers[worker]) {
      report(worker, false, 0);
    } else {
      add_worker(worker, weights[worker]);
    }
  }
  assert_int_equal(deaths, 3);
  assert_int_equal(calls[0].last_decision, DECISION_CONVICT);
  for (int i = 1; i < CALLS; i++) assert_int_equal(calls[i].tokens, 5);
}

TEST(a_poisonous_call_costs_three_workers_and_no_neighbour) {
  for (uint64_t seed = 0; seed < 200; seed++) {
    set_up(NULL);
    run_world(seed);
    tear_down(NULL);
  }
}

#define USUAL(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      USUAL(a_prefix_draws_calls_of_its_own_tenant_until_it_is_evicted),
      USUAL(a_session_stays_with_its_pages_unless_the_wait_is_longer),
      USUAL(a_prefix_in_host_memory_draws_calls_but_less_than_one_on_a_device),
      USUAL(calls_follow_the_speeds_that_workers_report),
      USUAL(overload_and_absence_are_refused_at_once),
      USUAL(a_prefix_draws_only_calls_with_the_same_media),
      USUAL(full_workers_take_calls_up_to_a_tenants_share),
      USUAL(a_call_waits_for_a_worker_that_is_late),
      USUAL(a_drain_moves_only_what_a_peer_can_take),
      cmocka_unit_test(a_poisonous_call_costs_three_workers_and_no_neighbour),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
