// Latent attention and its indexer, over pages that start as NaN and lie in no order. One backend
// plays every rank in turn.
#include <math.h>

#include "base/numbers.h"
#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"

// Queries are rounded to BF16 twice, and entries, weights and results once or twice.
static const tolerance ROUNDED = {1e-3F, BF16_ROUNDING};
static const tolerance ATTENDED = {0.03F, 2 * BF16_ROUNDING};
static const tolerance SCORED = {0.06F, 2 * BF16_ROUNDING};

enum { KINDS = 4, SEQUENCES = 40, LONGEST = 20480, PAGES = 701, RANK_LIMIT = 8 };

// The tokens that each sequence brings to each step: prefill, mixed steps, decode, and drafts. The
// last number stands for all further sequences. Before them the third stores a long context.
static const int STEPS[][KINDS] = {
    {1, 420, 0, 0}, {1, 1, 9, 0}, {2, 1, 0, 3}, {0, 0, 1, 0}, {0, 1, 0, 0},
    {1, 1, 1, 1},   {0, 0, 2, 0}, {1, 8, 8, 0}, {3, 3, 3, 3}, {70, 0, 0, 0},
};

typedef struct {
  const char *name;
  latent_spec shape;  // with the heads of all ranks
  int context;        // of the third sequence
  bool rotates_index;

  // Entries and absorbed queries are given in BF16, with a deviation of 1. So scores are far apart,
  // yet no rounding moves them.
  bool is_sharp;
} scene;

typedef struct {
  latent_spec spec;
  matrix *key_up, *value_up;
  operand *cache;
  chosen_tokens chosen;
} rank_state;

typedef struct {
  rig *rig;
  const scene *asked;
  rank_state ranks[RANK_LIMIT];
  int positions[SEQUENCES];
  int32_t tables[SEQUENCES][LONGEST / PAGE_TOKENS];
  int pages_taken;
  batch work;
} stage;

static void pack(stage *self, const int counts[KINDS]) {
  static const int32_t tokens[LONGEST];
  step_sequence sequences[SEQUENCES];
  step plan = {.sequences = sequences};
  for (int s = 0; s < SEQUENCES; s++) {
    int count = counts[MIN(s, KINDS - 1)], position = self->positions[s];
    if (!count) continue;
    self->positions[s] += count;
    for (int i = DIVIDE_UP(position, PAGE_TOKENS); i * PAGE_TOKENS < position + count; i++) {
      self->tables[s][i] = self->pages_taken++ * 47 % PAGES;
    }
    sequences[plan.sequence_count++] = (step_sequence){.slot = s,
                                                       .position = position,
                                                       .token_count = count,
                                                       .tokens = tokens,
                                                       .pages = {self->tables[s]}};
  }
  assert_true(self->pages_taken <= PAGES);
  runner_capacity capacity = {
      .slots = SEQUENCES, .context = LONGEST, .step_tokens = LONGEST, .pool_count = 1};
  self->work = rig_batch(self->rig, &plan, &capacity);
}

static matrix *dense(rig *self, int rows, int columns) {
  return random_matrix(
      self->made,
      &(matrix_recipe){.columns = columns, .parts = {{rows, SAMPLE_ENCODINGS[LIKE_BF16]}}});
}

// Rounding would change which tokens are the best. So unless a scene rotates, the indexer's numbers
// are small integers and nothing turns: its scores are then exact, and many are equal.
static bool is_exact(const scene *asked) {
  return asked->shape.indexer.heads && !asked->rotates_index;
}

