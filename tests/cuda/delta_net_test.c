// The gated delta net and Mamba-2, over pages that start as NaN and lie in no order, and the
// elementwise operations of their families.
#include <math.h>

#include "base/numbers.h"
#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

// Results are within about 6. Chunks round every factor to BF16, and short steps only o and the
// result.
static const tolerance CHUNKED = {0.04F, 4 * BF16_ROUNDING}, STEPPED = {5e-3F, 3 * BF16_ROUNDING};

enum { SIZE = 128, FIRST_PIECE = 7, SEQUENCES = 4, STEP_TOKENS = 1000, CONTEXT = 2048 };

// Sequence s takes a snapshot at each of these positions, and in a last step other sequences resume
// from those that it has passed.
enum { SNAPSHOTS = 2, TABLES = 1 + 2 * SNAPSHOTS };
static const int SNAPSHOT_AT[SEQUENCES][SNAPSHOTS] = {{32, 64}, {32, 96}, {32, 448}, {64, 800}};

// A sequence's rows in a step, and how many of them are then rejected.
typedef struct {
  int rows;
  int rejected;
} part;

static const part LONG_STEPS[][SEQUENCES] = {
    {{1, 0}, {31, 0}, {9, 0}, {800, 0}}, {{29, 0}, {65, 0}, {2, 1}, {1, 0}},
    {{4, 1}, {1, 1}, {450, 0}, {0, 0}},  {{40, 0}, {8, 0}, {1, 0}, {17, 0}},
    {{1, 0}, {1, 0}, {1, 0}, {1, 0}},
};
static const part SHORT_STEPS[][SEQUENCES] = {
    {{8, 0}, {1, 0}, {2, 2}, {0, 0}}, {{8, 0}, {1, 0}, {3, 0}, {1, 0}},
    {{8, 0}, {1, 1}, {8, 5}, {1, 0}}, {{7, 0}, {1, 0}, {1, 0}, {0, 0}},
    {{8, 3}, {2, 0}, {4, 4}, {1, 0}}, {{8, 0}, {1, 0}, {1, 0}, {1, 0}},
};

typedef struct {
  const char *name;
  delta_net_spec shape;
  bool chunked;
  int resumed_rows;
} scene;

typedef struct {
  rig *rig;
  const scene *asked;
  runner_capacity capacity;
  delta_net_op op;
  int32_t *tables[SEQUENCES][TABLES];  // its own, its snapshots, and those that resume from them
  int positions[SEQUENCES];
} world;

static void run_step(world *self, const step *plan) {
  rig *on = self->rig;
  batch work = rig_batch(on, plan, &self->capacity);
  delta_net_op op = self->op;
  size_t rows = work.token_count, heads = op.spec->value_heads;
  op.batch = &work;
  op.projections = rig_random_sums(on, rows * delta_input_width(op.spec), 2);
  op.gates = rig_random_sums(on, rows * 2 * heads, 3);
  op.output = rig_output(on, rows * heads * op.spec->value_size);
  run_op(on->device, op_delta_net(op));
  rig_show(on, op.output, OPERANDS, rows * heads * op.spec->value_size,
           self->asked->chunked ? CHUNKED : STEPPED);
}

static step_sequence rows_of(int slot, int position, int count, step_states states) {
  static const int32_t tokens[STEP_TOKENS];
  return (step_sequence){slot, position, .token_count = count, .tokens = tokens, .states = states};
}

static void run_parts(world *self, const part *parts) {
  step_sequence sequences[SEQUENCES];
  step plan = {.sequences = sequences};
  for (int s = 0; s < SEQUENCES; s++) {
    if (!parts[s].rows) continue;
    int32_t *const *own = self->tables[s];
    sequences[plan.sequence_count++] =
        rows_of(s, self->positions[s], parts[s].rows,
                (step_states){own[0], own[0], SNAPSHOTS, SNAPSHOT_AT[s], own + 1});
    self->positions[s] += parts[s].rows - parts[s].rejected;
  }
  run_step(self, &plan);
}

