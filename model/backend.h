// What the forward pass needs of a device: memory, a queue, and a few coarse operations.
//
// One thread drives a backend. Operations join its queue in order and may run later; the first
// that fails is reported by `wait`. Their pointers are to the backend's own memory.
//
// Sums are FP32. An operand, the input of a matrix or a cached key or value, has the backend's own
// float type. All arrays are dense and row-major.
#pragma once

#include <stddef.h>

#include "base/status.h"
#include "model/description.h"
#include "model/step/batch.h"

typedef struct operand operand;

// hidden[t] = scale * table[id of token t - first_token], or 0 where the table has no such row
typedef struct {
  const batch *batch;
  const matrix *table;
  float scale;
  const int32_t *last_sampled;  // [slots]
  float *hidden;
  int first_token;
  bool adds;  // to what `hidden` holds
} embed_op;

// A block's output: N(sum over j of weights[row][j] * sums[row][j]).
typedef struct {
  const float *sums;     // [rows][addends][width]; NULL: no such branch
  int addends;           // 1 where `weights` is NULL
  const float *weights;  // [rows][addends]; only an add-norm's last branch has any
  const vector *norm;    // NULL: none
} add_norm_branch;

typedef struct {
  const vector *norm;  // NULL: no such output
  operand *values;
} add_norm_output;

enum { ADD_NORM_BRANCHES = 2, ADD_NORM_OUTPUTS = 3 };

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
  add_norm_output outputs[ADD_NORM_OUTPUTS];  // a router reads the last of them
} add_norm_op;

// Chooses each token's experts, best first. A non-finite score gives NaN weights, and experts that
// are still in range. An expert is named by its place in the banks, or NO_EXPERT if it has none.
enum { NO_EXPERT = -1 };
typedef struct {
  int rows;
  const router_block *router;
  const float *scores;  // [rows][experts]
  int32_t *experts;     // [rows][top_k]
  float *weights;       // [rows][top_k]
} route_op;

// A hint by which products may overlap. One that is BESIDE reads no input that is written by the
// latest FIRST or by any operation since, and writes nothing that those read or write.
typedef enum { LINEAR_ALONE, LINEAR_FIRST, LINEAR_BESIDE } linear_turn;

// output = W input + bias: sums [rows][matrix rows], or, from a gated matrix, operands
// [rows][matrix rows / 2].
//
// With `routes`, the latest route operation, there is an output row for each of a token's experts.
// A gated bank reads one input row for each token, and an ungated one a row for each output. Rows
// for NO_EXPERT are left undefined.
typedef struct {
  int rows;  // tokens
  const matrix *matrix;
  const route_op *routes;
  const operand *input;
  void *output;
  bool adds;  // to the sums that `output` holds; only for quantized weights
  linear_turn turn;
} linear_op;

// output[row] = the sum of weight * sums over a row's routes, but for those to NO_EXPERT
typedef struct {
  const route_op *routes;
  int width;
  const float *sums;  // [rows][top_k][width]
  float *output;
} combine_experts_op;

// Normalizes and rotates queries and keys, stores keys and values, and attends causally. Slots
// that no token has written may hold anything, NaN included.
typedef struct {
  const batch *batch;
  const attention_block *block;
  float epsilon;
  int pool;
  const float *qkv;  // [tokens][rows of block->qkv]
  operand *cache;    // [pages][kv_heads][key, value][PAGE_TOKENS][head_size]
  operand *output;   // [tokens][heads][head_size]
  bool fp8_cache;    // It holds the nearest finite E4M3 numbers instead, in an order of its own.
} attend_op;

// What each slot keeps from step to step.
typedef struct {
  int32_t *last_sampled;   // [slots]
  uint32_t *token_counts;  // [slots][vocabulary]
  float *biases;           // [slots][vocabulary]
  uint32_t *masks;         // [slots][mask words]: bit t % 32 of word t / 32 allows token t
} slot_tables;

#define MASK_WORDS(vocabulary) (((vocabulary) + 31) / 32)

