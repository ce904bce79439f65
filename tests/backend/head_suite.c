// The head's plans, on models with no layers: an embedding, a norm and a head.
#include <math.h>

#include "base/memory.h"
#include "base/metrics.h"
#include "model/run/runner.h"
#include "tests/backend/random_weights.h"
#include "tests/backend/run_op.h"
#include "tests/backend/sampling_oracle.h"
#include "tests/backend/suites.h"
#include "tests/support/check.h"

enum { VOCABULARY = 4100, STREAMS = REFINE_OUTPUT_LIMIT, STEPS_EACH = 4 };

static backend_factory *create_backend;

typedef struct {
  int hidden;
  number_type type;
  int family_size;  // rows come in families: half are equal, and half differ by a last bit or so
  bool outliers;    // a few of the input's values are far larger than the rest
  bool tied;
} head_shape;

static const head_shape PLAIN = {128, NUMBER_BF16, .family_size = 1};
static const head_shape NEAR_TIES = {96, NUMBER_BF16, .family_size = 41};

static const sampling RULES[] = {
    {0, 0, 0, 1, 0, 1, 0, 0},         // greedy
    {0, 1, 0, 1, 0, 1, 0, 0},         // temperature alone
    {0, 0.05F, 0, 1, 0, 1, 0, 0},     // so cold that near ties matter
    {0, 0.7F, 5, 0.9F, 0, 1, 0, 0},   // top-k, then top-p
    {0, 5, 3, 1, 0.5F, 1, 0, 0},      // so hot that the edge of top-k matters
    {0, 2, 0, 1, 0.4F, 1, 0, 0},      // min-p
    {0, 0, 0, 1, 0, 1.3F, -0.5F, 2},  // penalties
    {0, 1.5F, 300, 1, 0, 1, 0, 0},    // a top-k above the number of chunks of logits
    {0, 1, 0, 0.8F, 0, 1, 0, 0},      // top-p alone
    {0, 1, 0, 0.8F, 0.1F, 1, 0, 0},   // top-p and min-p, which take the stored head
};
enum { STEPS = COUNT_OF(RULES) * STEPS_EACH };

// Each row is the first of its family, with one low bit changed in every other one.
typedef struct {
  matrix_part own;
  int family_size;
  int columns;
} families;

static status read_families(const matrix_part *part, int index, int first_row, int row_count,
                            planes out) {
  const families *from = part->source;
  int founders = VOCABULARY / from->family_size;
  for (int i = 0; i < row_count; i++) {
    int row = first_row + i, place = row / founders;
    planes to = encoding_skip_rows(&part->encoding, from->columns, out, i);
    TRY(from->own.read(&from->own, index, row % founders, 1, to));
    to.bytes[PLANE_CODES][place * part->encoding.code_bits / 8] ^= place % 2;
  }
  return ok();
}

static model_description *make_model(random_weights *made, head_shape shape) {
  encoding scheme = {shape.type, shape.type == NUMBER_F32 ? 32 : 16, .group = 0};
  matrix_recipe recipe = {.columns = shape.hidden, .parts = {{VOCABULARY, scheme}}};
  model_description *model = random_weights_hold(made, 1, sizeof *model);
  *model = (model_description){
      .vocabulary = VOCABULARY,
      .hidden = shape.hidden,
      .context = STEPS,
      .epsilon = 1e-6F,
      .embedding = random_matrix(made, &recipe),
      .embedding_scale = 10,
      .final_norm = random_vector(made, shape.hidden, 0, 2),
      .logit_scale = 3,
      .logit_cap = shape.outliers ? 0 : 30,
  };
  recipe.biased = shape.outliers;
  model->head = shape.tied ? model->embedding : random_matrix(made, &recipe);
  if (shape.outliers) model->final_norm->values[3] = model->final_norm->values[40] = 100;
  families *source = random_weights_hold(made, 1, sizeof *source);
  *source = (families){model->head->parts[0], shape.family_size, shape.hidden};
  model->head->parts[0].read = read_families;
  model->head->parts[0].source = source;
  random_weights_list(made, model);
  return model;
}

