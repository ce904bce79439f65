// A pass is one model's walk over one batch: the target's, a drafter's or an encoder's. It computes
// nothing itself. It records operations, and deals out the buffers that they use.
//
// Recording the largest step with no memory behind the buffers also tells how large they must be,
// so sizing and running can't disagree.
#pragma once

#include "base/memory.h"
#include "model/description.h"
#include "model/ops/ops.h"

typedef ARRAY(any_op) op_list;

// A bump allocator: buffers are taken one after another, and all freed together.
typedef struct {
  uintptr_t start;
  size_t used_bytes;
  size_t peak_bytes;
} arena;

typedef enum {
  ARENA_STEP,     // for the whole step: residual streams and their normalized copies
  ARENA_SUMS,     // blocks' results, end to end, so that ranks add them up in one all-reduce
  ARENA_SCRATCH,  // within blocks. The last two are given back at each add-norm.
  ARENA_COUNT,
} arena_kind;

typedef struct {
  int pool;
  size_t unit_bytes;
  void *memory;     // [pages of the pool][unit_bytes]
  int first_piece;  // A recurrent state has only this, and its pool is NO_POOL.
} placed_state;

static inline uint8_t *unit_of(const placed_state *state, int page) {
  return (uint8_t *)state->memory + page * state->unit_bytes;
}

// What the passes of a step share.
typedef struct {
  op_list ops;
  arena arenas[ARENA_COUNT];
  size_t operand_bytes;
  bool fp8_cache;
  placed_state *states;
  piece_memory pieces;
  slot_tables slots;
  step_output *results;
  const float *encoded_images;  // NULL, or the image cache
  batch output_rows;            // the target's rows that have an output, for its last blocks
  int sample_rows;              // the head runs on this many outputs at a time
  struct rank_comm *others;     // NULL unless the model is one rank's share
} recording;

// Empties the list and the arenas, for a new step.
void recording_restart(recording *self);

void *arena_take(arena *self, size_t size_bytes);

typedef struct {
  recording *shared;
  const model_description *model;
  const batch *work;
  int rows;
  float *hidden;         // [rows][model->hidden], the residual stream
  float *layer_inputs;   // NULL, or [rows][layers][size] (layer_input.h)
  chosen_tokens chosen;  // by the latest indexer, if there has been one
  operand *normalized[ADD_NORM_OUTPUTS];
  struct drafter *listener;  // NULL, or a drafter that reads `hidden` between layers
  size_t add_norm_at;        // the index of the latest add-norm in the list
} pass;

pass pass_begin(recording *shared, const model_description *model, const batch *work);

void pass_record(pass *self, any_op op);

// Records an add-norm, of which only the branches, `sum_norm`, `scalar`, `rows` and `pick` are
// read. Once it has run, the buffers of ARENA_SUMS and ARENA_SCRATCH are free again.
void pass_add_norm(pass *self, add_norm_op op);

// Returns the normalized residual stream, by making it an output of the latest add-norm.
const operand *pass_normalize(pass *self, const vector *norm);

// The same under a block's input norm, which may be a layer norm.
const operand *pass_block_input(pass *self, const layer_block *block);

void pass_layer_norm(pass *self, const float *from, const vector *weight, const vector *bias,
                     row_output to);

// A buffer that lasts until the step ends.
void *pass_take_for_step(const pass *self, size_t size_bytes);

// Buffers with one row for each row of the pass. `pass_sums` is as wide as the residual stream.
void *pass_scratch(pass *self, size_t row_bytes);
operand *pass_operands(pass *self, size_t width);
float *pass_sums(pass *self);

// Each records a product over the pass's rows. The second writes to scratch memory, and returns it.
void pass_multiply_into(pass *self, const matrix *weights, const operand *input, void *output);
void *pass_multiply(pass *self, const matrix *weights, const operand *input);

// Each records a conversion of sums into operands in scratch memory.
operand *pass_as_operands(pass *self, const float *sums, int width);
operand *pass_rms_norm(pass *self, const float *sums, int width, const vector *norm, float epsilon);
operand *pass_activate(pass *self, ungated_kind kind, const float *sums, int width);

// Records the product that ends a block.
add_norm_branch pass_project_out(pass *self, const matrix *weights, const operand *input);
