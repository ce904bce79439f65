#include <math.h>

#include "base/memory.h"
#include "model/sampling/formulas.h"
#include "tests/backend/run_op.h"
#include "tests/backend/sampling_oracle.h"
#include "tests/backend/suites.h"
#include "tests/support/check.h"

enum { ROWS = 16, SMALL = 1003, FULL = 262144 };

static const sampling PLAIN = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};

static backend_factory *create_backend;

// ROWS rows of equal sums and token counts. Row i has slot i, unless a test says otherwise.
typedef struct {
  backend *device;
  sample_op op;
  float *sums;
  uint32_t *token_counts;
  batch_output outputs[ROWS];
  step_output results[ROWS + TOP_LIMIT];  // The last row may list its likeliest.
  slot_cursor cursors[ROWS];
  batch work;  // A row for each slot, at position 7.
} rig;

static void *device_array(rig *self, size_t count, size_t item_bytes) {
  void *memory;
  assert_ok(self->device->allocate(self->device, count * item_bytes, &memory));
  self->device->fill(self->device, memory, 0x7f, count * item_bytes);
  return memory;
}

// A quarter of the tokens are all but impossible, a few stand out, and some of all have a history.
static rig rig_create(int vocabulary, sampling rules) {
  rig self = {create_backend(), .sums = NEW_ARRAY(float, vocabulary),
              .token_counts = NEW_ARRAY(uint32_t, vocabulary)};
  self.op = (sample_op){
      .rows = ROWS,
      .vocabulary = vocabulary,
      .logit_scale = 1,
      .outputs = device_array(&self, ROWS, sizeof(batch_output)),
      .sums = device_array(&self, ROWS * vocabulary, sizeof(float)),
      .slots = {device_array(&self, ROWS, sizeof(slot_cursor)),
                device_array(&self, ROWS * vocabulary, sizeof(uint32_t)),
                device_array(&self, ROWS * vocabulary, sizeof(float)),
                device_array(&self, ROWS * MASK_WORDS(vocabulary), sizeof(uint32_t))},
      .results = device_array(&self, ROWS + TOP_LIMIT, sizeof(step_output)),
      .top_p_alone = uses_top_p_alone(&rules, vocabulary),
  };
  self.work = (batch){
      .token_count = ROWS, .sequence_count = ROWS, .outputs = (batch_output *)self.op.outputs};
  self.work.tokens = device_array(&self, ROWS, sizeof(batch_token));
  self.work.sequences = device_array(&self, ROWS, sizeof(batch_sequence));
  for (int row = 0; row < ROWS; row++) {
    self.device->upload(self.device, self.work.tokens + row, &(batch_token){.position = 7},
                        sizeof(batch_token));
  }
  uint64_t seed = 7;
  for (int i = 0; i < vocabulary; i++) {
    self.sums[i] = i % 4 == 1 ? -80 : 3 * random_float(&seed);
    self.token_counts[i] = random_below(&seed, 2) * random_below(&seed, 8);
  }
  for (int i = 0; i < 100; i++) {
    self.sums[random_below(&seed, vocabulary)] = logf(vocabulary) - 3 + 2 * random_float(&seed);
  }
  for (int row = 0; row < ROWS; row++) {
    self.outputs[row] = (batch_output){rules,
                                       row,
                                       row,
                                       SAMPLE,
                                       sampling_has_penalties(&rules) * ADJUST_PENALTIES,
                                       .result = row,
                                       .mask_row = row};
  }
  return self;
}

static void rig_destroy(rig *self) {
  self->device->destroy(self->device);
  free(self->sums);
  free(self->token_counts);
}

static void load_sums(rig *self) {
  size_t count = self->op.vocabulary;
  for (int row = 0; row < ROWS; row++) {
    self->device->upload(self->device, self->op.sums + row * count, self->sums, count * 4);
  }
}

static void load_token_counts(rig *self) {
  size_t count = self->op.vocabulary;
  for (int row = 0; row < ROWS; row++) {
    self->device->upload(self->device, self->op.slots.token_counts + row * count,
                         self->token_counts, count * 4);
  }
}