static void make_ranks(stage *self) {
  random_weights *made = self->rig->made;
  latent_spec spec = self->asked->shape;
  float spread = is_exact(self->asked) ? 0 : 0.5F;
  spec.head_places = DIVIDE_UP(spec.heads, spec.ranks);
  spec.scale = 2.5F / sqrtf((float)(spec.plain_size + spec.rope.size));
  spec.epsilon = 1e-3F;
  spec.rope.frequencies = random_vector(made, spec.rope.size / 2, spread, spread);
  spec.rope.scale = 1 + spread / 5;
  spec.query_norm = spec.query_rank ? random_vector(made, spec.query_rank, 1, 0.3F) : NULL;
  spec.latent_norm = random_vector(made, spec.latent_size, 1, 0.3F);
  if (spec.indexer.heads) {
    spec.indexer.key_norm = random_vector(made, spec.indexer.size, 1, spread);
    spec.indexer.key_bias = random_vector(made, spec.indexer.size, 0, spread);
    spec.indexer.epsilon = spread / 100;
  }
  for (int r = 0; r < spec.ranks; r++) {
    rank_state *own = &self->ranks[r];
    own->spec = spec;
    own->spec.rank = r;
    own->spec.heads = (spec.heads + r) / spec.ranks;
    own->key_up = dense(self->rig, own->spec.heads * spec.latent_size, spec.plain_size);
    own->value_up = dense(self->rig, own->spec.heads * spec.value_size, spec.latent_size);
    size_t count = (size_t)PAGES * latent_page_slots(spec.ranks) * latent_entry_size(&spec);
    own->cache = self->asked->is_sharp ? rig_random_operands(self->rig, count)
                                       : rig_output(self->rig, count);
  }
  rig_start(self->rig);
}

static latent_layer layer_of(stage *self, int rank) {
  return (latent_layer){&self->work, &self->ranks[rank].spec, 0, self->ranks[rank].cache};
}

static column_range random_columns(stage *self, int width, float spread) {
  int stride = ROUND_UP(width, 4) + 4;
  return (column_range){rig_random_sums(self->rig, (size_t)self->work.token_count * stride, spread),
                        stride};
}

// Pairs of opposite signs, which a LayerNorm leaves as they are, or else integers.
static column_range index_columns(stage *self, int width, float spread, bool as_signs) {
  if (!is_exact(self->asked)) return random_columns(self, width, spread);
  size_t count = (size_t)self->work.token_count * width;
  float *values = random_floats(self->rig->made, count, 0.3F, 2);
  for (size_t i = 0; i < count; i++) {
    values[i] = !as_signs ? rintf(values[i]) : i % 2 ? -values[i - 1] : copysignf(1, values[i]);
  }
  return (column_range){rig_bytes(self->rig, values, count * sizeof *values), width};
}

static void store(stage *self, bool shown) {
  if (self->asked->is_sharp) return;
  const latent_spec *spec = &self->ranks->spec;
  size_t count = (size_t)self->work.token_count * spec->query_rank;
  latent_store_op op = {.low_rank = random_columns(self, spec->query_rank, 2),
                        .keys = random_columns(self, latent_key_size(spec), 2),
                        .index_key = index_columns(self, MAX(spec->indexer.size, 2), 2, true),
                        .normalized = rig_output(self->rig, count + 1)};
  for (int r = 0; r < spec->ranks; r++) {
    op.layer = layer_of(self, r);
    run_op(self->rig->device, op_latent_store(op));
  }
  if (shown && count) rig_show(self->rig, op.normalized, OPERANDS, count, ROUNDED);
}

static const batch_token *download_tokens(stage *self) {
  batch_token *tokens =
      random_weights_hold(self->rig->made, self->work.token_count, sizeof *tokens);
  copy_out(self->rig->device, tokens, self->work.tokens, self->work.token_count * sizeof *tokens);
  return tokens;
}