static void resume_from_snapshots(world *self) {
  step_sequence sequences[SEQUENCES * SNAPSHOTS];
  step plan = {.sequences = sequences};
  for (int i = 0; i < SEQUENCES * SNAPSHOTS; i++) {
    int s = i / SNAPSHOTS, which = i % SNAPSHOTS, position = SNAPSHOT_AT[s][which];
    if (position + DECODE_ROW_LIMIT > self->positions[s]) continue;
    int32_t *const *own = self->tables[s] + 1 + which;
    sequences[plan.sequence_count++] = rows_of(i, position, self->asked->resumed_rows,
                                               (step_states){own[0], .to = own[SNAPSHOTS]});
  }
  run_step(self, &plan);
}

// Pages of three layers, with units that no record is a multiple of.
static void lay_out_states(world *self) {
  piece_memory *states = &self->op.states;
  *states = (piece_memory){.unit_bytes = 20 * PIECE_BYTES, .unit_pieces = 20, .layers = 3};
  int pieces = FIRST_PIECE +
               self->op.spec->value_heads * delta_record_of(SIZE, self->op.spec->value_size).pieces;
  int each = self->capacity.state_pages = DIVIDE_UP(pieces, 3 * 20);
  int pages = each * SEQUENCES * TABLES;
  states->layer_bytes = (size_t)pages * states->unit_bytes;
  states->start = rig_output(self->rig, 3 * states->layer_bytes / sizeof(float));
  for (int i = 0; i < SEQUENCES * TABLES; i++) {
    int32_t *table = random_weights_hold(self->rig->made, each, sizeof *table);
    for (int j = 0; j < each; j++) table[j] = (each - 1 - j) * SEQUENCES * TABLES + i;
    self->tables[i / TABLES][i % TABLES] = table;
  }
}

static void delta_net(rig *on, const void *details) {
  const scene *asked = details;
  delta_net_spec spec = asked->shape;
  spec.key_size = SIZE;
  if (!spec.mamba) spec.value_size = SIZE;
  int head_floats = (CONVOLUTION_TAPS + 1) * 3 * SIZE;
  spec.convolution = random_vector(on->made, spec.value_heads * head_floats, 0, 1);
  for (int i = 0; i < spec.convolution->length; i++) {  // A key head has one set of taps.
    float *taps = spec.convolution->values;
    int member = i / head_floats % delta_group(&spec);
    if (i % (3 * SIZE) < 2 * SIZE) taps[i] = taps[i - member * head_floats];
    if (!spec.mamba && i % head_floats >= CONVOLUTION_TAPS * 3 * SIZE) taps[i] = 0;
  }
  if (spec.mamba) spec.skip = random_vector(on->made, spec.value_heads, 20, 20);
  spec.decay_rate = random_vector(on->made, spec.value_heads, 0, 0);
  for (int i = 0; i < spec.value_heads; i++) spec.decay_rate->values[i] = -8 * powf(0.05F, i % 4);
  spec.decay_bias = random_vector(on->made, spec.value_heads, 0, 1);
  spec.norm = random_vector(on->made, spec.value_heads * spec.value_size, 0.5F, 0.2F);
  rig_start(on);
  world self = {
      on,
      asked,
      {.slots = SEQUENCES * SNAPSHOTS, .context = CONTEXT, .step_tokens = STEP_TOKENS},
      .op = {.spec = &spec, .epsilon = 1e-5F, .first_piece = FIRST_PIECE},
  };
  lay_out_states(&self);
  size_t steps = asked->chunked ? COUNT_OF(LONG_STEPS) : COUNT_OF(SHORT_STEPS);
  for (size_t i = 0; i < steps; i++)
    run_parts(&self, (asked->chunked ? LONG_STEPS : SHORT_STEPS)[i]);
  resume_from_snapshots(&self);
}

