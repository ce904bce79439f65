// The gated delta net, token by token. A task is one value head of one sequence, and works on a
// copy of its record. Every token takes the same arithmetic, however its sequence is cut into
// steps.
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"

typedef struct {
  const delta_net_op *op;
  const kernels *kernels;
} delta_job;

typedef struct {
  const delta_net_op *op;
  const kernels *kernels;
  const batch_sequence *sequence;
  int head;
  delta_record layout;
  float *state;
  float *window;  // the projections of the history, and of the tokens after it
  int32_t position;
} head_task;

// Copies `count` floats between the host and a record, from its float `at` on.
static void transfer(const head_task *self, int table, int at, void *host, int count, bool stores) {
  const delta_net_op *op = self->op;
  for (float *own = host; count > 0;) {
    int piece = op->first_piece + self->head * self->layout.pieces + at / PIECE_FLOATS;
    int run = MIN(count, PIECE_FLOATS - at % PIECE_FLOATS);
    float *stored = piece_at(&op->states, op->batch->pages + table, piece) + at % PIECE_FLOATS;
    memcpy(stores ? stored : own, stores ? own : stored, run * sizeof(float));
    at += run, own += run, count -= run;
  }
}

static void transfer_state(head_task *self, int table, bool stores) {
  const delta_record *at = &self->layout;
  transfer(self, table, at->state_at, self->state, at->state_floats, stores);
  transfer(self, table, 0, self->window, DELTA_HISTORY * at->token_floats, stores);
  transfer(self, table, at->position_at, &self->position, 1, stores);
}

static float *next_token(const head_task *self) {
  return self->window + DELTA_HISTORY * self->layout.token_floats;
}

// Copies between `next_token` and token `index` of those that a record keeps after its state.
static void transfer_token(const head_task *self, int table, int index, bool stores) {
  int floats = self->layout.token_floats;
  transfer(self, table, (DELTA_HISTORY + index) * floats, next_token(self), floats, stores);
}

static float silu(float x) {
  return x * sigmoid_of(x);
}

static void set_length(float *values, int count, float length) {
  float squares = 0;
  for (int i = 0; i < count; i++) squares += values[i] * values[i];
  float factor = length / sqrtf(squares + DELTA_LENGTH_EPSILON);
  for (int i = 0; i < count; i++) values[i] *= factor;
}

// Moves the state and the window past `next_token`.
static void advance(head_task *self, float *out) {
  const delta_net_spec *spec = self->op->spec;
  int channels = self->layout.channels, floats = self->layout.token_floats;
  const float *taps = spec->convolution->placed + self->head * (CONVOLUTION_TAPS + 1) * channels;
  float mixed[channels];
  for (int i = 0; i < channels; i++) {
    float sum = taps[CONVOLUTION_TAPS * channels + i];
    for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) {
      sum += taps[tap * channels + i] * self->window[tap * floats + i];
    }
    mixed[i] = silu(sum);
  }
  float *query = mixed, *key = query + spec->key_size, *value = key + spec->key_size;
  if (!spec->mamba) {
    set_length(query, spec->key_size, 1 / sqrtf((float)spec->key_size));
    set_length(key, spec->key_size, 1);
  }
  const float *gates = next_token(self) + channels;
  float time_step = softplus(gates[1] + spec->decay_bias->placed[self->head]);
  self->kernels->delta_rule(
      &(delta_token){spec->key_size, spec->value_size, query, key, value,
                     expf(spec->decay_rate->placed[self->head] * time_step),
                     spec->mamba ? time_step : sigmoid_of(gates[0]), !spec->mamba},
      self->state, out);
  for (int v = 0; spec->skip && v < spec->value_size; v++)
    out[v] += spec->skip->placed[self->head] * value[v];
  memmove(self->window, self->window + floats, DELTA_HISTORY * floats * sizeof(float));
  self->position++;
}

static void take_snapshot(head_task *self) {
  int table = snapshot_at(&self->sequence->states, self->position);
  if (table != NO_TABLE) transfer_state(self, table, true);
}

