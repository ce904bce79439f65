// How a model's KV memory is cut into pools of pages. Pure arithmetic: no device is touched.
#pragma once

#include "model/step/step.h"

typedef enum {
  HEAD_AUTO,     // the faster of the next two, for each step
  HEAD_STORED,   // the checkpoint's own weights
  HEAD_REFINED,  // the same tokens, from an 8-bit scan and the few stored rows that could win
  HEAD_FP8_ROW,  // These three are approximate, and drop the stored weights.
  HEAD_FP8_BLOCK,
  HEAD_FP8_RESIDUAL,
} head_plan;

typedef struct {
  int slots;            // sequences that may be live at once
  int context;          // 0: the model's own, or as much as fits; else it must fit
  int step_tokens;      // the most tokens in a step; 0: what suits the backend
  size_t memory_bytes;  // a cap on all that the runner takes of the backend; 0: what is free
  int kv_tokens;        // a cap on the tokens that each pool holds; 0: none
  size_t expert_bytes;  // a cap on the experts that the backend holds at once; 0: none
  head_plan head;
  bool fp8_cache;  // keys and values are rounded to E4M3
} runner_options;

typedef struct {
  int window;  // keys that its layers see; 0: all
  int page_count;
  size_t page_bytes;
} pool_shape;

// Any one sequence of `context` tokens fits in the pools, in steps of up to `step_tokens`.
typedef struct {
  int vocabulary;
  int slots;
  int context;
  int step_tokens;  // at least `slots`
  int queue_depth;  // steps that may be submitted and not yet collected
  int pool_count;
  int kv_item_bytes;  // of one number of a key or value: 1 in FP8
  pool_shape pools[POOL_LIMIT];
} runner_capacity;

// The pool of a layer's pages.
int kv_pool_of(const runner_capacity *capacity, const attention_block *block);

// The bytes of one page in one layer.
size_t kv_layer_page_bytes(const attention_block *block, size_t item_bytes);

// The pages that a sequence holds at most, with `queued` of its tokens in steps under way.
int kv_pages_held(const pool_shape *pool, int length, int queued);

// Sets the pools and the context of `capacity`, whose other fields are given, so that the pools
// take at most `budget_bytes`. Of `options` it reads `context`, `kv_tokens` and `fp8_cache`.
MUST_USE status kv_plan(const model_description *model, const runner_options *options,
                        size_t operand_bytes, size_t budget_bytes, runner_capacity *capacity);