static void run(rig *self) {
  backend *device = self->device;
  device->upload(device, (void *)self->op.outputs, self->outputs, sizeof self->outputs);
  batch_sequence sequences[ROWS];
  for (int row = 0; row < ROWS; row++) {
    const batch_output *output = &self->outputs[row];
    int samples = output->target == SAMPLE;
    sequences[row] =
        (batch_sequence){ROWS_PREFILL, output->slot, row, 1, row, .sample_count = samples};
  }
  device->upload(device, (void *)self->work.sequences, sequences, sizeof sequences);
  run_op(device, op_sample(self->op));
  run_op(device, op_commit((commit_op){&self->work, self->op.vocabulary, self->op.slots,
                                       .results = self->op.results}));
  device->download(device, self->results, self->op.results, sizeof self->results);
  device->download(device, self->cursors, self->op.slots.cursors, sizeof self->cursors);
  finish_queued(device);
}

// Draws differ by position, or by seed. Returns how often each token was drawn.
static int *count_draws(rig *self, int draws) {
  int *counts = NEW_ARRAY(int, self->op.vocabulary);
  for (int round = 0; round < draws / ROWS; round++) {
    for (int row = 0; row < ROWS; row++) self->outputs[row].sampling.seed = round;
    load_sums(self);
    if (self->outputs[0].adjustments) load_token_counts(self);
    run(self);
    for (int row = 0; row < ROWS; row++) {
      assert_int_in_range(self->results[row].token, 0, self->op.vocabulary - 1);
      counts[self->results[row].token]++;
    }
  }
  return counts;
}

static void check_frequencies(int vocabulary, int draws, sampling rules) {
  rig test = rig_create(vocabulary, rules);
  token_chance *chances = exact_chances(test.sums, test.token_counts, vocabulary, &rules);
  int *counts = count_draws(&test, draws);
  assert_drawn_from(chances, counts, vocabulary, draws);
  free(counts);
  free(chances);
  rig_destroy(&test);
}

// Many draws from a small vocabulary find a slight bias, which a few from a full one would miss.
static void check_rules(sampling rules) {
  check_frequencies(SMALL, 4096, rules);
  check_frequencies(FULL, 96, rules);
}

TEST(frequencies_match_the_softmax) {
  check_frequencies(FULL, 512, PLAIN);
  check_frequencies(SMALL, 8192, (sampling){0, 1.7F, .top_p = 1, .repetition_penalty = 1});
}

TEST(frequencies_match_with_top_k) {
  check_rules((sampling){0, 1.3F, .top_k = 9, .top_p = 1, .repetition_penalty = 1});
  check_rules((sampling){0, 2, .top_k = 700, .top_p = 1, .repetition_penalty = 1});
}

TEST(frequencies_match_with_top_p) {
  check_rules((sampling){0, 1, .top_p = 0.8F, .repetition_penalty = 1});
}

static void check_top_p_draws(int vocabulary, int rounds, float spread, sampling rules) {
  rig test = rig_create(vocabulary, rules);
  for (int i = 0; i < vocabulary; i++) test.sums[i] *= spread;
  token_chance *chances = exact_chances(test.sums, test.token_counts, vocabulary, &rules);
  for (int round = 0; round < rounds; round++) {
    for (int row = 0; row < ROWS; row++) test.outputs[row].sampling.seed = round;
    load_sums(&test);
    run(&test);
    for (int row = 0; row < ROWS; row++) {
      int expected = exact_draw(chances, vocabulary, round, test.outputs[row].position);
      assert_int_equal(test.results[row].token, expected);
    }
  }
  free(chances);
  rig_destroy(&test);
}

// The flattest rows have nearly all their tokens in one bin of a histogram. In the most peaked, the
// last token that is kept is often drawn.
TEST(top_p_draws_the_noisiest_token_of_the_nucleus) {
  const float spreads[] = {0.001F, 0.1F, 1, 4}, shares[] = {0.05F, 0.5F, 0.9F, 0.999F};
  for (size_t i = 0; i < COUNT_OF(spreads); i++) {
    for (size_t k = 0; k < COUNT_OF(shares); k++) {
      sampling rules = {0, 0.8F, 0, shares[k], k % 2 ? 0.01F : 0, .repetition_penalty = 1};
      check_top_p_draws(SMALL, 8, spreads[i], rules);
      if (i == k) check_top_p_draws(FULL / 4 + 5, 1, spreads[i], rules);
    }
  }
}

