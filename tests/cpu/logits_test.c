// Log-probabilities and draws against their definitions in double precision.
#include <math.h>

#include "base/memory.h"
#include "cpu/cpu.h"
#include "tests/backend/run_op.h"
#include "tests/backend/sampling_oracle.h"
#include "tests/support/check.h"

enum { LONGEST = 40, VOCABULARY = 1300 };

static step_output score(backend *device, const float *sums, int count, float cap, int target) {
  float row[LONGEST + 1];
  memcpy(row, sums, count * sizeof *sums);
  row[count] = 99;
  step_output result;
  run_op(device, op_sample((sample_op){1, count, .logit_scale = 0.5F, .logit_cap = cap,
                                       .outputs = &(batch_output){.target = target}, .sums = row,
                                       .results = &result}));
  assert_true(row[count] == 99);
  return result;
}

static void check_logprobs(backend *device, int count, float cap) {
  const float spreads[] = {1e-3F, 1, 30, 500};
  uint64_t seed = count;
  for (const float *spread = spreads; spread < spreads + COUNT_OF(spreads); spread++) {
    float sums[LONGEST];
    double logits[LONGEST];
    for (int i = 0; i < count; i++) {
      sums[i] = *spread * random_float(&seed);
      logits[i] = cap ? cap * tanh(0.5 * sums[i] / cap) : 0.5 * sums[i];
    }
    // A few units in the last place of the largest logit, and of the logarithm.
    double tolerance = 5e-7 * (1 + fminf(*spread, cap ? cap : INFINITY));
    for (int i = 0; i < count; i++) {
      double actual = score(device, sums, count, cap, i).logprob;
      double expected = exact_logprob(logits, count, i);
      if (fabs(actual - expected) < tolerance) continue;
      fail_msg("%s, token %d of %d: %.9g, not %.9g", device->name, i, count, actual, expected);
    }
  }
}

static void check_faults(backend *device, int count, float cap) {
  const float faults[] = {NAN, INFINITY, -INFINITY};
  for (int i = 0; i < 3 * count; i++) {
    float sums[LONGEST] = {0};
    sums[i / 3] = faults[i % 3];
    assert_int_equal(score(device, sums, count, cap, 0).token, TOKEN_FAILED);
  }
}

// Rows are of every length around a vector's, and short enough that each logit shows.
static void check_on_every_level(void (*check)(backend *, int count, float cap)) {
  for (cpu_level level = CPU_BASELINE; level <= cpu_best_level(); level++) {
    backend *device = cpu_backend_create_with(level, 1);
    for (int count = 1; count <= LONGEST; count++) {
      check(device, count, 0);
      check(device, count, 30);
    }
    device->destroy(device);
  }
}

TEST(scores_each_token_with_and_without_a_cap) {
  check_on_every_level(check_logprobs);
}

TEST(a_sum_that_is_not_finite_fails_in_any_place) {
  check_on_every_level(check_faults);
}

// The filters skip chunks of a row by their highest logits. Rows range from flat to peaked.
TEST(a_draw_is_the_noisiest_of_the_tokens_that_the_filters_keep) {
  backend *device = cpu_backend_create();
  for (uint64_t round = 0, seed = 1; round < 800; round++) {
    sampling rules = {round, 1 + random_float(&seed) / 2, .top_p = 1, .repetition_penalty = 1};
    if (round & 1) rules.top_k = 1 + random_below(&seed, 9);
    if (round & 2) rules.top_p = 0.5F + 0.49F * random_float(&seed);
    if (round & 4) rules.min_p = 0.5F + 0.49F * random_float(&seed);
    float logits[VOCABULARY], spread = ldexpf(1, random_below(&seed, 6));
    for (int i = 0; i < VOCABULARY; i++) logits[i] = spread * powf(random_float(&seed), 9);
    static const uint32_t no_counts[VOCABULARY];
    token_chance *chances = exact_chances(logits, no_counts, VOCABULARY, &rules);
    int32_t expected = exact_draw(chances, VOCABULARY, rules.seed, 0);
    free(chances);
    step_output result;
    run_op(device, op_sample((sample_op){1, VOCABULARY, .logit_scale = 1,
                                         .outputs = &(batch_output){rules, .target = SAMPLE},
                                         .sums = logits, .results = &result}));
    assert_int_equal(result.token, expected);
  }
  device->destroy(device);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(scores_each_token_with_and_without_a_cap),
      cmocka_unit_test(a_sum_that_is_not_finite_fails_in_any_place),
      cmocka_unit_test(a_draw_is_the_noisiest_of_the_tokens_that_the_filters_keep),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
