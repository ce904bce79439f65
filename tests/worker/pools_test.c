// Whether the pools that a GPU's memory is cut into let its slots be used.
#include "base/memory.h"
#include "model/state/kv_plan.h"
#include "tests/support/check.h"

TEST(gpt_oss_has_room_for_1024_streams_of_2048_tokens_in_60_gb) {
  state_spec states[24];
  for (size_t i = 0; i < COUNT_OF(states); i++) {
    states[i] = (state_spec){STATE_PAGED, i % 2 * 128, PAGE_TOKENS * 2 * 8 * 64 * 2};
  }
  runner_capacity capacity = {.slots = 1024, .step_tokens = 8192, .queue_depth = 2};
  assert_ok(kv_find_pools(states, COUNT_OF(states), &capacity));
  assert_ok(kv_plan(131072, &(runner_options){0}, (size_t)60e9, &capacity));
  size_t size_bytes = 0;
  for (const pool_shape *pool = capacity.pools; pool < capacity.pools + 2; pool++) {
    int pages_each = pool->window ? 128 / PAGE_TOKENS + 1 : 2048 / PAGE_TOKENS;
    assert_true(pool->page_count >= 1024 * pages_each);
    size_bytes += pool->page_count * pool->page_bytes;
  }
  assert_true(size_bytes <= 60e9);
}

TEST(recurrent_states_take_pages_of_the_pool_that_keeps_every_token) {
  const state_spec states[] = {{STATE_RECURRENT, 0, 50 << 10},
                               {STATE_PAGED, 9, 1 << 10},
                               {STATE_PAGED, 0, 4 << 10},
                               {STATE_RECURRENT, 0, 31 << 10},
                               {STATE_PAGED, 0, 4 << 10}};
  runner_capacity capacity = {.slots = 1, .step_tokens = 1, .queue_depth = 1};
  assert_ok(kv_find_pools(states, COUNT_OF(states), &capacity));
  assert_int_equal(capacity.pool_count, 2);
  assert_int_equal(capacity.state_pool, 1);
  assert_int_equal(capacity.state_pages, 11);
  assert_ok(kv_plan(1 << 20, &(runner_options){0}, 803 << 10, &capacity));
  assert_int_equal(capacity.pools[1].page_count, 100);
  assert_int_equal(capacity.context, (100 - LEAST_STATES * 11) * PAGE_TOKENS);
  assert_status(kv_find_pools(states, 2, &capacity), STATUS_UNIMPLEMENTED, "full attention");
}

TEST(more_kinds_of_state_than_pools_are_refused) {
  state_spec states[POOL_LIMIT + 1];
  for (int i = 0; i <= POOL_LIMIT; i++) states[i] = (state_spec){STATE_PAGED, 10 * i, 100};
  runner_capacity capacity = {0};
  assert_status(kv_find_pools(states, POOL_LIMIT + 1, &capacity), STATUS_UNIMPLEMENTED,
                "sliding_window");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(gpt_oss_has_room_for_1024_streams_of_2048_tokens_in_60_gb),
      cmocka_unit_test(recurrent_states_take_pages_of_the_pool_that_keeps_every_token),
      cmocka_unit_test(more_kinds_of_state_than_pools_are_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