static void twins_agree(void **state) {
  const scene *asked = *state;
  assert_twins_agree(delta_net, asked, asked->name);
}

static void gate(rig *on, const void *details) {
  const int rows = 5, width = ((const int *)details)[0], input_width = ((const int *)details)[1];
  sigmoid_gate_op op = {rows, width, .weights = NULL};
  if (input_width) op.weights = random_vector(on->made, input_width, 0, 0.1F);
  rig_start(on);
  op.values = rig_random_operands(on, rows * width);
  if (input_width) {
    op.input = rig_random_operands(on, rows * input_width);
  } else {
    op.gates = rig_random_sums(on, rows * width, 5);
  }
  run_op(on->device, op_sigmoid_gate(op));
  rig_show(on, op.values, OPERANDS, rows * width, (tolerance){1e-5F, BF16_ROUNDING});
}

TEST(sigmoid_gates_agree) {
  static const int widths[][2] = {{4096, 0}, {1032, 0}, {512, 2048}, {24, 96}, {1032, 3080}};
  for (size_t i = 0; i < COUNT_OF(widths); i++) assert_twins_agree(gate, widths[i], "gate");
}

static void activate_and_copy(rig *on, const void *details) {
  enum { ROWS = 5, STRIDE = 2000 };
  static const int32_t picked[] = {4, 0, 3};
  int width = *(const int *)details;
  rig_start(on);
  const float *sums = rig_random_sums(on, ROWS * width, 4);
  activate_op op = {ROWS,
                    width,
                    sums,
                    rig_output(on, ROWS * width),
                    {.kind = GATE_GELU_TANH},
                    .up_stride = STRIDE};
  for (int gated = 0; gated < 2; gated++) {
    if (gated) op.ups = rig_random_sums(on, ROWS * STRIDE, 2) + 8;
    run_op(on->device, op_activate(op));
    rig_show(on, op.output, OPERANDS, ROWS * width, (tolerance){1e-5F, BF16_ROUNDING});
  }
  const int32_t *pick = rig_bytes(on, picked, sizeof picked);
  for (int way = 0; way < 4; way++) {  // picking and scattering, aligned or not
    float *to = rig_output(on, ROWS * width);
    run_op(on->device,
           op_copy_rows((copy_rows_op){COUNT_OF(picked), sizeof(float) * (width - way / 2), to,
                                       sums, ROWS, pick, .scatters = way % 2}));
    rig_show(on, to, SUMS, ROWS * width, (tolerance){0});
  }
}

TEST(activations_and_copies_agree) {
  static const int widths[] = {64, 1856};
  for (size_t i = 0; i < COUNT_OF(widths); i++)
    assert_twins_agree(activate_and_copy, &widths[i], "rows");
}

static const scene SCENES[] = {
    {"short steps", {2, .value_heads = 4}, false, 3},
    {"short steps, more blocks than a card holds", {16, .value_heads = 112}, false, 1},
    {"chunks", {2, .value_heads = 4}, true, 1},
    {"Mamba, short steps", {2, 4, .value_size = 64, .mamba = true}, false, 3},
    {"Mamba, chunks", {2, 6, .value_size = 80, .mamba = true}, true, 35},
    {"chunks, tiled", {2, 6, .tiled_output = true}, true, 35},
    {"chunks, many value heads to a key head", {1, .value_heads = 9}, true, 9},
};

int main(void) {
  struct CMUnitTest tests[COUNT_OF(SCENES) + 2] = {cmocka_unit_test(sigmoid_gates_agree),
                                                   cmocka_unit_test(activations_and_copies_agree)};
  for (size_t i = 0; i < COUNT_OF(SCENES); i++) {
    tests[i + 2] =
        (struct CMUnitTest){SCENES[i].name, twins_agree, .initial_state = (void *)&SCENES[i]};
  }
  return cmocka_run_group_tests(tests, NULL, NULL);
}
