// Latent attention, a row at a time. The indexer's operations are in indexer.c.
#include "cpu/latent.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"

void latent_rotate(const rope_spec *rope, bool interleaved, int position, int heads, int stride,
                   float *values) {
  int half = rope->size / 2;
  for (int i = 0; i < half; i++) {
    float angle = (float)position * rope->frequencies->placed[i];
    float cosine = cosf(angle) * rope->scale, sine = sinf(angle) * rope->scale;
    for (size_t head = 0; head < (size_t)heads; head++) {
      float *low = values + head * stride + (interleaved ? 2 * i : i);
      float *high = low + (interleaved ? 1 : half), first = *low;
      *low = first * cosine - *high * sine;
      *high = *high * cosine + first * sine;
    }
  }
}

index_candidate *latent_list_held(const latent_layer *layer, int row, int *count) {
  const latent_spec *spec = layer->spec;
  int last = layer->batch->tokens[row].position;
  index_candidate *held = NEW_ARRAY(index_candidate, last + 1);
  *count = 0;
  for (int position = 0; position <= last; position++) {
    if (latent_holds(spec->rank, spec->ranks, position)) held[(*count)++].position = position;
  }
  return held;
}

// ---- Storing

static void store_index_key(const latent_spec *spec, const float *from, int position, float *to) {
  const indexer_spec *indexer = &spec->indexer;
  float mean = 0;
  for (int i = 0; i < indexer->size; i++) mean += from[i];
  mean /= (float)indexer->size;
  for (int i = 0; i < indexer->size; i++) to[i] = from[i] - mean;
  normalize(to, indexer->size, indexer->epsilon, indexer->key_norm, to);
  for (int i = 0; i < indexer->size; i++) to[i] += indexer->key_bias->placed[i];
  latent_rotate(&spec->rope, indexer->interleaved, position, 1, 0, to);
}

static void store_row(const void *context, int row) {
  const latent_store_op *op = context;
  const latent_spec *spec = op->layer.spec;
  if (spec->query_rank) {
    normalize(row_of(op->low_rank, row), spec->query_rank, spec->epsilon, spec->query_norm,
              (float *)op->normalized + (size_t)row * spec->query_rank);
  }
  int position = op->layer.batch->tokens[row].position;
  if (!latent_holds(spec->rank, spec->ranks, position)) return;
  float *entry = entry_at(&op->layer, place_of(&op->layer, row, position));
  memcpy(entry, row_of(op->keys, row), latent_key_size(spec) * sizeof *entry);
  normalize(entry, spec->latent_size, spec->epsilon, spec->latent_norm, entry);
  latent_rotate(&spec->rope, spec->interleaved, position, 1, 0, entry + spec->latent_size);
  if (!spec->indexer.heads) return;
  store_index_key(spec, row_of(op->index_key, row), position, entry + latent_key_size(spec));
}

void cpu_latent_store(backend *device, const latent_store_op *op) {
  team_run(cpu_of(device)->team, op->layer.batch->token_count, store_row, op);
}

// ---- Products with a matrix for each head

enum { BUNDLE_ROWS = 64 };

// Where one head's numbers of one row lie.
typedef struct {
  float *first;
  size_t row_stride;
  size_t head_stride;
} head_array;

static float *head_at(head_array array, int row, int head) {
  return array.first + row * array.row_stride + head * array.head_stride;
}

typedef struct {
  const kernels *kernels;
  const matrix *weights;  // the heads' matrices, end to end
  int heads;
  int rows;
  head_array inputs;
  head_array outputs;
} head_product;

// A panel may have rows of several heads.
static void multiply_head(const void *context, int item) {
  const head_product *job = context;
  int head = item % job->heads, first_row = item / job->heads * BUNDLE_ROWS;
  int count = MIN(BUNDLE_ROWS, job->rows - first_row);
  int size = job->weights->rows / job->heads, panel_rows = job->kernels->panel_rows;
  const float *inputs[BUNDLE_ROWS];
  for (int i = 0; i < count; i++) inputs[i] = head_at(job->inputs, first_row + i, head);
  _Alignas(64) float sums[BUNDLE_ROWS * PANEL_ROW_LIMIT];
  for (int done = 0, width; done < size; done += width) {
    int at = head * size + done, lane = at % panel_rows;
    width = MIN(panel_rows - lane, size - done);
    panel weights = placed_panel(job->weights, 0, 0, at / panel_rows);
    job->kernels->multiply(&weights, inputs, count, sums);
    for (int i = 0; i < count; i++) {
      memcpy(head_at(job->outputs, first_row + i, head) + done, sums + i * panel_rows + lane,
             width * sizeof *sums);
    }
  }
}

static void multiply_heads(cpu_backend *self, const latent_layer *layer, const matrix *weights,
                           head_array inputs, head_array outputs) {
  head_product job = {self->kernels, weights, layer->spec->heads, layer->batch->token_count,
                      inputs,        outputs};
  team_run(self->team, job.heads * DIVIDE_UP(job.rows, BUNDLE_ROWS), multiply_head, &job);
}

// ---- Absorbing

static head_array queries_of(const latent_absorb_op *op) {
  const latent_spec *spec = op->layer.spec;
  return (head_array){(float *)op->queries.first, op->queries.stride,
                      spec->plain_size + spec->rope.size};
}

static head_array absorbed_of(const latent_spec *spec, const void *first) {
  size_t size = latent_key_size(spec);
  return (head_array){(float *)first, spec->head_places * size, size};
}