// Stream 1 has biases, and stream 2 a mask that allows one token in 32.
static void set_tables(runner *model) {
  uint32_t mask[MASK_WORDS(VOCABULARY)];
  for (size_t i = 0; i < COUNT_OF(mask); i++) mask[i] = 1U << i % 32;
  runner_set_mask(model, 2, mask);
  runner_set_biases(model, 1, (token_bias[]){{7, 9}, {4099, 8}, {8, -100}}, 3);
  for (int s = 0; s < STREAMS; s++) runner_set_history(model, s, (int32_t[]){1, 2, 2}, 3, 1);
}

typedef struct {
  step_output at[STEPS][STREAMS];
} transcript;

// Steps have one stream or all. With `scores` each output is a fixed token's.
static transcript run(head_shape shape, head_plan plan, collectives *peers, bool scores) {
  backend *device = create_backend();
  random_weights *made = random_weights_create(5);
  runner_options options = {.slots = STREAMS, .step_tokens = STREAMS, .head = plan};
  runner *model;
  assert_ok(runner_create_with(device, make_model(made, shape), &(runner_parts){.peers = peers},
                               &options, &model));
  set_tables(model);
  transcript result = {0};
  uint64_t seed = 1;
  for (int position = 0; position < STEPS; position++) {
    int32_t tokens[STREAMS][2];
    step_sequence chunks[STREAMS];
    int streams = position % 2 ? STREAMS : 1;
    for (int s = 0; s < streams; s++) {
      for (int i = 0; i < 2; i++) tokens[s][i] = random_below(&seed, VOCABULARY);
      chunks[s] = (step_sequence){s,
                                  position,
                                  .token_count = 1,
                                  .tokens = tokens[s],
                                  .output_count = 1,
                                  .targets = scores ? tokens[s] + 1 : NULL,
                                  .sampling = RULES[position / STEPS_EACH],
                                  .ignores_logprob = true,
                                  .biased = s == 1,
                                  .masked = s == 2};
      chunks[s].sampling.seed = s;
    }
    const step_output *outputs;
    runner_submit(model, &(step){streams, .sequences = chunks});
    assert_ok(runner_collect(model, &outputs));
    memcpy(result.at[position], outputs, streams * sizeof *outputs);
  }
  runner_destroy(model);
  device->destroy(device);
  random_weights_destroy(made);
  return result;
}

static int tokens_changed(head_shape shape, head_plan plan, collectives *peers) {
  transcript stored = run(shape, HEAD_STORED, peers, false), other = run(shape, plan, peers, false);
  int changed = 0;
  for (int i = 0; i < STEPS * STREAMS; i++) {
    changed +=
        stored.at[i / STREAMS][i % STREAMS].token != other.at[i / STREAMS][i % STREAMS].token;
  }
  return changed;
}

static double logprob_error(head_shape shape, head_plan plan) {
  transcript stored = run(shape, HEAD_STORED, NULL, true), other = run(shape, plan, NULL, true);
  double worst = 0;
  for (int i = 0; i < STEPS * STREAMS; i++) {
    double error =
        stored.at[i / STREAMS][i % STREAMS].logprob - other.at[i / STREAMS][i % STREAMS].logprob;
    assert_false(isnan(error));
    worst = fmax(worst, fabs(error));
  }
  return worst;
}

static double counter(const char *line_start) {
  char *text = metrics_text();
  double value = strtod(strstr(text, line_start) + strlen(line_start), NULL);
  free(text);
  return value;
}

void check_refined_head(backend_factory *create, collectives *peers) {
  create_backend = create;
  assert_int_equal(tokens_changed(NEAR_TIES, HEAD_REFINED, peers), 0);
}

TEST(refined_picks_the_stored_heads_tokens_among_near_ties) {
  check_refined_head(create_backend, NULL);
  assert_true(tokens_changed(NEAR_TIES, HEAD_FP8_ROW, NULL) > 20);  // Eight bits alone do not.
}

TEST(refined_copes_with_outliers_and_each_dense_type) {
  const number_type types[] = {NUMBER_BF16, NUMBER_F16, NUMBER_F32};
  for (size_t i = 0; i < COUNT_OF(types); i++) {
    head_shape shape = {128, types[i], 10, .outliers = true};
    assert_int_equal(tokens_changed(shape, HEAD_REFINED, NULL), 0);
  }
}

