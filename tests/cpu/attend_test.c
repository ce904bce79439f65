// Attention against its definition in double precision, on every instruction set.
#include <complex.h>
#include <math.h>

#include "base/numbers.h"
#include "cpu/cpu.h"
#include "tests/backend/random_weights.h"
#include "tests/support/check.h"

enum { TOKENS = 100, PAGES = DIVIDE_UP(TOKENS, PAGE_TOKENS) };
static const float EPSILON = 0.01F;

static void exact_head(const float *from, int size, bool normed, const vector *weight, double *to) {
  double squares = 0;
  for (int i = 0; i < size; i++) squares += (double)from[i] * from[i];
  double factor = normed ? 1 / sqrt(squares / size + EPSILON) : 1;
  for (int i = 0; i < size; i++) to[i] = from[i] * factor * (weight ? weight->values[i] : 1);
}

static void exact_rotation(const attention_block *block, int position, double *head) {
  int half = block->head_size / 2;
  for (int i = 0; i < half; i++) {
    double angle = (float)position * block->frequencies->values[i];
    double complex pair = (head[i] + I * head[i + half]) * cexp(I * angle) * block->rope_scale;
    head[i] = creal(pair);
    head[i + half] = cimag(pair);
  }
}

// E4M3 has four significant bits, and none below 2^-9.
static double as_cached(double value, bool fp8) {
  int exponent;
  frexp(value, &exponent);
  double unit = ldexp(1, MAX(exponent - 4, -9));
  return fp8 ? nearbyint(value / unit) * unit : value;
}

static void check_head(const attention_block *block, const float *qkv, int position, int head,
                       const float *output, bool fp8) {
  int size = block->head_size, width = block->qkv->rows;
  int key_at = (block->heads + head / (block->heads / block->kv_heads)) * size;
  int value_at = key_at + (block->value_from_key ? 0 : block->kv_heads * size);
  double query[size], key[size], value[size], sums[size];
  double total = block->sinks ? exp((double)block->sinks->values[head]) : 0;
  memset(sums, 0, sizeof sums);
  exact_head(qkv + position * width + head * size, size, block->query_norm, block->query_norm,
             query);
  exact_rotation(block, position, query);
  for (int at = position; at >= 0 && (!block->window || position - at < block->window); at--) {
    exact_head(qkv + at * width + key_at, size, block->key_norm, block->key_norm, key);
    exact_head(qkv + at * width + value_at, size, block->value_norm, NULL, value);
    exact_rotation(block, at, key);
    double score = 0;
    for (int d = 0; d < size; d++) score += query[d] * as_cached(key[d], fp8);
    double weight = exp(score * block->scale);
    for (int d = 0; d < size; d++) sums[d] += weight * as_cached(value[d], fp8);
    total += weight;
  }
  for (int d = 0; d < size; d++) {
    if (fabs(output[d] - sums[d] / total) < 2e-5) continue;
    fail_msg("position %d, head %d: %g, not %g", position, head, output[d], sums[d] / total);
  }
}

// One sequence, in chunks, into a cache that starts full of NaN.
static float *attend_all(cpu_level level, random_weights *made, const attention_block *block,
                         const float *qkv, bool fp8) {
  backend *device = cpu_backend_create_with(level, 2);
  size_t size = block->head_size;
  size_t cache_bytes = PAGES * kv_layer_page_bytes(block, fp8 ? 1 : sizeof(float));
  operand *cache = memset(random_weights_hold(made, cache_bytes, 1), 0xff, cache_bytes);
  float *output = random_floats(made, size * TOKENS * block->heads, NAN, 0);
  const int32_t pages[] = {-1, 2, 0, 3, 1};
  const int chunks[] = {1, 30, 2, 1, 64, 1, 1};
  batch_token tokens[TOKENS];
  for (int i = 0; i < TOKENS; i++) tokens[i] = (batch_token){.position = i, .table = {0, 1}};
  for (int i = 0, first = 0; first < TOKENS; first += chunks[i++]) {
    batch work = {chunks[i],
                  chunks[i] == 1,
                  chunks[i] > 1,
                  .tokens = tokens + first,
                  .query_blocks = &(query_block){0, chunks[i]},
                  .pages = pages};
    device->attend(device,
                   &(attend_op){&work, block, EPSILON, 1, qkv + first * block->qkv->rows, cache,
                                (operand *)(output + first * block->heads * size), fp8});
  }
  device->destroy(device);
  return output;
}