static void finish_queries(const void *context, int row) {
  const latent_absorb_op *op = context;
  const latent_spec *spec = op->layer.spec;
  const rope_spec *rope = &spec->rope;
  int size = latent_key_size(spec), position = op->layer.batch->tokens[row].position;
  float *queries = head_at(absorbed_of(spec, op->absorbed), row, 0);
  for (int head = 0; head < spec->heads; head++) {
    memcpy(queries + head * size + spec->latent_size,
           head_at(queries_of(op), row, head) + spec->plain_size, rope->size * sizeof(float));
  }
  latent_rotate(rope, spec->interleaved, position, spec->heads, size, queries + spec->latent_size);
  float scale = spec->scale * query_growth(rope->growth, rope->growth_period, position);
  for (int i = 0; i < spec->head_places * size; i++) {
    queries[i] = i < spec->heads * size ? queries[i] * scale : 0;
  }
}

void cpu_latent_absorb(backend *device, const latent_absorb_op *op) {
  cpu_backend *self = cpu_of(device);
  multiply_heads(self, &op->layer, op->key_up, queries_of(op),
                 absorbed_of(op->layer.spec, op->absorbed));
  team_run(self->team, op->layer.batch->token_count, finish_queries, op);
}

// ---- Attending

// Of one rank: its heads' results, or its results for this rank's heads.
static head_array results_of(const latent_layer *layer, const void *all, int rank) {
  size_t size = latent_result_bytes(layer->spec->latent_size, sizeof(float)) / sizeof(float);
  size_t row_stride = layer->spec->head_places * size;
  return (head_array){(float *)all + row_stride * layer->batch->token_count * rank, row_stride,
                      size};
}

typedef struct {
  const latent_attend_op *op;
  const kernels *kernels;
  int groups;  // of all ranks' heads, in each row
} attention;

// The caller frees them.
static int32_t *list_places(const latent_attend_op *op, int row, int *count) {
  if (op->chosen.places) {
    size_t top_k = op->layer.spec->indexer.top_k;
    *count = op->chosen.counts[row];
    return duplicate(op->chosen.places + row * top_k, top_k * sizeof(int32_t));
  }
  index_candidate *held = latent_list_held(&op->layer, row, count);
  int32_t *places = NEW_ARRAY(int32_t, *count);
  for (int i = 0; i < *count; i++) places[i] = place_of(&op->layer, row, held[i].position);
  free(held);
  return places;
}

static void attend_group(const void *context, int item) {
  const attention *job = context;
  const latent_attend_op *op = job->op;
  const latent_spec *spec = op->layer.spec;
  int row = item / job->groups, first = item % job->groups * job->kernels->panel_rows;
  latent_group group = {
      spec, (const float *)op->layer.cache,
      .count = MIN(job->kernels->panel_rows, spec->ranks * spec->head_places - first)};
  int32_t *places = list_places(op, row, &group.place_count);
  group.places = places;
  for (int i = 0; i < group.count; i++) {
    int rank = (first + i) / spec->head_places, head = (first + i) % spec->head_places;
    const uint8_t *queries = (const uint8_t *)op->absorbed + rank * op->rank_bytes;
    group.queries[i] = head_at(absorbed_of(spec, queries), row, head);
    group.results[i] = head_at(results_of(&op->layer, op->results, rank), row, head);
  }
  job->kernels->attend_latent(&group);
  free(places);
}

void cpu_latent_attend(backend *device, const latent_attend_op *op) {
  cpu_backend *self = cpu_of(device);
  const latent_spec *spec = op->layer.spec;
  attention job = {op, self->kernels,
                   DIVIDE_UP(spec->ranks * spec->head_places, self->kernels->panel_rows)};
  team_run(self->team, op->layer.batch->token_count * job.groups, attend_group, &job);
}

// ---- Expanding

typedef struct {
  const latent_expand_op *op;
  head_array merged;  // starts as zeros
} merging;

static void merge_row(const void *context, int row) {
  const merging *job = context;
  const latent_layer *layer = &job->op->layer;
  int ranks = layer->spec->ranks, size = layer->spec->latent_size;
  for (int head = 0; head < layer->spec->heads; head++) {
    const float *results[ranks];
    float highest = -INFINITY, total = 0, *merged = head_at(job->merged, row, head);
    for (int rank = 0; rank < ranks; rank++) {
      results[rank] = head_at(results_of(layer, job->op->results, rank), row, head);
      highest = fmaxf(highest, results[rank][size]);
    }
    for (int rank = 0; rank < ranks; rank++) total += expf(results[rank][size] - highest);
    for (int rank = 0; rank < ranks; rank++) {
      float share = expf(results[rank][size] - highest) / total;
      for (int i = 0; i < size; i++) merged[i] += share * results[rank][i];
    }
  }
}

void cpu_latent_expand(backend *device, const latent_expand_op *op) {
  cpu_backend *self = cpu_of(device);
  const latent_spec *spec = op->layer.spec;
  size_t rows = op->layer.batch->token_count, heads = spec->heads;
  size_t width = heads * spec->latent_size;
  merging job = {op, {NEW_ARRAY(float, rows *width), width, spec->latent_size}};
  team_run(self->team, (int)rows, merge_row, &job);
  multiply_heads(self, &op->layer, op->value_up, job.merged,
                 (head_array){(float *)op->output, heads * spec->value_size, spec->value_size});
  free(job.merged.first);
}