TEST(refined_computes_few_rows_where_bounds_allow) {
  double rows = -counter("\nsheaf_head_refined_rows_total ");
  double steps = -counter("\nsheaf_head_refined_steps_total ");
  assert_int_equal(tokens_changed(PLAIN, HEAD_REFINED, NULL), 0);
  rows += counter("\nsheaf_head_refined_rows_total ");
  steps += counter("\nsheaf_head_refined_steps_total ");
  assert_int_equal(steps, STEPS - STEPS_EACH);
  assert_int_in_range(rows - STEPS_EACH * VOCABULARY, steps, steps * VOCABULARY / 20);
}

// One input for each of a few seeds, a head, and its exact sums.
enum { SEEDS = 2, COLUMNS = 256, INPUT_LENGTH = 16 };
typedef struct {
  backend *device;
  random_weights *made;
  refine_op op;
  float exact[SEEDS][VOCABULARY];
} refine_rig;

// Sums have a deviation near 1, and each may be scanned wrong by up to `reach`.
static refine_rig *refine_rig_create(float reach) {
  refine_rig *self = NEW(refine_rig);
  backend *device = self->device = create_backend();
  self->made = random_weights_create(9);
  matrix_recipe recipe = {.columns = COLUMNS, .parts = {{VOCABULARY, SAMPLE_ENCODINGS[LIKE_BF16]}}};
  matrix *weights = random_matrix(self->made, &recipe);
  assert_ok(backend_load(device, &weights, 1));
  char input[SEEDS * COLUMNS * sizeof(float)];
  size_t size = device->operand_bytes;  // BF16 is a float's high bytes
  for (uint64_t i = 0, seed = 3; i < SEEDS * COLUMNS; i++) {
    float value = random_below(&seed, 2) ? 1 : -1;
    memcpy(input + i * size, (char *)&value + sizeof value - size, size);
  }
  float *reaches = random_floats(self->made, VOCABULARY, reach / INPUT_LENGTH, 0);
  self->op = (refine_op){
      {SEEDS, VOCABULARY, .logit_scale = 1,
       .outputs = copy_in(device, (batch_output[SEEDS]){{.slot = 0}}, sizeof(batch_output[SEEDS])),
       .sums = copy_in(device, self->exact, sizeof self->exact),
       .results = copy_in(device, (step_output[SEEDS + 1]){{0}}, sizeof(step_output[SEEDS + 1])),
       .top_p_alone = true},
      weights,
      VOCABULARY,
      .reaches = copy_in(device, reaches, VOCABULARY * sizeof *reaches),
      .input = copy_in(device, input, sizeof input)};
  self->op.refined_rows = &self->op.sample.results[SEEDS].token;
  run_op(device,
         op_linear((linear_op){SEEDS, weights, self->op.input, .output = self->op.sample.sums}));
  copy_out(device, self->exact, self->op.sample.sums, sizeof self->exact);
  return self;
}

typedef struct {
  double rows;    // refined in a step, on average
  int fallbacks;  // steps that refined them all
} refine_cost;

// Scanned sums are off by `tilt` where the exact one is above `pivot`, and the other way below it,
// and by up to `scatter` at random. Every draw must be that of the exact sums.
static refine_cost draw_refined(refine_rig *self, sampling rules, int steps, float scatter,
                                float tilt, float pivot) {
  static const uint32_t no_counts[VOCABULARY];
  backend *device = self->device;
  const sample_op *sample = &self->op.sample;
  token_chance *chances[SEEDS];
  float scanned[SEEDS][VOCABULARY];
  uint64_t seed = 1;
  for (int row = 0; row < SEEDS; row++) {
    chances[row] = exact_chances(self->exact[row], no_counts, VOCABULARY, &rules);
    for (int i = 0; i < VOCABULARY; i++) {
      float exact = self->exact[row][i];
      scanned[row][i] = exact + (exact > pivot ? tilt : -tilt) + scatter * random_float(&seed);
    }
  }
  refine_cost cost = {0};
  for (int position = 0; position < steps; position++) {
    batch_output outputs[SEEDS];
    for (int row = 0; row < SEEDS; row++) {
      outputs[row] = (batch_output){rules, row, position, SAMPLE, .result = row};
      outputs[row].sampling.seed = row;
    }
    device->upload(device, (void *)sample->outputs, outputs, sizeof outputs);
    device->upload(device, sample->sums, scanned, sizeof scanned);
    run_op(device, op_refine(self->op));
    run_op(device, op_sample(*sample));
    step_output results[SEEDS + 1];
    copy_out(device, results, sample->results, sizeof results);
    for (int row = 0; row < SEEDS; row++) {
      assert_int_equal(results[row].token, exact_draw(chances[row], VOCABULARY, row, position));
    }
    cost.rows += (double)results[SEEDS].token / steps;
    cost.fallbacks += results[SEEDS].token == VOCABULARY;
  }
  for (int row = 0; row < SEEDS; row++) free(chances[row]);
  return cost;
}

