// Whether the pools that a GPU's memory is cut into let its slots be used.
#include "base/memory.h"
#include "model/state/kv_plan.h"
#include "tests/support/check.h"

TEST(gpt_oss_has_room_for_1024_streams_of_2048_tokens_in_60_gb) {
  layer_description layers[24];
  for (size_t i = 0; i < COUNT_OF(layers); i++) {
    layers[i].attention = (attention_block){.kv_heads = 8, .head_size = 64, .window = i % 2 * 128};
  }
  model_description model = {.context = 131072, .layer_count = COUNT_OF(layers), .layers = layers};
  runner_capacity capacity = {.slots = 1024, .step_tokens = 8192, .queue_depth = 2};
  assert_ok(kv_plan(&model, &(runner_options){0}, 2, (size_t)60e9, &capacity));
  size_t size_bytes = 0;
  for (const pool_shape *pool = capacity.pools; pool < capacity.pools + 2; pool++) {
    int pages_each = pool->window ? 128 / PAGE_TOKENS + 1 : 2048 / PAGE_TOKENS;
    assert_true(pool->page_count >= 1024 * pages_each);
    size_bytes += pool->page_count * pool->page_bytes;
  }
  assert_true(size_bytes <= 60e9);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(gpt_oss_has_room_for_1024_streams_of_2048_tokens_in_60_gb),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
