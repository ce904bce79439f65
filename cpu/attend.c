// Attention (attend_op) in two passes. The first stores every token's key and value, and leaves its
// rotated query where its result will go. In the second, groups of queries attend.
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"

// Queries that share a KV head are numbered token by token, then head by head.
typedef struct {
  int token;  // the first of a query block, or a decode row
  int first_query;
  int count;
  int last_token;
} query_range;

typedef struct {
  const attend_op *op;
  const kernels *kernels;
  ARRAY(query_range) ranges;
} attention;

// Normalizes and rotates one head. `turns` holds the cosines, then the sines.
static void finish_head(const attend_op *op, const float *from, const vector *norm,
                        const float *turns, float *to) {
  int half = op->spec->rope.size / 2;
  if (norm) {
    normalize(from, op->spec->head_size, op->epsilon, norm, to);
  } else {
    memcpy(to, from, op->spec->head_size * sizeof *to);
  }
#pragma omp simd
  for (int i = 0; i < half; i++) {
    float low = to[i], high = to[i + half];
    to[i] = low * turns[i] - high * turns[i + half];
    to[i + half] = high * turns[i] + low * turns[i + half];
  }
}

// A page has a row for each of a KV head's keys, and then for each of its values.
static uint8_t *cache_row(const attend_op *op, size_t page, int kv_head, int row) {
  size_t row_bytes = op->spec->head_size * (op->fp8_cache ? 1 : sizeof(float));
  return (uint8_t *)op->cache +
         ((page * op->spec->kv_heads + kv_head) * 2 * PAGE_TOKENS + row) * row_bytes;
}

static void store_row(const attend_op *op, const float *numbers, uint8_t *row) {
  if (op->fp8_cache) {
    encoding_to_e4m3(numbers, 1, op->spec->head_size, row);
  } else {
    memcpy(row, numbers, op->spec->head_size * sizeof *numbers);
  }
}

static float *output_of(const attend_op *op, size_t token, int head) {
  return (float *)op->output + (token * op->spec->heads + head) * op->spec->head_size;
}

static void prepare_token(const void *context, int index) {
  const attend_op *op = context;
  const attention_spec *spec = op->spec;
  const batch_token *token = &op->batch->tokens[index];
  int size = spec->head_size;
  float turns[size];
  const rope_spec *rope = &spec->rope;
  for (int i = 0; i < rope->size / 2; i++) {
    float angle =
        (float)rope_position(rope->axes, token, token->position, i) * rope->frequencies->placed[i];
    turns[i] = cosf(angle) * rope->scale;
    turns[i + rope->size / 2] = sinf(angle) * rope->scale;
  }

  const float *queries = op->qkv + (size_t)index * attention_input_width(spec);
  float growth = query_growth(rope->growth, rope->growth_period, token->position);
  for (int head = 0; head < spec->heads; head++) {
    float *query = output_of(op, index, head);
    finish_head(op, queries + head * size, spec->query_norm, turns, query);
    for (int i = 0; growth != 1 && i < size; i++) query[i] *= growth;
  }
  if (spec->shares_kv) return;

  const float *keys = queries + spec->heads * size;
  const float *values = spec->value_from_key ? keys : keys + spec->kv_heads * size;
  int page = op->batch->pages[token->table[op->pool] + token->position / PAGE_TOKENS];
  int slot = token->position % PAGE_TOKENS;
  for (int head = 0; head < spec->kv_heads; head++) {
    float key[size], value[size];
    finish_head(op, keys + head * size, spec->key_norm, turns, key);
    memcpy(value, values + head * size, size * sizeof *value);
    if (spec->value_norm) normalize(value, size, op->epsilon, NULL, value);
    store_row(op, key, cache_row(op, page, head, slot));
    store_row(op, value, cache_row(op, page, head, PAGE_TOKENS + slot));
  }
}

static void attend_range(const void *context, int item) {
  const attention *job = context;
  const attend_op *op = job->op;
  int sharing = op->spec->heads / op->spec->kv_heads;
  int kv_head = item / (int)job->ranges.count;
  query_range range = job->ranges.items[item % job->ranges.count];
  query_group group = {
      .spec = op->spec,
      .cache = cache_row(op, 0, kv_head, 0),
      .fp8_cache = op->fp8_cache,
      .pages = op->batch->pages,
      .table = op->batch->tokens[range.token].table[op->pool],
      .count = range.count,
  };
  bool sees_ahead = op->spec->bidirectional && op->batch->sees_ahead;
  for (int i = 0; i < range.count; i++) {
    int token = range.token + (range.first_query + i) / sharing;
    int head = kv_head * sharing + (range.first_query + i) % sharing;
    group.queries[i].position =
        op->batch->tokens[op->spec->sees_block ? range.last_token : token].position;
    group.queries[i].keys_ahead = sees_ahead ? op->batch->tokens[token].keys_ahead : 0;
    group.queries[i].head = head;
    group.queries[i].values = output_of(op, token, head);
  }
  job->kernels->attend(&group);
}

static void add_ranges(attention *job, query_block query_rows) {
  int queries = query_rows.count * job->op->spec->heads / job->op->spec->kv_heads;
  int most = job->kernels->panel_rows;
  for (int first = 0; first < queries; first += most) {
    ARRAY_PUSH(&job->ranges, (query_range){query_rows.first, first, MIN(most, queries - first),
                                           query_rows.first + query_rows.count - 1});
  }
}

void cpu_attend(backend *device, const attend_op *op) {
  cpu_backend *self = cpu_of(device);
  const batch *work = op->batch;
  team_run(self->team, work->token_count, prepare_token, op);
  if (op->stores_only) return;

  attention job = {.op = op, .kernels = self->kernels};
  for (int i = 0; i < work->decode_count; i++) add_ranges(&job, (query_block){i, 1});
  for (int i = 0; i < work->query_block_count; i++) add_ranges(&job, work->query_blocks[i]);
  team_run(self->team, (int)job.ranges.count * op->spec->kv_heads, attend_range, &job);
  free(job.ranges.items);
}
