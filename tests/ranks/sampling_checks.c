// Sharded sampling, against the sample operation on whole rows, which the backends' sampling
// suite holds to an oracle.
#include <math.h>

#include "base/memory.h"
#include "model/parallel/rank_comm.h"
#include "tests/backend/run_op.h"
#include "tests/ranks/checks.h"
#include "tests/support/check.h"

enum { ROWS = 96, RESULTS = ROWS * (1 + TOP_LIMIT) };

#define ANY_OF(seed, type, ...) \
  ((type[]){__VA_ARGS__}[random_below(seed, COUNT_OF(((type[]){__VA_ARGS__})))])

typedef struct {
  int vocabulary;
  int result_count;
  batch_output outputs[ROWS];
  float *sums;
  uint32_t *token_counts;
  float *biases;
  uint32_t *masks;
} problem;

typedef struct {
  step_output results[RESULTS];
} answer;

static batch_output random_output(uint64_t *seed, int row, int vocabulary) {
  batch_output output = {.slot = row, .position = row, .mask_row = row, .target = SAMPLE};
  output.sampling = (sampling){.seed = random_bits(seed), .repetition_penalty = 1.2F, 0.3F, 0.1F};
  output.sampling.temperature = ANY_OF(seed, float, 0, 0.05F, 0.7F, 1, 1, 3, 3);
  output.sampling.top_k = ANY_OF(seed, int, 0, 0, 0, 1, 5, 64, 700, 1 << 20);
  output.sampling.top_p = ANY_OF(seed, float, 1, 1, 1e-6F, 0.1F, 0.5F, 0.95F);
  output.sampling.min_p = ANY_OF(seed, float, 0, 0, 0, 0.2F, 1);
  output.top_count = ANY_OF(seed, int, 0, 0, 0, 1, TOP_LIMIT);
  output.adjustments = random_below(seed, 2) * random_below(seed, 8);
  if (row % 8 == 7) output.target = random_below(seed, vocabulary), output.adjustments = 0;
  return output;
}

// Rows are flat, peaked or full of ties. Row 0 has a NaN, row 1 an empty mask, and row 2 one token.
static problem problem_create(int vocabulary, uint64_t seed) {
  size_t count = (size_t)ROWS * vocabulary, words = MASK_WORDS(vocabulary);
  size_t all_words = ROWS * words;
  problem self = {vocabulary, .sums = NEW_ARRAY(float, count), NEW_ARRAY(uint32_t, count),
                  NEW_ARRAY(float, count), NEW_ARRAY(uint32_t, all_words)};
  for (int row = 0; row < ROWS; row++) {
    self.outputs[row] = random_output(&seed, row, vocabulary);
    self.outputs[row].result = self.result_count;
    self.result_count += 1 + self.outputs[row].top_count;
    float spread = ANY_OF(&seed, float, 0.05F, 3, 25);
    for (size_t i = (size_t)row * vocabulary; i < (size_t)(row + 1) * vocabulary; i++) {
      self.sums[i] = spread * random_float(&seed);
      if (row % 5 == 4) self.sums[i] = roundf(self.sums[i]);
      self.token_counts[i] = random_below(&seed, 2) * random_below(&seed, 8);
      self.biases[i] = random_float(&seed);
    }
  }
  for (size_t i = 3 * words; i < all_words; i++) self.masks[i] = random_bits(&seed);
  self.sums[vocabulary - 2] = NAN;
  self.masks[2 * words + words / 2] = 4;
  self.outputs[1].adjustments = self.outputs[2].adjustments = ADJUST_MASK;
  return self;
}

