// The indexer of sparse attention: it scores each row's tokens, and keeps the best.
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/latent.h"

enum { BUNDLE_TOKENS = 64 };

static int by_position(const void *left, const void *right) {
  return ((const index_candidate *)left)->position - ((const index_candidate *)right)->position;
}

static int best_first(const void *left, const void *right) {
  float a = ((const index_candidate *)left)->score, b = ((const index_candidate *)right)->score;
  return a == b ? by_position(left, right) : a < b ? 1 : -1;
}

// Leaves the `top_k` best in order of position, and returns how many those are.
static int keep_best(index_candidate *list, int count, int top_k) {
  if (count > top_k) qsort(list, count, sizeof *list, best_first);
  count = MIN(count, top_k);
  qsort(list, count, sizeof *list, by_position);
  return count;
}

static void write_choice(const latent_layer *layer, int row, const index_candidate *best, int count,
                         chosen_tokens out) {
  const latent_spec *spec = layer->spec;
  int32_t *places = out.places + (size_t)row * spec->indexer.top_k;
  out.counts[row] = 0;
  for (int i = 0; i < count; i++) {
    if (!latent_holds(spec->rank, spec->ranks, best[i].position)) continue;
    places[out.counts[row]++] = place_of(layer, row, best[i].position);
  }
}

typedef struct {
  const latent_index_op *op;
  const kernels *kernels;
} indexing;

// Adds the terms of some heads, whose queries become the rows of a panel.
static void add_scores(const indexing *job, int row, const float *queries, index_range heads,
                       index_candidate *tokens, int count) {
  static const encoding floats = {NUMBER_F32, .code_bits = 32};
  const latent_layer *layer = &job->op->layer;
  int size = layer->spec->indexer.size, panel_rows = job->kernels->panel_rows;
  _Alignas(64) uint32_t words[ROUND_UP(size, BLOCK_COLUMNS)][panel_rows];
  memset(words, 0, sizeof words);
  for (int head = 0; head < heads.count; head++) {
    for (int i = 0; i < size; i++) {
      memcpy(&words[i][head], &queries[(heads.first + head) * size + i], sizeof(float));
    }
  }
  const float *weights = row_of(job->op->weights, row) + heads.first;
  for (int first = 0; first < count; first += BUNDLE_TOKENS) {
    int bundled = MIN(BUNDLE_TOKENS, count - first);
    const float *keys[BUNDLE_TOKENS];
    _Alignas(64) float products[BUNDLE_TOKENS * PANEL_ROW_LIMIT];
    for (int i = 0; i < bundled; i++) {
      keys[i] = entry_at(layer, place_of(layer, row, tokens[first + i].position)) +
                latent_key_size(layer->spec);
    }
    job->kernels->multiply(&(panel){&floats, size, {words[0]}}, keys, bundled, products);
    for (int i = 0; i < bundled; i++) {
      for (int head = 0; head < heads.count; head++) {
        tokens[first + i].score += weights[head] * MAX(products[i * panel_rows + head], 0);
      }
    }
  }
}

static void score_tokens(const indexing *job, int row, index_candidate *tokens, int count) {
  const latent_layer *layer = &job->op->layer;
  const indexer_spec *indexer = &layer->spec->indexer;
  float *queries =
      duplicate(row_of(job->op->queries, row), sizeof(float) * indexer->heads * indexer->size);
  latent_rotate(&layer->spec->rope, indexer->interleaved, layer->batch->tokens[row].position,
                indexer->heads, indexer->size, queries);
  for (int first = 0; first < indexer->heads; first += job->kernels->panel_rows) {
    index_range heads = {first, MIN(job->kernels->panel_rows, indexer->heads - first)};
    add_scores(job, row, queries, heads, tokens, count);
  }
  free(queries);
  // NaN can't be sorted, so it becomes -INFINITY.
  for (int i = 0; i < count; i++) tokens[i].score = fmaxf(tokens[i].score, -INFINITY);
}

static void index_row(const void *context, int row) {
  const indexing *job = context;
  const latent_index_op *op = job->op;
  int top_k = op->layer.spec->indexer.top_k, count;
  index_candidate *tokens = latent_list_held(&op->layer, row, &count);
  if (op->layer.batch->tokens[row].position >= top_k) score_tokens(job, row, tokens, count);
  count = keep_best(tokens, count, top_k);
  if (op->candidates) {
    index_candidate *out = op->candidates + (size_t)row * top_k;
    for (int i = 0; i < top_k; i++) {
      out[i] = i < count ? tokens[i] : (index_candidate){-INFINITY, NO_POSITION};
    }
  } else {
    write_choice(&op->layer, row, tokens, count, op->chosen);
  }
  free(tokens);
}

void cpu_latent_index(backend *device, const latent_index_op *op) {
  cpu_backend *self = cpu_of(device);
  team_run(self->team, op->layer.batch->token_count, index_row, &(indexing){op, self->kernels});
}

static void choose_row(const void *context, int row) {
  const latent_choose_op *op = context;
  int ranks = op->layer.spec->ranks, top_k = op->layer.spec->indexer.top_k, count = 0;
  index_candidate *all = NEW_ARRAY(index_candidate, (size_t)ranks * top_k);
  for (int rank = 0; rank < ranks; rank++) {
    const index_candidate *own =
        (const index_candidate *)((const uint8_t *)op->candidates + rank * op->rank_bytes) +
        (size_t)row * top_k;
    for (int i = 0; i < top_k && own[i].position != NO_POSITION; i++) all[count++] = own[i];
  }
  write_choice(&op->layer, row, all, keep_best(all, count, top_k), op->chosen);
  free(all);
}

void cpu_latent_choose(backend *device, const latent_choose_op *op) {
  team_run(cpu_of(device)->team, op->layer.batch->token_count, choose_row, op);
}
