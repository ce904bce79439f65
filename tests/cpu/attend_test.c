// Attention against its definition in double precision, on every instruction set.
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

// Rotations leave a product that depends on the distance alone.
static double exact_score(const attention_block *block, const double *query, const double *key,
                          int distance) {
  int half = block->head_size / 2;
  double sum = 0;
  for (int i = 0; i < half; i++) {
    double angle = (double)distance * block->frequencies->values[i];
    sum += (query[i] * key[i] + query[i + half] * key[i + half]) * cos(angle) +
           (query[i] * key[i + half] - query[i + half] * key[i]) * sin(angle);
  }
  return sum * block->rope_scale * block->rope_scale * block->scale;
}

static void check_head(const attention_block *block, const float *qkv, int position, int head,
                       const float *output) {
  int size = block->head_size, width = block->qkv->rows;
  int key_at = (block->heads + head / (block->heads / block->kv_heads)) * size;
  int value_at = key_at + (block->value_from_key ? 0 : block->kv_heads * size);
  double query[size], key[size], value[size], sums[size];
  double total = block->sinks ? exp((double)block->sinks->values[head]) : 0;
  memset(sums, 0, sizeof sums);
  exact_head(qkv + position * width + head * size, size, block->query_norm, block->query_norm,
             query);
  for (int at = position; at >= 0 && (!block->window || position - at < block->window); at--) {
    exact_head(qkv + at * width + key_at, size, block->key_norm, block->key_norm, key);
    exact_head(qkv + at * width + value_at, size, block->value_norm, NULL, value);
    double weight = exp(exact_score(block, query, key, position - at));
    for (int d = 0; d < size; d++) sums[d] += weight * value[d];
    total += weight;
  }
  for (int d = 0; d < size; d++) {
    if (fabs(output[d] - sums[d] / total) < 2e-5) continue;
    fail_msg("position %d, head %d: %g, not %g", position, head, output[d], sums[d] / total);
  }
}

// One sequence, in chunks, into a cache that starts full of NaN.
static float *attend_all(cpu_level level, random_weights *made, const attention_block *block,
                         const float *qkv) {
  backend *device = cpu_backend_create_with(level, 2);
  size_t size = block->head_size;
  float *cache = random_floats(made, size * PAGES * block->kv_heads * 2 * PAGE_TOKENS, NAN, 0);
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
                  .spans = &(batch_span){0, chunks[i]},
                  .pages = pages};
    device->attend(
        device, &(attend_op){&work, block, EPSILON, 1, qkv + first * block->qkv->rows,
                             (operand *)cache, (operand *)(output + first * block->heads * size)});
  }
  device->destroy(device);
  return output;
}

static void check_attention(attention_block block, bool normed, bool with_sinks) {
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
    float *output = attend_all(level, made, &block, qkv);
    for (int i = 0; i < TOKENS * block.heads; i++) {
      check_head(&block, qkv, i / block.heads, i % block.heads, output + i * size);
    }
  }
  random_weights_destroy(made);
}

TEST(attends_with_shared_heads) {
  check_attention((attention_block){.heads = 6, .kv_heads = 2, .head_size = 32}, false, false);
}

TEST(normalizes_and_takes_values_from_keys) {
  attention_block block = {.heads = 2, .kv_heads = 1, .head_size = 80};
  block.value_from_key = block.value_norm = true;
  check_attention(block, true, false);
}

TEST(keeps_to_windows_with_sinks_and_any_head_size) {
  const int windows[] = {1, 7, 32, 33};
  for (int i = 0; i < 4; i++) {
    attention_block block = {
        .heads = 3, .kv_heads = 3, .head_size = 2 + 4 * i, .window = windows[i]};
    check_attention(block, false, i % 2);
  }
}

TEST(takes_more_heads_than_lanes) {
  check_attention((attention_block){.heads = 35, .kv_heads = 1, .head_size = 4}, true, true);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(attends_with_shared_heads),
      cmocka_unit_test(normalizes_and_takes_values_from_keys),
      cmocka_unit_test(keeps_to_windows_with_sinks_and_any_head_size),
      cmocka_unit_test(takes_more_heads_than_lanes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