static sample_op place_problem(backend *device, const problem *given, index_range tokens) {
  size_t table_bytes = sizeof(float) * ROWS * given->vocabulary;
  size_t sum_count = (size_t)ROWS * tokens.count;
  float *sums = NEW_ARRAY(float, sum_count);
  for (size_t row = 0; row < ROWS; row++) {
    memcpy(sums + row * tokens.count, given->sums + row * given->vocabulary + tokens.first,
           tokens.count * sizeof *sums);
  }
  static const answer blank;
  sample_op op = {
      .rows = ROWS,
      .vocabulary = given->vocabulary,
      .logit_scale = 1.5F,
      .logit_cap = 60,
      .outputs = copy_in(device, given->outputs, sizeof given->outputs),
      .sums = copy_in(device, sums, sum_count * sizeof *sums),
      .slots = {NULL, copy_in(device, given->token_counts, table_bytes),
                copy_in(device, given->biases, table_bytes),
                copy_in(device, given->masks,
                        sizeof(uint32_t) * ROWS * MASK_WORDS(given->vocabulary))},
      .results = copy_in(device, blank.results, sizeof blank.results),
      .top_p_alone = true,
  };
  free(sums);
  return op;
}

static answer read_answer(backend *device, const sample_op *op) {
  answer found;
  copy_out(device, found.results, op->results, sizeof found.results);
  return found;
}

static void compare(const problem *given, const answer *whole, const answer *sharded) {
  assert_int_equal(sharded->results[given->outputs[0].result].token, TOKEN_FAILED);
  assert_int_equal(sharded->results[given->outputs[1].result].token, TOKEN_FAILED);
  for (const batch_output *output = given->outputs + 2; output < given->outputs + ROWS; output++) {
    for (int i = output->result; i <= output->result + output->top_count; i++) {
      step_output a = sharded->results[i], b = whole->results[i];
      if (a.token == b.token && fabsf(a.logprob - b.logprob) < 1e-4F) continue;
      const sampling *rules = &output->sampling;
      fail_msg("row %d (temperature %g, top-k %d, top-p %g, min-p %g) has %d at %g, not %d at %g",
               output->slot, rules->temperature, rules->top_k, rules->top_p, rules->min_p, a.token,
               a.logprob, b.token, b.logprob);
    }
  }
}

// Rank 0 gets only 7 tokens of the vocabulary, fewer than a row may list as its likeliest.
static void check_vocabulary(const rank_rig *rig, int vocabulary, uint64_t seed) {
  backend *device = rig->create_backend();
  int rank = rig->peers->rank, others = rig->peers->ranks - 1;
  int first = rank ? 7 + (vocabulary - 7) * (rank - 1) / others : 0;
  matrix head = {.rows = 7 + (vocabulary - 7) * rank / others - first};
  model_description model = {.vocabulary = vocabulary, .head = &head, .first_token = first};

  problem given = problem_create(vocabulary, seed);
  sample_op whole = place_problem(device, &given, (index_range){0, vocabulary});
  sample_op part = place_problem(device, &given, (index_range){first, head.rows});
  run_op(device, op_sample(whole));
  recording shared = {.others = &(rank_comm){.peers = rig->peers}};
  void *scratch;
  assert_ok(device->allocate(device, 1 << 22, &scratch));
  shared.arenas[ARENA_SCRATCH].start = (uintptr_t)scratch;
  rank_comm_sample(&(pass){&shared, .model = &model}, &part, FILTER_TOP_K | FILTER_TOP_P);
  assert_true(shared.arenas[ARENA_SCRATCH].peak_bytes <= 1 << 22);
  device->run(device, shared.ops.items, (int)shared.ops.count, NO_GRAPH);
  free(shared.ops.items);
  answer expected = read_answer(device, &whole), sharded = read_answer(device, &part);
  compare(&given, &expected, &sharded);
  free(given.sums);
  free(given.token_counts);
  free(given.biases);
  free(given.masks);
  device->destroy(device);
}

void check_sampling(const rank_rig *rig) {
  check_vocabulary(rig, 1003, rig->peers->ranks);
  check_vocabulary(rig, 20000, 100 + rig->peers->ranks);
}
