// Attention against its definition in double precision, on every instruction set.
#include <complex.h>
#include <math.h>

#include "base/numbers.h"
#include "cpu/cpu.h"
#include "model/blocks/attention.h"
#include "tests/backend/random_weights.h"
#include "tests/backend/run_op.h"
#include "tests/support/check.h"

enum { TOKENS = 100, PAGES = DIVIDE_UP(TOKENS, PAGE_TOKENS) };
static const float EPSILON = 0.01F;

static void exact_head(const float *from, int size, bool normed, const vector *weight, double *to) {
  double squares = 0;
  for (int i = 0; i < size; i++) squares += (double)from[i] * from[i];
  double factor = normed ? 1 / sqrt(squares / size + EPSILON) : 1;
  for (int i = 0; i < size; i++) to[i] = from[i] * factor * (weight ? weight->values[i] : 1);
}

static void exact_rotation(const attention_spec *spec, int position, double *head) {
  int half = spec->rope.size / 2;
  for (int i = 0; i < half; i++) {
    double angle = (float)position * spec->rope.frequencies->values[i];
    double complex pair = (head[i] + I * head[i + half]) * cexp(I * angle) * spec->rope.scale;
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

static void check_head(const attention_spec *spec, const float *qkv, int position, int head,
                       const float *output, bool fp8) {
  int size = spec->head_size, width = attention_input_width(spec);
  int key_at = (spec->heads + head / (spec->heads / spec->kv_heads)) * size;
  int value_at = key_at + (spec->value_from_key ? 0 : spec->kv_heads * size);
  double query[size], key[size], value[size], sums[size];
  double total = spec->sinks ? exp((double)spec->sinks->values[head]) : 0;
  memset(sums, 0, sizeof sums);
  exact_head(qkv + position * width + head * size, size, spec->query_norm, spec->query_norm, query);
  exact_rotation(spec, position, query);
  double growth =
      spec->rope.growth
          ? 1 + spec->rope.growth * log1p(floor(1.0 * position / spec->rope.growth_period))
          : 1;
  for (int at = position; at >= 0 && (!spec->window || position - at < spec->window); at--) {
    exact_head(qkv + at * width + key_at, size, spec->key_norm, spec->key_norm, key);
    exact_head(qkv + at * width + value_at, size, spec->value_norm, NULL, value);
    exact_rotation(spec, at, key);
    double score = 0;
    for (int d = 0; d < size; d++) score += query[d] * as_cached(key[d], fp8);
    double weight = exp(score * spec->scale * growth);
    for (int d = 0; d < size; d++) sums[d] += weight * as_cached(value[d], fp8);
    total += weight;
  }
  for (int d = 0; d < size; d++) {
    if (fabs(output[d] - sums[d] / total) < 2e-5) continue;
    fail_msg("position %d, head %d: %g, not %g", position, head, output[d], sums[d] / total);
  }
}

// One sequence, in chunks, into a cache that starts full of NaN.
static float *attend_all(cpu_level level, random_weights *made, const attention_spec *spec,
                         const float *qkv, bool fp8) {
  backend *device = cpu_backend_create_with(level, 2);
  size_t size = spec->head_size;
  size_t cache_bytes = PAGES * attention_page_bytes(spec, fp8 ? 1 : sizeof(float));
  operand *cache = memset(random_weights_hold(made, cache_bytes, 1), 0xff, cache_bytes);
  float *output = random_floats(made, size * TOKENS * spec->heads, NAN, 0);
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
    run_op(device, op_attend((attend_op){
                       &work, spec, EPSILON, 1, qkv + first * attention_input_width(spec), cache,
                       (operand *)(output + first * spec->heads * size), .fp8_cache = fp8}));
  }
  device->destroy(device);
  return output;
}

enum { NORMED = 1, WITH_SINKS = 2, IN_FP8 = 4 };

static void check_attention(attention_spec spec, int features) {
  bool normed = features & NORMED, with_sinks = features & WITH_SINKS, fp8 = features & IN_FP8;
  random_weights *made = random_weights_create(2);
  int size = spec.head_size;
  spec.scale = 2 / sqrtf(size);
  spec.rope.scale = 1.2F;
  if (!spec.rope.size) spec.rope.size = size;
  spec.rope.frequencies = random_vector(made, spec.rope.size / 2, 0.2F, 0.2F);
  spec.query_norm = normed ? random_vector(made, size, 1, 0.5F) : NULL;
  spec.key_norm = normed ? random_vector(made, size, 1, 0.5F) : NULL;
  spec.sinks = with_sinks ? random_vector(made, spec.heads, 2, 3) : NULL;
  float *qkv = random_floats(made, TOKENS * attention_input_width(&spec), 0, 1.7F);
  for (cpu_level level = CPU_BASELINE; level <= cpu_best_level(); level++) {
    float *output = attend_all(level, made, &spec, qkv, fp8);
    for (int i = 0; i < TOKENS * spec.heads; i++) {
      check_head(&spec, qkv, i / spec.heads, i % spec.heads, output + i * size, fp8);
    }
  }
  random_weights_destroy(made);
}

TEST(attends_with_shared_heads) {
  check_attention((attention_spec){.heads = 6, .kv_heads = 2, .head_size = 32}, 0);
}

TEST(normalizes_and_takes_values_from_keys) {
  attention_spec spec = {.heads = 2, .kv_heads = 1, .head_size = 80};
  spec.value_from_key = spec.value_norm = true;
  check_attention(spec, NORMED);
}

TEST(keeps_to_windows_with_sinks_and_any_head_size) {
  const int windows[] = {1, 7, 32, 33};
  for (int i = 0; i < 4; i++) {
    attention_spec spec = {.heads = 3, .kv_heads = 3, .head_size = 2 + 4 * i, .window = windows[i]};
    check_attention(spec, i % 2 * WITH_SINKS);
  }
}

TEST(takes_more_heads_than_lanes) {
  check_attention((attention_spec){.heads = 35, .kv_heads = 1, .head_size = 4},
                  NORMED | WITH_SINKS);
}

TEST(rounds_keys_and_values_to_fp8) {
  attention_spec spec = {.heads = 4, .kv_heads = 2, .head_size = 16, .window = 40};
  check_attention(spec, NORMED | IN_FP8);
}

TEST(rotates_part_of_a_head_and_grows_queries) {
  rope_spec rope = {.size = 8, .growth = 0.3F, .growth_period = 20};
  check_attention((attention_spec){.heads = 4, .kv_heads = 2, .head_size = 24, .rope = rope},
                  NORMED);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(attends_with_shared_heads),
      cmocka_unit_test(normalizes_and_takes_values_from_keys),
      cmocka_unit_test(keeps_to_windows_with_sinks_and_any_head_size),
      cmocka_unit_test(takes_more_heads_than_lanes),
      cmocka_unit_test(rounds_keys_and_values_to_fp8),
      cmocka_unit_test(rotates_part_of_a_head_and_grows_queries),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