TEST(frequencies_match_with_min_p) {
  check_rules((sampling){0, 0.9F, .top_p = 1, .min_p = 0.3F, .repetition_penalty = 1});
}

TEST(frequencies_match_with_penalties_and_every_filter) {
  check_rules((sampling){0, 0.7F, 64, 0.9F, 0.05F, 1.1F, -0.4F, 0.3F});
}

// The oracle sees the other tokens as impossibly unlikely.
TEST(frequencies_match_under_a_mask_of_fewer_tokens_than_top_k) {
  enum { ALLOWED = 12, SPACING = 80, DRAWS = 2048, WORDS = MASK_WORDS(SMALL) };
  sampling rules = {0, 2, 64, 0.9F, .repetition_penalty = 1};
  rig test = rig_create(SMALL, rules);
  uint32_t mask[WORDS] = {0};
  float logits[SMALL];
  for (int i = 0; i < SMALL; i++) {
    bool allowed = i % SPACING == 0 && i / SPACING < ALLOWED;
    mask[i / 32] |= (uint32_t)allowed << i % 32;
    logits[i] = allowed ? test.sums[i] : -1e4F;
  }
  for (int row = 0; row < ROWS; row++) {
    test.device->upload(test.device, test.op.slots.masks + row * WORDS, mask, sizeof mask);
    test.outputs[row].adjustments = ADJUST_MASK;
  }
  token_chance *chances = exact_chances(logits, test.token_counts, SMALL, &rules);
  int *counts = count_draws(&test, DRAWS);
  assert_drawn_from(chances, counts, SMALL, DRAWS);
  free(counts);
  free(chances);
  rig_destroy(&test);
}

// Three equal logits lead. Returns how many different tokens are drawn, which must be among them.
static int leaders_drawn(sampling rules) {
  rig test = rig_create(SMALL, rules);
  test.sums[5] = test.sums[600] = test.sums[SMALL - 1] = 7;
  int *counts = count_draws(&test, 4 * ROWS);
  assert_true(counts[5] > 0 && counts[5] + counts[600] + counts[SMALL - 1] == 4 * ROWS);
  int drawn = 1 + (counts[600] > 0) + (counts[SMALL - 1] > 0);
  free(counts);
  rig_destroy(&test);
  return drawn;
}

TEST(equal_logits_stay_together_and_greedy_takes_the_lowest_id) {
  assert_int_equal(leaders_drawn((sampling){0, 0, .top_p = 1, .repetition_penalty = 1}), 1);
  assert_int_equal(leaders_drawn((sampling){0, 1, 2, .top_p = 1, .repetition_penalty = 1}), 3);
  assert_int_equal(leaders_drawn((sampling){0, 1, .top_p = 1e-6F, .repetition_penalty = 1}), 3);
  assert_int_equal(leaders_drawn((sampling){0, 1, 0, 1, .min_p = 1, .repetition_penalty = 1}), 3);
}

TEST(a_tiny_temperature_is_greedy) {
  rig test = rig_create(SMALL, (sampling){0, 1e-38F, .top_p = 1, .repetition_penalty = 1});
  test.sums[3] = 20;
  test.sums[700] = 21;
  load_sums(&test);
  run(&test);
  for (int row = 0; row < ROWS; row++) assert_int_equal(test.results[row].token, 700);
  rig_destroy(&test);
}

// Under the cap, the sums 900 and 1,000 give the same logit.
TEST(greedy_is_the_same_without_logprobs) {
  enum { LATE = FULL - 4 };
  rig test = rig_create(FULL - 3, (sampling){.top_p = 1, .repetition_penalty = 1});
  test.op.logit_cap = 30;
  test.sums[70000] = 20;
  load_sums(&test);
  const struct {
    float sum;
    int32_t token;
  } late[ROWS / 2] = {
      {19.99F, 70000}, {20, 70000},         {20.01F, LATE},           {1000, 5},
      {-1e30F, 70000}, {NAN, TOKEN_FAILED}, {INFINITY, TOKEN_FAILED}, {-INFINITY, TOKEN_FAILED}};
  for (int row = 0; row < ROWS; row++) {
    float *sums = test.op.sums + row * test.op.vocabulary;
    test.device->upload(test.device, sums + LATE, &late[row / 2].sum, sizeof *sums);
    if (late[row / 2].token == 5)
      test.device->upload(test.device, sums + 5, &(float){900}, sizeof *sums);
    test.outputs[row].ignores_logprob = row % 2;
  }
  run(&test);
  for (int row = 0; row < ROWS; row++)
    assert_int_equal(test.results[row].token, late[row / 2].token);
  rig_destroy(&test);
}

