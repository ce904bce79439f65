// A runner's options and capacity, and how the KV cache's memory is divided into pools of pages.
// Pure arithmetic: no device is touched.
#pragma once

#include "base/status.h"
#include "model/state/recurrent.h"
#include "model/step/step.h"

typedef enum {
  HEAD_AUTO,     // the faster of the next two, for each step
  HEAD_STORED,   // the checkpoint's own weights
  HEAD_REFINED,  // the same tokens, from an 8-bit scan and the few stored rows that could win
  HEAD_FP8_ROW,  // These three are approximate, and drop the stored weights.
  HEAD_FP8_BLOCK,
  HEAD_FP8_RESIDUAL,
} head_plan;

// Where memory allows, `slots` is by default between these.
enum { LEAST_USUAL_SLOTS = 256, MOST_USUAL_SLOTS = 2048 };

enum { QUEUE_DEPTH_LIMIT = 4 };

// Which products may quantize their inputs: those that the checkpoint declares; none; or the
// declared ones and all others whose weights allow it.
typedef enum { ACTIVATIONS_AS_DECLARED, ACTIVATIONS_16_BIT, ACTIVATIONS_FP8 } activation_option;

typedef struct {
  int slots;            // sequences that may be live at once; 0: what suits the memory
  int context;          // 0: the model's own, or as much as fits; else it must fit
  int step_tokens;      // the most tokens in a step; 0: what suits the backend and its memory
  size_t memory_bytes;  // a cap on all that the process takes of the device; 0: what is free
  int kv_tokens;        // a cap on the tokens that each pool holds; 0: none
  size_t expert_bytes;  // a cap on the experts that the backend holds at once; 0: none
  head_plan head;
  bool fp8_cache;     // keys and values are rounded to E4M3
  int draft_limit;    // a cap on the drafter's own; 0: none
  float forced_gain;  // 0, or for benchmarks as in `commit_op`
  activation_option activations;
  bool times_collectives;  // measure the collectives at load, if there are several ranks
} runner_options;

typedef struct {
  int window;  // keys that its layers see; 0: all
  int page_count;
  size_t page_bytes;
} pool_shape;

// What drafts cost, as fractions of the time of a step without any.
typedef struct {
  float per_step;     // the drafter's fixed cost in a step that drafts
  float per_draft;    // its further cost for each draft
  int balanced_rows;  // With so many rows, arithmetic takes as long as reading the weights.
  bool ignored;       // Every step verifies as many drafts as it can, for benchmarks.
} draft_costs;

// A sequence that starts needs room for its own recurrent state, and for one to start from.
enum { LEAST_STATES = 2 };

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
  int draft_limit;  // A sequence brings at most one more decode row than this.
  draft_costs draft_costs;
  int draft_sequences;  // A step with more sequences makes no drafts; 0: no limit
  bool drafter_stores;  // The drafter stores keys and values for its drafts.
  int state_pool;       // the pool whose pages also hold recurrent states
  int state_pages;      // the pages that one sequence's recurrent states take; 0: none
  host_layout host;
  image_capacity images;
} runner_capacity;

// How many positions past a step's rows a sequence needs pages for, to make `draft_count` drafts.
static inline int draft_reach(const runner_capacity *capacity, int draft_count) {
  return capacity->drafter_stores && draft_count ? 1 + draft_count : 0;
}

// Each slot has a mask for each of its decode rows.
static inline int mask_row_of(const runner_capacity *capacity, int slot, int decode_row) {
  return slot * (1 + capacity->draft_limit) + decode_row;
}

// Sorts states into the pools of `capacity`, which as yet have no pages.
MUST_USE status kv_find_pools(const state_spec *states, int count, runner_capacity *capacity);
int kv_pool_of(const runner_capacity *capacity, const state_spec *state);  // or NO_POOL

// Recurrent states borrow the memory of the first paged state without a window, and of all others
// with units of that size. `kv_piece_shape` gives that layout, without its addresses.
piece_memory kv_piece_shape(const state_spec *states, int count);
bool kv_holds_pieces(const piece_memory *shape, const state_spec *state);

// The pages that a sequence holds at most, with `queued` of its tokens in steps under way.
int kv_pages_held(const pool_shape *pool, int length, int queued);

// The bytes that sliding-window pools need beyond their windows, for the steps in flight.
size_t kv_queued_bytes(const runner_capacity *capacity);

// Sets the context of `capacity` and its pools' pages, given its other fields, so that the pools
// take at most `budget_bytes`. Of `options` it reads `context` and `kv_tokens`.
MUST_USE status kv_plan(int model_context, const runner_options *options, size_t budget_bytes,
                        runner_capacity *capacity);
