// The operations that a forward pass is made of. A pass records a list of them, and a backend runs
// it. They are coarse, so that each is one or two kernels with everything fused that can be.
//
// Pointers are to the backend's own memory. *Sums* are the FP32 outputs of products. An *operand*
// is the input of a product or a cached key or value: BF16 on a GPU, FP32 on the CPU. All arrays
// are dense and row-major.
#pragma once

#include "model/ops/attention.h"
#include "model/ops/delta_net.h"
#include "model/ops/draft.h"
#include "model/ops/gate.h"
#include "model/ops/latent.h"
#include "model/ops/routing.h"
#include "model/ops/vision.h"
#include "model/sampling/sharded.h"
#include "model/step/batch.h"

typedef struct collectives collectives;

// Gives the decode rows of a batch their tokens and positions, from their slots' cursors.
typedef struct {
  const batch *batch;
  const slot_cursor *cursors;
} prepare_op;

// hidden[t] = scale * table[id of token t - first_token], or 0 where the table has no such row
typedef struct {
  const batch *batch;
  const matrix *table;
  float scale;
  float *hidden;
  int first_token;
  bool adds;  // to what `hidden` holds
} embed_op;

// A block's output: N(sum over j of weights[row][j] * sums[row][j]).
typedef struct {
  const float *sums;     // [rows][addends][width]; NULL: no such branch
  int addends;           // 1 where `weights` is NULL
  const float *weights;  // [rows][addends]; only the last branch may have any
  const vector *norm;    // NULL: none
  bool rounded;          // `sums` holds operands; needs `weights` and LEAST_ROUNDED_ROWS rows
} add_norm_branch;

typedef struct {
  const vector *norm;  // NULL: no such output
  operand *values;
} add_norm_output;

enum { ADD_NORM_BRANCHES = 2, ADD_NORM_OUTPUTS = 3, LEAST_ROUNDED_ROWS = 256 };

// Adds blocks' outputs to the residual stream, and normalizes it for the blocks that follow:
//     hidden = (hidden + branch_scale * N_sum(sum of branches)) * scalar;  output = N(hidden)
// Without a branch `hidden` is only read.
typedef struct {
  int rows;
  int width;
  float epsilon;
  float *hidden;
  const int32_t *pick;  // NULL, or without a branch the row of `hidden` for each output row
  add_norm_branch branches[ADD_NORM_BRANCHES];
  const vector *sum_norm;  // NULL: none
  float branch_scale;
  float scalar;
  add_norm_output outputs[ADD_NORM_OUTPUTS];
} add_norm_op;

// Chooses each token's experts, best first. A non-finite score gives NaN weights, and experts that
// are still in range. An expert is named by its index in this rank's banks, or is NO_EXPERT if
// another rank holds it.
typedef struct {
  int rows;
  const routing_spec *routing;
  const float *scores;  // [rows][experts]; nothing else may read them, as they may never be written
  int32_t *experts;     // [rows][top_k]
  float *weights;       // [rows][top_k]
} route_op;

// output = W input + bias: sums [rows][matrix rows]. A product with an activation gives operands
// instead, and a gated matrix half as many.
//
// An expert bank has `routes`, a copy of the latest route operation, and an output row for each of
// a token's experts. With an activation it reads one input row for each token, and without one a
// row for each output. Rows for NO_EXPERT are left undefined.
typedef struct {
  int rows;  // tokens
  const matrix *matrix;
  const operand *input;
  void *output;
  route_op routes;  // zeroed for a plain matrix
  bool adds;        // to the sums that `output` holds; only for quantized weights
  bool rounds;      // The output is operands, not sums; only for an ungated bank of one part.
  bool squares;     // The activation of an ungated matrix of one part is `squared_relu`.
} linear_op;

static inline bool linear_activates(const linear_op *op) {
  return op->squares || op->matrix->gate.kind != GATE_NONE;
}