static void refine_rig_destroy(refine_rig *self) {
  self->device->destroy(self->device);
  random_weights_destroy(self->made);
  free(self);
}

TEST(top_p_alone_refines_few_rows_where_the_scan_errs_as_usual) {
  refine_rig *test = refine_rig_create(0.2F);
  const float shares[] = {0.5F, 0.9F};
  for (size_t i = 0; i < COUNT_OF(shares); i++) {
    sampling rules = {0, 0.3F, 0, shares[i], .repetition_penalty = 1};
    refine_cost cost = draw_refined(test, rules, 100, 0.01F, 0, 0);
    assert_true(cost.rows < VOCABULARY / 5.0 && cost.fallbacks < 10);
  }
  refine_rig_destroy(test);
}

// Errors that fill the bounds and all pull one way mislead the forecast, which the proof must
// catch.
TEST(top_p_alone_draws_the_exact_token_however_the_scan_errs) {
  enum { DRAWS = 40 };
  refine_rig *test = refine_rig_create(0.2F);
  for (int i = 0; i < 12; i++) {
    sampling rules = {0, 0.4F, 0, i % 2 ? 0.7F : 0.3F, .repetition_penalty = 1};
    const float tilts[] = {0.199F, -0.199F, 0};
    float tilt = tilts[i / 2 % 3];
    refine_cost cost =
        draw_refined(test, rules, DRAWS, 0.199F - fabsf(tilt), tilt, i < 6 ? 1.5F : 2.5F);
    assert_int_in_range(cost.fallbacks, 1, DRAWS - 1);
  }
  refine_rig_destroy(test);
}

TEST(refined_reports_the_stored_heads_logprobs) {
  assert_true(logprob_error(PLAIN, HEAD_REFINED) == 0);
}

// E4M3 rounds a weight by about 2.7%, and logits have a deviation near 3.5.
TEST(fp8_plans_are_near_and_the_residual_is_nearer) {
  head_shape shape = {192, NUMBER_BF16, 1, .tied = true};
  double by_row = logprob_error(shape, HEAD_FP8_ROW);
  assert_true(by_row > 0.05 && by_row < 0.8);
  assert_true(logprob_error(shape, HEAD_FP8_BLOCK) < 0.8);
  assert_true(logprob_error(shape, HEAD_FP8_RESIDUAL) < by_row / 4);
}

TEST(a_quantized_head_has_no_other_plan) {
  backend *device = create_backend();
  random_weights *made = random_weights_create(5);
  model_description *model = make_model(made, PLAIN);
  model->head->parts[0].encoding = SAMPLE_ENCODINGS[LIKE_Q8_0];
  runner *refused;
  runner_options options = {.slots = 1, .head = HEAD_REFINED};
  assert_status(runner_create(device, model, &options, &refused), STATUS_INVALID_ARGUMENT,
                "auto or stored");
  device->destroy(device);
  random_weights_destroy(made);
}

int run_head_suite(backend_factory *create) {
  create_backend = create;
  const struct CMUnitTest head_tests[] = {
      cmocka_unit_test(refined_picks_the_stored_heads_tokens_among_near_ties),
      cmocka_unit_test(refined_copes_with_outliers_and_each_dense_type),
      cmocka_unit_test(refined_computes_few_rows_where_bounds_allow),
      cmocka_unit_test(top_p_alone_refines_few_rows_where_the_scan_errs_as_usual),
      cmocka_unit_test(top_p_alone_draws_the_exact_token_however_the_scan_errs),
      cmocka_unit_test(refined_reports_the_stored_heads_logprobs),
      cmocka_unit_test(fp8_plans_are_near_and_the_residual_is_nearer),
      cmocka_unit_test(a_quantized_head_has_no_other_plan),
  };
  return cmocka_run_group_tests(head_tests, NULL, NULL);
}