// Scores or samples each row (see sampling.h). A sample is kept as its slot's last, 0 if the row
// failed, and where penalties apply it is added to the slot's token counts.
typedef struct {
  int rows;
  int vocabulary;
  float logit_scale;
  float logit_cap;
  const batch_output *outputs;
  float *sums;  // [rows][vocabulary]; left undefined
  slot_tables slots;
  step_output *results;
} sample_op;

// Comes between a narrow head's product and the sample. In each row of `sample.sums`, it replaces
// at least the sums that could decide the sample (see refine.h) by the stored head's, to the bit.
enum { REFINE_OUTPUT_LIMIT = 8 };
typedef struct {
  sample_op sample;  // its sums are [rows][head_rows]; `can_certify` holds for each output
  const matrix *head;
  int head_rows;
  int first_token;
  const float *reaches;  // [head_rows]
  const operand *input;
  int32_t *refined_rows;  // gets their number
} refine_op;

// One round of a sample operation whose sums are spread over ranks (see sharded.h).
typedef struct sharded_sample_op sharded_sample_op;

// The largest operations that will follow.
typedef struct {
  int tokens;
  int sample_rows;
  const model_description *model;  // already placed
} backend_limits;

enum { EVENT_LIMIT = 4 };

typedef struct backend backend;
struct backend {
  char name[96];  // such as "GPU 0 (NVIDIA H200)"
  size_t operand_bytes;
  int queue_depth;    // steps worth having under way at once: 1 where operations run when called
  int step_tokens;    // the size of step that suits it
  bool scans_faster;  // a head of 8 bits takes much less time than one of 16
  void *queue;        // for collectives to add-norm; NULL where operations run when called

  // Frees the backend and all memory that it handed out.
  void (*destroy)(backend *self);

  // The bytes that `allocate` can still reasonably give, and those that it and `place` have taken.
  size_t (*free_bytes)(backend *self);
  size_t (*used_bytes)(backend *self);

  // Memory with undefined contents: the backend's own, or host memory that it copies fastest.
  status (*allocate)(backend *self, size_t size_bytes, void **out);
  status (*allocate_host)(backend *self, size_t size_bytes, void **out);

  // Reads matrices in, and sets each one's `placed`.
  status (*place)(backend *self, matrix *const *matrices, int count);

  // As `place` for all of a model's matrices, but with at most `size_bytes` of its experts in the
  // backend's memory at a time. NULL if that is the host's memory anyway.
  status (*place_offloaded)(backend *self, const model_description *model, size_t size_bytes);

  // Sets up working memory, so that operations need allocate none.
  status (*reserve)(backend *self, const backend_limits *limits);

  // Memory from `allocate_host` must stay untouched until an event is reached. Other host
  // memory is done with when the call returns.
  void (*upload)(backend *self, void *to, const void *from_host, size_t size_bytes);
  void (*download)(backend *self, void *to_host, const void *from, size_t size_bytes);
  void (*fill)(backend *self, void *to, int byte, size_t size_bytes);

  // Queues what `record` queues. The caller promises that equal `tokens` and `variant` record
  // equal operations, so a backend may replay an earlier recording.
  void (*replay)(backend *self, int tokens, int variant, void (*record)(void *context),
                 void *context);

  // Sets one of EVENT_LIMIT events at the end of the queue, and blocks until an event is reached.
  void (*record_event)(backend *self, int event);
  status (*wait)(backend *self, int event);

  void (*embed)(backend *self, const embed_op *op);
  void (*add_norm)(backend *self, const add_norm_op *op);
  void (*route)(backend *self, const route_op *op);
  void (*linear)(backend *self, const linear_op *op);
  void (*attend)(backend *self, const attend_op *op);
  void (*refine)(backend *self, const refine_op *op);
  void (*sample)(backend *self, const sample_op *op);

  // NULL, or does an add-norm, the product of the router's scores and a route operation at once,
  // without writing the scores. False if it did nothing, as they are better done apart.
  bool (*add_norm_route)(backend *self, const add_norm_op *add_norm, const route_op *routes);

  // Only for one rank of several.
  void (*combine_experts)(backend *self, const combine_experts_op *op);
  void (*sharded_sample)(backend *self, const sharded_sample_op *op);
};
