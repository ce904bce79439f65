// Latent attention. The indexer's operations are in indexer.c.
#include "cpu/latent.h"

#include <float.h>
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

static size_t result_size(const latent_spec *spec) {
  return latent_result_bytes(spec->latent_size, sizeof(float)) / sizeof(float);
}

// Of one rank: its heads' results, or its results for this rank's heads.
static head_array results_of(const latent_layer *layer, const void *all, int rank) {
  size_t size = result_size(layer->spec), row_stride = layer->spec->head_places * size;
  return (head_array){(float *)all + row_stride * layer->batch->token_count * rank, row_stride,
                      size};
}

// Merges a head's results over parts of its context, which lie `stride` apart. Each is `size`
// values and then their log-sum-exp.
static void merge_results(const float *first, size_t stride, int count, int size, float *merged) {
  float highest = -FLT_MAX, total = 0;
  for (int i = 0; i < count; i++) highest = fmaxf(highest, first[i * stride + size]);
  for (int i = 0; i < count; i++) total += expf(first[i * stride + size] - highest);
  memset(merged, 0, size * sizeof *merged);
  for (int i = 0; i < count && total != 0; i++) {
    const float *part = first + i * stride;
    float share = expf(part[size] - highest) / total;
#pragma omp simd
    for (int d = 0; d < size; d++) merged[d] += share * part[d];
  }
  merged[size] = highest + logf(total);
}

// A row's entries are cut into spans, so that a lone row keeps all threads busy. The cuts depend on
// the row alone, and so do its bits. Rows go in waves of about WAVE_SPANS, which bounds the memory.
enum { SPAN_ENTRIES = 512, WAVE_SPANS = 128 };

typedef struct {
  int row;
  int32_t *places;
  int count;
  int first_span;
  int span_count;
} row_entries;

typedef struct {
  const latent_attend_op *op;
  const kernels *kernels;
  int heads;   // of all ranks
  int groups;  // of those
  int row_count;
  row_entries rows[WAVE_SPANS];
  head_array partials;  // with a row for each span
} wave;

// The caller frees the places.
static row_entries list_entries(const latent_attend_op *op, int row, int first_span) {
  row_entries own = {row, .first_span = first_span};
  if (op->chosen.places) {
    own.count = op->chosen.counts[row];
    own.places = duplicate(op->chosen.places + (size_t)row * op->layer.spec->indexer.top_k,
                           own.count * sizeof(int32_t));
  } else {
    index_candidate *held = latent_list_held(&op->layer, row, &own.count);
    own.places = NEW_ARRAY(int32_t, own.count);
    for (int i = 0; i < own.count; i++) own.places[i] = place_of(&op->layer, row, held[i].position);
    free(held);
  }
  own.span_count = MAX(DIVIDE_UP(own.count, SPAN_ENTRIES), 1);
  return own;
}

static void attend_span(const void *context, int item) {
  const wave *job = context;
  const latent_attend_op *op = job->op;
  const latent_spec *spec = op->layer.spec;
  int span = item / job->groups, first_head = item % job->groups * job->kernels->panel_rows;
  const row_entries *own = job->rows;
  while (span >= own->first_span + own->span_count) own++;
  int first = (span - own->first_span) * SPAN_ENTRIES;
  latent_group group = {spec, (const float *)op->layer.cache, own->places + first,
                        MIN(SPAN_ENTRIES, own->count - first),
                        .count = MIN(job->kernels->panel_rows, job->heads - first_head)};
  for (int i = 0, head = first_head; i < group.count; i++, head++) {
    const uint8_t *queries =
        (const uint8_t *)op->absorbed + head / spec->head_places * op->rank_bytes;
    group.queries[i] = head_at(absorbed_of(spec, queries), own->row, head % spec->head_places);
    group.results[i] = head_at(job->partials, span, head);
  }
  job->kernels->attend_latent(&group);
}

static void merge_spans(const void *context, int item) {
  const wave *job = context;
  const latent_layer *layer = &job->op->layer;
  const row_entries *own = &job->rows[item / job->heads];
  int head = item % job->heads, places = layer->spec->head_places;
  head_array results = results_of(layer, job->op->results, head / places);
  merge_results(head_at(job->partials, own->first_span, head), job->partials.row_stride,
                own->span_count, layer->spec->latent_size,
                head_at(results, own->row, head % places));
}

void cpu_latent_attend(backend *device, const latent_attend_op *op) {
  cpu_backend *self = cpu_of(device);
  const latent_spec *spec = op->layer.spec;
  int heads = spec->ranks * spec->head_places, rows = op->layer.batch->token_count;
  size_t size = result_size(spec);
  for (int row = 0; row < rows;) {
    wave job = {op, self->kernels, heads, .groups = DIVIDE_UP(heads, self->kernels->panel_rows)};
    int spans = 0;
    for (; row < rows && spans < WAVE_SPANS; row++) {
      job.rows[job.row_count] = list_entries(op, row, spans);
      spans += job.rows[job.row_count++].span_count;
    }
    job.partials = (head_array){NEW_ARRAY(float, size * heads * spans), size * heads, size};
    team_run(self->team, spans * job.groups, attend_span, &job);
    team_run(self->team, job.row_count * heads, merge_spans, &job);
    free(job.partials.first);
    for (int i = 0; i < job.row_count; i++) free(job.rows[i].places);
  }
}

// ---- Expanding

typedef struct {
  const latent_expand_op *op;
  head_array merged;
} merging;

static void merge_ranks(const void *context, int row) {
  const merging *job = context;
  const latent_layer *layer = &job->op->layer;
  head_array first = results_of(layer, job->op->results, 0);
  for (int head = 0; head < layer->spec->heads; head++) {
    merge_results(head_at(first, row, head), first.row_stride * layer->batch->token_count,
                  layer->spec->ranks, layer->spec->latent_size, head_at(job->merged, row, head));
  }
}

void cpu_latent_expand(backend *device, const latent_expand_op *op) {
  cpu_backend *self = cpu_of(device);
  const latent_spec *spec = op->layer.spec;
  size_t rows = op->layer.batch->token_count, heads = spec->heads;
  size_t width = heads * result_size(spec);
  merging job = {op, {NEW_ARRAY(float, rows *width), width, result_size(spec)}};
  team_run(self->team, (int)rows, merge_ranks, &job);
  multiply_heads(self, &op->layer, op->value_up, job.merged,
                 (head_array){(float *)op->output, heads * spec->value_size, spec->value_size});
  free(job.merged.first);
}
