// A step as backends read it: flat arrays in the backend's memory.
#pragma once

#include <stdint.h>

#include "model/state/kv_plan.h"

enum { LAST_SAMPLED = -1, SAMPLE = -1 };

typedef struct {
  int32_t id;  // or LAST_SAMPLED, in its slot
  int32_t slot;
  int32_t position;
  int32_t table[POOL_LIMIT];  // position p is in page pages[table[pool] + p / PAGE_TOKENS]
} batch_token;

// Up to QUERY_BLOCK_TOKENS consecutive tokens of one sequence.
enum { QUERY_BLOCK_TOKENS = 384 };
typedef struct {
  int32_t first;
  int32_t count;
} query_block;

// Bits that say which of a slot's tables apply.
enum { ADJUST_PENALTIES = 1, ADJUST_BIASES = 2, ADJUST_MASK = 4 };

typedef struct {
  sampling sampling;
  int32_t slot;
  int32_t position;  // of the token that it predicts
  int32_t target;    // or SAMPLE
  int32_t adjustments;
  int32_t result;  // its place among the results; its `top_count` likeliest tokens follow
  int32_t top_count;
} batch_output;

// Bits that say which filters any of a batch's samples use.
enum { FILTER_TOP_K = 1, FILTER_TOP_P = 2 };

// Sequences of one token come first, and query blocks cover the tokens of the others.
typedef struct {
  int token_count;
  int decode_count;
  int query_block_count;
  int longest_query_block;
  int output_count;
  int result_count;
  int filters;
  bool needs_all_logits;  // so a scan of the head is of no use
  bool masked;            // a sample keeps to a mask
  const batch_token *tokens;
  const query_block *query_blocks;
  const batch_output *outputs;
  const int32_t *output_rows;  // the token that each output follows
  const int32_t *pages;
} batch;

// The most bytes that the arrays of a step within `capacity` take.
size_t batch_bytes_limit(const runner_capacity *capacity);

// Writes a step's arrays to `host`, and returns their bytes. `out` describes them as they will lie
// once copied to `device`. Their places depend on the counts alone.
size_t batch_pack(const step *plan, const runner_capacity *capacity, uint8_t *host,
                  const uint8_t *device, batch *out);

// Points a batch whose counts are set at arrays that lie at `device`.
void batch_locate(batch *work, const uint8_t *device);