TEST(a_draw_is_the_highest_noisy_logit_in_any_row) {
  rig test = rig_create(FULL, PLAIN);
  for (int row = 0; row < ROWS; row++) test.outputs[row].sampling.seed = UINT64_MAX - row;
  load_sums(&test);
  run(&test);
  for (int row = 0; row < ROWS; row++) {
    int best = 0;
    double highest = -INFINITY;
    for (int i = 0; i < FULL; i++) {
      double tail = (noise_bits(UINT64_MAX - row, row, i) + 0.5) * 0x1p-32;
      double score = test.sums[i] - log(-log1p(-tail));
      if (score > highest) highest = score, best = i;
    }
    assert_int_equal(test.results[row].token, best);
    assert_int_equal(test.cursors[row].tokens[0], best);
  }
  rig_destroy(&test);
}

// Odd rows score a target, which must leave their last samples alone.
TEST(logprobs_follow_the_cap_and_ignore_the_rules) {
  rig test = rig_create(FULL, (sampling){3, 0.5F, 5, 0.9F, 0, 1.5F, 1, 1});
  test.op.logit_scale = 1.5F;
  test.op.logit_cap = 30;
  for (int row = 1; row < ROWS; row += 2) {
    test.outputs[row] = (batch_output){.slot = row, .target = FULL - row, .result = row};
  }
  load_sums(&test);
  load_token_counts(&test);
  run(&test);
  double *logits = NEW_ARRAY(double, FULL);
  for (int i = 0; i < FULL; i++) logits[i] = 30 * tanh(test.sums[i] * 1.5 / 30);
  for (int row = 0; row < ROWS; row++) {
    step_output result = test.results[row];
    if (row % 2) assert_int_equal(result.token, FULL - row);
    assert_int_equal(test.cursors[row].length, 8);
    assert_int_equal(test.cursors[row].tokens[0], row % 2 ? 0x7f7f7f7f : result.token);
    assert_true(fabs(result.logprob - exact_logprob(logits, FULL, result.token)) < 1e-4);
  }
  free(logits);
  rig_destroy(&test);
}

TEST(samples_are_counted) {
  rig test =
      rig_create(SMALL, (sampling){.top_p = 1, .repetition_penalty = 1, .frequency_penalty = 1});
  memset(test.token_counts, 0, SMALL * sizeof *test.token_counts);
  test.sums[10] = 21.5F;
  test.sums[20] = 20;
  load_token_counts(&test);
  const int expected[] = {10, 10, 20, 10, 20};
  for (size_t i = 0; i < COUNT_OF(expected); i++) {
    load_sums(&test);
    run(&test);
    for (int row = 0; row < ROWS; row++) assert_int_equal(test.results[row].token, expected[i]);
  }
  rig_destroy(&test);
}

TEST(a_logit_that_is_not_finite_fails_its_row_alone) {
  rig test = rig_create(FULL, (sampling){1, 0.7F, 64, 0.95F, .repetition_penalty = 1});
  test.op.logit_cap = 30;
  test.outputs[2].target = 4;
  load_sums(&test);
  run(&test);
  rig clean = test;

  const float faults[] = {NAN, INFINITY, NAN, -INFINITY};
  load_sums(&test);
  for (int row = 0; row < 4; row++) {
    test.device->upload(test.device, test.op.sums + row * FULL + row * (FULL - 1) / 3, &faults[row],
                        4);
  }
  run(&test);
  for (int row = 0; row < 4; row++) {
    assert_int_equal(test.results[row].token, TOKEN_FAILED);
    if (row != 2) assert_int_equal(test.cursors[row].tokens[0], 0);
  }
  assert_memory_equal(test.results + 4, clean.results + 4, (ROWS - 4) * sizeof(step_output));
  rig_destroy(&test);
}