enum { NORMED = 1, WITH_SINKS = 2, IN_FP8 = 4 };

static void check_attention(attention_block block, int features) {
  bool normed = features & NORMED, with_sinks = features & WITH_SINKS, fp8 = features & IN_FP8;
  random_weights *made = random_weights_create(2);
  int size = block.head_size;
  matrix shape = {.rows = (block.heads + (block.value_from_key ? 1 : 2) * block.kv_heads) * size};
  block.qkv = &shape;
  block.scale = 2 / sqrtf(size);
  block.rope_scale = 1.2F;
  block.frequencies = random_vector(made, size / 2, 0.2F, 0.2F);
  block.query_norm = normed ? random_vector(made, size, 1, 0.5F) : NULL;
  block.key_norm = normed ? random_vector(made, size, 1, 0.5F) : NULL;
  block.sinks = with_sinks ? random_vector(made, block.heads, 2, 3) : NULL;
  float *qkv = random_floats(made, TOKENS * shape.rows, 0, 1.7F);
  for (cpu_level level = CPU_BASELINE; level <= cpu_best_level(); level++) {
    float *output = attend_all(level, made, &block, qkv, fp8);
    for (int i = 0; i < TOKENS * block.heads; i++) {
      check_head(&block, qkv, i / block.heads, i % block.heads, output + i * size, fp8);
    }
  }
  random_weights_destroy(made);
}

TEST(attends_with_shared_heads) {
  check_attention((attention_block){.heads = 6, .kv_heads = 2, .head_size = 32}, 0);
}

TEST(normalizes_and_takes_values_from_keys) {
  attention_block block = {.heads = 2, .kv_heads = 1, .head_size = 80};
  block.value_from_key = block.value_norm = true;
  check_attention(block, NORMED);
}

TEST(keeps_to_windows_with_sinks_and_any_head_size) {
  const int windows[] = {1, 7, 32, 33};
  for (int i = 0; i < 4; i++) {
    attention_block block = {
        .heads = 3, .kv_heads = 3, .head_size = 2 + 4 * i, .window = windows[i]};
    check_attention(block, i % 2 * WITH_SINKS);
  }
}

TEST(takes_more_heads_than_lanes) {
  check_attention((attention_block){.heads = 35, .kv_heads = 1, .head_size = 4},
                  NORMED | WITH_SINKS);
}

TEST(rounds_keys_and_values_to_fp8) {
  attention_block block = {.heads = 4, .kv_heads = 2, .head_size = 16, .window = 40};
  check_attention(block, NORMED | IN_FP8);
}

TEST(plans_for_fp8_in_bytes_and_refuses_odd_heads) {
  layer_description layer = {.attention = {.heads = 4, .kv_heads = 2, .head_size = 16}};
  model_description model = {.context = 1 << 20, .layer_count = 1, .layers = &layer};
  runner_capacity capacity = {.slots = 1, .step_tokens = 1, .queue_depth = 1};
  runner_options options = {.fp8_cache = true};
  assert_ok(kv_plan(&model, &options, 2, 64000 * 2 * 2 * 16, &capacity));
  assert_int_equal(capacity.context, 64000);
  layer.attention.head_size = 24;
  assert_int_equal(kv_plan(&model, &options, 2, SIZE_MAX, &capacity).code, STATUS_INVALID_ARGUMENT);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(attends_with_shared_heads),
      cmocka_unit_test(normalizes_and_takes_values_from_keys),
      cmocka_unit_test(keeps_to_windows_with_sinks_and_any_head_size),
      cmocka_unit_test(takes_more_heads_than_lanes),
      cmocka_unit_test(rounds_keys_and_values_to_fp8),
      cmocka_unit_test(plans_for_fp8_in_bytes_and_refuses_odd_heads),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