// Each rank has fewer tokens than it may list, so its candidates hold every score.
static void show_scores(stage *self, const index_candidate *candidates) {
  int rows = self->work.token_count, top_k = self->ranks->spec.indexer.top_k;
  size_t count = (size_t)rows * top_k;
  const batch_token *tokens = download_tokens(self);
  index_candidate *listed = random_weights_hold(self->rig->made, count, sizeof *listed);
  float *scores = random_weights_hold(self->rig->made, count, sizeof *scores);
  copy_out(self->rig->device, listed, candidates, count * sizeof *listed);
  for (size_t i = 0; i < count; i++) {
    bool counts = listed[i].position != NO_POSITION && tokens[i / top_k].position >= top_k;
    scores[i] = counts ? listed[i].score : 0;
  }
  rig_show(self->rig, rig_bytes(self->rig, scores, count * sizeof *scores), SUMS, count, SCORED);
}

static void show_chosen(stage *self, chosen_tokens chosen) {
  int rows = self->work.token_count, top_k = self->ranks->spec.indexer.top_k;
  int32_t *counts = random_weights_hold(self->rig->made, rows, sizeof *counts);
  copy_out(self->rig->device, counts, chosen.counts, rows * sizeof *counts);
  const batch_token *tokens = download_tokens(self);
  for (int row = rows - 1; row >= 0; row -= rows > 50 ? 7 : 1) {
    if (tokens[row].position < top_k) continue;
    rig_show(self->rig, chosen.counts + row, INTEGERS, 1, (tolerance){0});
    assert_int_in_range(counts[row], 0, top_k);
    if (counts[row])
      rig_show(self->rig, chosen.places + row * top_k, INTEGERS, counts[row], (tolerance){0});
  }
}

static void choose(stage *self) {
  const latent_spec *spec = &self->ranks->spec;
  const indexer_spec *indexer = &spec->indexer;
  size_t rows = self->work.token_count, count = rows * indexer->top_k;
  index_candidate *candidates = rig_output(self->rig, 2 * count * spec->ranks);
  latent_index_op op = {.context = LONGEST,
                        .queries = index_columns(self, indexer->heads * indexer->size, 1, false),
                        .weights = index_columns(self, indexer->heads, 0.1F, false)};
  for (int r = 0; r < spec->ranks; r++) {
    self->ranks[r].chosen =
        (chosen_tokens){rig_output(self->rig, count), rig_output(self->rig, rows)};
    op.layer = layer_of(self, r);
    if (spec->ranks == 1) {
      op.chosen = self->ranks[r].chosen;
    } else {
      op.candidates = candidates + r * count;
    }
    run_op(self->rig->device, op_latent_index(op));
  }
  if (!is_exact(self->asked)) {
    show_scores(self, candidates + count);
    return;
  }
  for (int r = 0; r < spec->ranks; r++) {
    latent_choose_op among = {layer_of(self, r), candidates, count * sizeof *candidates,
                              self->ranks[r].chosen};
    if (spec->ranks > 1) run_op(self->rig->device, op_latent_choose(among));
    show_chosen(self, among.chosen);
  }
}

// Each rank has `count` numbers.
static operand *absorb(stage *self, size_t count) {
  backend *device = self->rig->device;
  const latent_spec *spec = &self->ranks->spec;
  if (self->asked->is_sharp) return rig_random_operands(self->rig, spec->ranks * count);
  char *absorbed = rig_output(self->rig, spec->ranks * count);
  for (int r = 0; r < spec->ranks; r++) {
    int width = self->ranks[r].spec.heads * (spec->plain_size + spec->rope.size);
    run_op(device, op_latent_absorb((latent_absorb_op){
                       layer_of(self, r), random_columns(self, width, 0.7F), self->ranks[r].key_up,
                       (operand *)(absorbed + r * count * device->operand_bytes)}));
  }
  return (operand *)absorbed;
}