// Replays the record's tokens up to the first row. A state that can't reach it becomes NaN.
static void catch_up(head_task *self, int start) {
  int from = self->sequence->states.from;
  if (start > 0) transfer_state(self, from, false);
  int behind = start - self->position;
  if (behind < 0 || behind > DECODE_ROW_LIMIT)
    self->state[0] = NAN, self->position = start, behind = 0;
  float unused[self->op->spec->value_size];
  for (int i = 0; i < behind; i++) {
    transfer_token(self, from, i, false);
    advance(self, unused);
    take_snapshot(self);
  }
}

static void gather_token(const head_task *self, const float *projections, const float *gates,
                         delta_columns at) {
  const delta_net_spec *spec = self->op->spec;
  float *to = next_token(self);
  memcpy(to, projections + at.query, 2 * spec->key_size * sizeof *to);
  memcpy(to + 2 * spec->key_size, projections + at.value, spec->value_size * sizeof *to);
  to[self->layout.channels] = gates[self->head];
  to[self->layout.channels + 1] = gates[spec->value_heads + self->head];
}

static void run_head(const void *context, int item) {
  const delta_job *job = context;
  const delta_net_op *op = job->op;
  const delta_net_spec *spec = op->spec;
  const batch_sequence *own = &op->batch->sequences[item / spec->value_heads];
  delta_record layout = delta_record_of(spec->key_size, spec->value_size);
  float *copy = NEW_ARRAY(float, layout.state_floats + CONVOLUTION_TAPS * layout.token_floats);
  head_task self = {op,
                    job->kernels,
                    own,
                    item % spec->value_heads,
                    layout,
                    copy,
                    .window = copy + layout.state_floats};
  catch_up(&self, op->batch->tokens[own->first_row].position);

  bool defers = own->row_count <= DECODE_ROW_LIMIT;
  if (defers) transfer_state(&self, own->states.to, true);
  delta_columns at = delta_columns_of(spec, self.head);
  for (int i = 0; i < own->row_count; i++) {
    size_t row = own->first_row + i;
    const float *projections = op->projections + row * delta_input_width(spec);
    float *out = (float *)op->output + row * spec->value_heads * spec->value_size + at.output;
    gather_token(&self, projections, op->gates + 2 * row * spec->value_heads, at);
    if (defers) transfer_token(&self, own->states.to, i, true);
    advance(&self, out);
    if (!defers) take_snapshot(&self);
  }
  if (!defers) transfer_state(&self, own->states.to, true);
  free(copy);
}

// Step 4 of delta_net.h, the norm and the gate, for one key head of one row.
static void finish_results(const void *context, int item) {
  const delta_net_op *op = context;
  const delta_net_spec *spec = op->spec;
  size_t row = item / spec->key_heads;
  int group = delta_group(spec), first = item % spec->key_heads * group;
  int heads_at_once = spec->mamba ? group : 1, count = heads_at_once * spec->value_size;
  for (int head = first; head < first + group; head += heads_at_once) {
    delta_columns at = delta_columns_of(spec, head);
    const float *z = op->projections + row * delta_input_width(spec) + at.gate;
    float *out = (float *)op->output + row * spec->value_heads * spec->value_size + at.output;
    vector norm = {.placed = spec->norm->placed + head * spec->value_size};
    if (!spec->mamba) normalize(out, count, op->epsilon, &norm, out);
    for (int v = 0; v < count; v++) out[v] *= silu(z[v]);
    if (spec->mamba) normalize(out, count, op->epsilon, &norm, out);
  }
}

void cpu_delta_net(backend *device, const delta_net_op *op) {
  cpu_backend *self = cpu_of(device);
  team_run(self->team, op->batch->sequence_count * op->spec->value_heads, run_head,
           &(delta_job){op, self->kernels});
  team_run(self->team, op->batch->token_count * op->spec->key_heads, finish_results, op);
}