// The output rows for each token.
static inline int linear_fan_out(const linear_op *op) {
  return op->routes.routing ? op->routes.routing->top_k : 1;
}

// output[row] = the sum of weight * sums over a row's routes, but for those to NO_EXPERT
typedef struct {
  route_op routes;
  int width;
  const float *sums;  // [rows][top_k][width]
  float *output;
} combine_experts_op;

// Normalizes each row's queries and keys in place, over all heads. A single rank measures and
// scales in one operation. Several ranks measure, all-reduce their `mean_squares`, and then scale.
typedef struct {
  int rows;
  int width;
  const qk_norm_spec *spec;
  float epsilon;
  float *qkv;           // [rows][width]
  float *mean_squares;  // [rows][QK_PARTS]
  bool measures;        // It writes `mean_squares`.
  bool scales;          // It divides by their roots, and multiplies by the weights.
} qk_norm_op;

// Normalizes and rotates queries and keys, stores keys and values, and attends: causally, unless
// the spec is `bidirectional`. Unwritten parts of the cache may hold anything, NaN included.
typedef struct {
  const batch *batch;
  const attention_spec *spec;
  float epsilon;
  int pool;
  const float *qkv;  // [tokens][attention_input_width]
  operand *cache;    // [pages][kv_heads][key, value][PAGE_TOKENS][head_size]
  operand *output;   // [tokens][heads][head_size]
  bool fp8_cache;    // The cache holds saturated E4M3 instead, in the backend's own layout.
  bool stores_only;  // Only the cache is needed, and the output may be anything.
} attend_op;

// Runs each sequence's rows through its states (delta_net.h), which `batch_states` locates. A
// sequence that starts at position 0 reads none.
typedef struct {
  const batch *batch;
  const delta_net_spec *spec;
  float epsilon;
  const float *projections;  // [tokens][delta_input_width]
  const float *gates;        // [tokens][b, a][value_heads]
  piece_memory states;
  int first_piece;  // of the block's records, one for each value head
  operand *output;  // [tokens][value_heads][value_size]
} delta_net_op;

// Multiplies values in place by sigmoid(gates), or without `gates` each row by
// sigmoid(weights . input).
typedef struct {
  int rows;
  int width;
  operand *values;
  const float *gates;  // [rows][width]
  const vector *weights;
  const operand *input;  // [rows][weights->length]
} sigmoid_gate_op;

typedef enum { UNGATED_GELU_TANH, UNGATED_GELU } ungated_kind;

// An activation apart from its product: apply_gate(gate, sums, ups), or without `ups`
// apply_ungated(ungated, sums).
typedef struct {
  int rows;
  int width;
  const float *sums;
  operand *output;
  gating gate;
  const float *ups;  // [rows][up_stride]
  int up_stride;
  ungated_kind ungated;
} activate_op;

FORMULA float apply_ungated(ungated_kind kind, float x) {
  const gating gelu = {GATE_GELU_TANH, 0};
  if (kind == UNGATED_GELU_TANH) return apply_gate(gelu, x, 1);
  return 0.5F * x * (1 + erff(x * (float)M_SQRT1_2));
}

// to[row] = from[pick[row]]
typedef struct {
  int rows;
  size_t row_bytes;  // a multiple of 4
  void *to;
  const void *from;
  int other_rows;
  const int32_t *pick;
  bool scatters;  // to[pick[row]] = from[row] instead
} copy_rows_op;

// Runs between the product with the head's 8-bit copy and the sample. In each row of `sample.sums`,
// it recomputes with the stored head at least those sums that could decide the sample (refine.h).
// They equal the stored head's own product bit for bit.
enum { REFINE_OUTPUT_LIMIT = 8 };
typedef struct {
  sample_op sample;  // its sums are [rows][head_rows]; `can_certify` holds for each output
  const matrix *head;
  int head_rows;
  int first_token;
  const float *reaches;  // [head_rows]
  const operand *input;
  int32_t *refined_rows;  // gets the number of the head's rows that were recomputed
} refine_op;