TEST(biases_and_masks_apply_to_their_own_rows) {
  rig test = rig_create(SMALL, (sampling){1, 0.7F, 5, 0.9F, .repetition_penalty = 1});
  backend *device = test.device;
  slot_tables slots = test.op.slots;
  device->fill(device, slots.biases, 0, sizeof(float) * ROWS * SMALL);
  device->fill(device, slots.masks, 0, sizeof(uint32_t) * ROWS * MASK_WORDS(SMALL));
  device->upload(device, slots.biases + SMALL + 9, &(float){200}, 4);
  device->upload(device, slots.masks + 2 * MASK_WORDS(SMALL) + 1001 / 32, &(int){1 << 1001 % 32},
                 4);
  load_sums(&test);
  run(&test);
  rig plain = test;

  test.outputs[1].adjustments = ADJUST_BIASES;
  test.outputs[2].adjustments = test.outputs[3].adjustments = ADJUST_MASK | ADJUST_BIASES;
  load_sums(&test);
  run(&test);
  assert_int_equal(test.results[1].token, 9);
  assert_true(test.results[1].logprob < -80);
  assert_int_equal(test.results[2].token, 1001);
  assert_int_equal(test.results[3].token, TOKEN_FAILED);
  assert_memory_equal(test.results + 4, plain.results + 4, (ROWS - 4) * sizeof(step_output));
  rig_destroy(&test);
}

TEST(the_likeliest_tokens_are_listed_by_the_models_own_logits) {
  const int vocabularies[] = {SMALL, FULL};
  for (size_t i = 0; i < COUNT_OF(vocabularies); i++) {
    rig test = rig_create(vocabularies[i], (sampling){.top_p = 1, .repetition_penalty = 3});
    test.outputs[ROWS - 1].top_count = TOP_LIMIT;
    load_sums(&test);
    load_token_counts(&test);
    run(&test);
    token_chance *chances = exact_chances(test.sums, test.token_counts, vocabularies[i], &PLAIN);
    for (int rank = 0; rank < TOP_LIMIT; rank++) {
      assert_int_equal(test.results[ROWS + rank].token, chances[rank].token);
      assert_true(fabs(test.results[ROWS + rank].logprob - log(chances[rank].share)) < 1e-4);
    }
    free(chances);
    rig_destroy(&test);
  }
}

TEST(noise_is_finite_and_precise_at_the_extreme_bits) {
  for (uint32_t bits = 0; bits < 1000; bits++) {
    assert_true(fabs(gumbel_noise(bits) + log(-log1p(-(bits + 0.5) * 0x1p-32))) < 1e-5);
    assert_true(isfinite(gumbel_noise(~bits)));
  }
}

int run_sampling_suite(backend_factory *create) {
  create_backend = create;
  const struct CMUnitTest sampling_tests[] = {
      cmocka_unit_test(frequencies_match_the_softmax),
      cmocka_unit_test(frequencies_match_with_top_k),
      cmocka_unit_test(frequencies_match_with_top_p),
      cmocka_unit_test(top_p_draws_the_noisiest_token_of_the_nucleus),
      cmocka_unit_test(frequencies_match_with_min_p),
      cmocka_unit_test(frequencies_match_with_penalties_and_every_filter),
      cmocka_unit_test(frequencies_match_under_a_mask_of_fewer_tokens_than_top_k),
      cmocka_unit_test(equal_logits_stay_together_and_greedy_takes_the_lowest_id),
      cmocka_unit_test(a_tiny_temperature_is_greedy),
      cmocka_unit_test(greedy_is_the_same_without_logprobs),
      cmocka_unit_test(a_draw_is_the_highest_noisy_logit_in_any_row),
      cmocka_unit_test(logprobs_follow_the_cap_and_ignore_the_rules),
      cmocka_unit_test(samples_are_counted),
      cmocka_unit_test(a_logit_that_is_not_finite_fails_its_row_alone),
      cmocka_unit_test(biases_and_masks_apply_to_their_own_rows),
      cmocka_unit_test(the_likeliest_tokens_are_listed_by_the_models_own_logits),
      cmocka_unit_test(noise_is_finite_and_precise_at_the_extreme_bits),
  };
  return cmocka_run_group_tests(sampling_tests, NULL, NULL);
}