static void attend(stage *self) {
  backend *device = self->rig->device;
  const latent_spec *spec = &self->ranks->spec;
  int ranks = spec->ranks;
  size_t rows = self->work.token_count, places = rows * spec->head_places;
  size_t query_bytes = places * latent_key_size(spec) * device->operand_bytes;
  size_t part_bytes = places * latent_result_bytes(spec->latent_size, device->operand_bytes);
  operand *absorbed = absorb(self, places * latent_key_size(spec));
  char *sent = rig_output(self->rig, ranks * part_bytes / sizeof(float));
  char *received = rig_output(self->rig, ranks * part_bytes / sizeof(float) * ranks);
  for (int r = 0; r < ranks; r++) {
    run_op(device, op_latent_attend((latent_attend_op){layer_of(self, r), absorbed, query_bytes,
                                                       self->ranks[r].chosen, sent}));
    for (int to = 0; to < ranks; to++) {
      run_op(device, op_copy((copy_op){received + (to * ranks + r) * part_bytes,
                                       sent + to * part_bytes, part_bytes}));
    }
  }
  for (int r = 0; r < ranks; r++) {
    size_t count = rows * self->ranks[r].spec.heads * spec->value_size;
    latent_expand_op op = {layer_of(self, r), received + r * ranks * part_bytes,
                           self->ranks[r].value_up, rig_output(self->rig, count)};
    run_op(device, op_latent_expand(op));
    rig_show(self->rig, op.output, OPERANDS, count, ATTENDED);
  }
}

static void run_scene(rig *twin, const void *details) {
  stage *self = random_weights_hold(twin->made, 1, sizeof *self);
  self->rig = twin, self->asked = details;
  make_ranks(self);
  pack(self, (int[KINDS]){0, 0, self->asked->context});
  store(self, false);
  for (size_t i = 0; i < COUNT_OF(STEPS); i++) {
    pack(self, STEPS[i]);
    store(self, true);
    if (self->asked->shape.indexer.heads) choose(self);
    if (!self->asked->rotates_index) attend(self);
  }
}

static void twins_agree(void **state) {
  const scene *asked = *state;
  assert_twins_agree(run_scene, asked, asked->name);
}

#define FULL .latent_size = 512, .plain_size = 192, .value_size = 256, .rope = {.size = 64}
#define TINY .latent_size = 40, .plain_size = 24, .value_size = 16, .rope = {.size = 8}

static const scene SCENES[] = {
    {"GLM-4.7-Flash",
     {20, .ranks = 1, .query_rank = 768, FULL, .interleaved = true},
     .context = 6000},
    {"heads that don't divide", {20, .ranks = 8, .query_rank = 2048, FULL}, .context = 3000},
    {"tiny, on a long context", {5, .ranks = 1, TINY}, .context = 20000},
    {"many heads, and queries that grow",
     {70, .ranks = 3, .query_rank = 32, .latent_size = 136, .plain_size = 128, .value_size = 72,
      .rope = {.size = 48, .growth = 0.1F, .growth_period = 300}},
     .context = 2000},
    {"a sharp softmax", {20, .ranks = 1, FULL}, .context = 6000, .is_sharp = true},
    {"a sharp softmax on several ranks", {70, .ranks = 3, TINY}, .context = 3000, .is_sharp = true},
    {"GLM-5's indexer", {64, .ranks = 8, FULL, .indexer = {32, 128, 2048}}, .context = 20000},
    {"an indexer on one rank", {40, .ranks = 1, TINY, .indexer = {64, 128, 300}}, .context = 20000},
    {"a tiny indexer", {4, .ranks = 3, TINY, .indexer = {3, 16, 17}}, .context = 1000},
    {"an indexer that rotates halves",
     {8, .ranks = 8, FULL, .indexer = {64, 128, 200}},
     1000,
     .rotates_index = true},
    {"an indexer that rotates neighbours",
     {2, .ranks = 2, TINY, .indexer = {5, 24, 300, true}},
     500,
     .rotates_index = true},
};

int main(void) {
  struct CMUnitTest tests[COUNT_OF(SCENES)];
  for (size_t i = 0; i < COUNT_OF(SCENES); i++) {
    tests[i] =
        (struct CMUnitTest){SCENES[i].name, twins_agree, .initial_state = (void *)&SCENES[i]};
  }
  return cmocka_run_group_tests(tests, NULL, NULL);
}