// Ends a step: accepts each sequence's drafts while they equal its samples, and moves its cursor
// past the accepted rows (cursor.h).
typedef struct {
  const batch *batch;
  int vocabulary;
  slot_tables slots;
  step_output *results;
  float forced_gain;  // 0, or for benchmarks the mean rows to accept, whatever the drafts
} commit_op;

// The collectives of collectives.h. A backend queues them with the functions below.
typedef struct {
  collectives *peers;
  float *values;
  size_t count;
  bool as_operands;  // The values may be sent as operands. `count` is then a multiple of 4.
} all_reduce_op;

typedef struct {
  collectives *peers;
  void *all;
  size_t size_bytes;  // of one rank's part
} all_gather_op;

typedef struct {
  collectives *peers;
  const void *from;
  void *to;
  size_t size_bytes;  // of one rank's part
} all_to_all_op;

void queue_all_reduce(const all_reduce_op *op, void *queue);
void queue_operand_sum(const all_reduce_op *op, operand *values, void *queue);  // on a GPU
void queue_all_gather(const all_gather_op *op, void *queue);
void queue_all_to_all(const all_to_all_op *op, void *queue);

typedef struct {
  void *to;
  int byte;
  size_t size_bytes;
} fill_op;

typedef struct {
  void *to;
  const void *from;
  size_t size_bytes;
} copy_op;

// A kind is added here, in access.c, and as a function of each backend.
#define FOR_EACH_OP(X)                \
  X(PREPARE, prepare)                 \
  X(EMBED, embed)                     \
  X(ADD_NORM, add_norm)               \
  X(ROUTE, route)                     \
  X(LINEAR, linear)                   \
  X(COMBINE_EXPERTS, combine_experts) \
  X(QK_NORM, qk_norm)                 \
  X(ATTEND, attend)                   \
  X(LATENT_STORE, latent_store)       \
  X(LATENT_INDEX, latent_index)       \
  X(LATENT_ABSORB, latent_absorb)     \
  X(LATENT_CHOOSE, latent_choose)     \
  X(LATENT_ATTEND, latent_attend)     \
  X(LATENT_EXPAND, latent_expand)     \
  X(DELTA_NET, delta_net)             \
  X(SIGMOID_GATE, sigmoid_gate)       \
  X(ACTIVATE, activate)               \
  X(COPY_ROWS, copy_rows)             \
  FOR_EACH_FORMULA_OP(X)              \
  X(LAYER_NORM, layer_norm)           \
  X(REFINE, refine)                   \
  X(SAMPLE, sample)                   \
  X(SHARDED_SAMPLE, sharded_sample)   \
  X(COMMIT, commit)                   \
  X(LOOKUP, lookup)                   \
  X(DRAFT_ROWS, draft_rows)           \
  X(SHIFT_ROWS, shift_rows)           \
  X(GATHER, gather)                   \
  X(MIX_ROWS, mix_rows)               \
  X(FIND_FLOORS, find_floors)         \
  X(CHOOSE_DRAFT, choose_draft)       \
  X(ALL_REDUCE, all_reduce)           \
  X(ALL_GATHER, all_gather)           \
  X(ALL_TO_ALL, all_to_all)           \
  X(FILL, fill)                       \
  X(COPY, copy)

#define OP_ENUMERATOR(KIND, name) OP_##KIND,
typedef enum { FOR_EACH_OP(OP_ENUMERATOR) } op_kind;

#define OP_MEMBER(KIND, name) name##_op name;
typedef struct {
  op_kind kind;
  union {
    FOR_EACH_OP(OP_MEMBER)
  };
} any_op;

// op_linear(linear_op) and so on.
#define OP_CONSTRUCTOR(KIND, name)               \
  static inline any_op op_##name(name##_op op) { \
    any_op made = {.kind = OP_##KIND};           \
    made.name = op;                              \
    return made;                                 \
  }
FOR_EACH_OP(OP_CONSTRUCTOR)
