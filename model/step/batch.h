// A step as backends read it: flat arrays in the backend's memory.
#pragma once

#include <stdint.h>

#include "model/state/kv_plan.h"

enum { SAMPLE = -1 };

// Where a slot's sequence stands. The device keeps it up to date (cursor.h).
typedef struct {
  int32_t length;                    // of the tokens whose state is in its pages
  int32_t tokens[DECODE_ROW_LIMIT];  // the last sample, which comes next, and then drafts
  int32_t mask_count;                // decode rows that have a mask; later ones are rejected
} slot_cursor;

// A row. `prepare` sets the id and the position of a decode row.
typedef struct {
  int32_t id;
  int32_t slot;
  int32_t position;

  // Position p is in page pages[table[pool] + p / PAGE_TOKENS].
  int32_t table[POOL_LIMIT];
  int32_t sequence;  // its place among the batch's

  // With multimodal RoPE a token's position is `position + rope_shift`. Some pairs add its row or
  // its column in an image to that.
  int32_t rope_shift;
  uint16_t grid_row, grid_column;
  int32_t keys_ahead;  // the later tokens of its image, if it sees them
  int32_t image_row;   // 0, or 1 + the row of the image cache that is its embedding
} batch_token;

// As `step_states`, with each table as its place in the batch's `pages`.
typedef struct {
  int32_t from;
  int32_t to;
  int32_t positions[SNAPSHOT_LIMIT];  // 0: none
  int32_t snapshots[SNAPSHOT_LIMIT];
} batch_states;

enum { NO_TABLE = -1 };

// The table of the snapshot that is due at a position after 0.
FORMULA int snapshot_at(const batch_states *states, int position) {
  int table = NO_TABLE;
  for (int i = 0; i < SNAPSHOT_LIMIT; i++) {
    if (states->positions[i] == position) table = states->snapshots[i];
  }
  return table;
}

typedef struct {
  int32_t kind;  // a rows_kind
  int32_t slot;
  int32_t first_row;
  int32_t row_count;
  int32_t first_output;
  int32_t sample_count;  // how many of its last rows are sampled
  int32_t first_draft;   // among the results
  int32_t next_token;
  batch_states states;
} batch_sequence;

// Up to QUERY_BLOCK_TOKENS consecutive rows of one sequence, for prefill attention.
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
  int32_t mask_row;
  int32_t drafts_before;  // how many of its cursor's drafts come before it
  bool ignores_logprob;   // The sample's logprob may be anything.
} batch_output;

// Bits that say which filters any of a batch's samples use.
enum { FILTER_TOP_K = 1, FILTER_TOP_P = 2, FILTER_TOP_P_ALONE = 4 };

// The first `decode_count` rows are sequences of one row, which go to decode attention. Query
// blocks cover the others.
typedef struct {
  int token_count;
  int decode_count;
  int query_block_count;
  int longest_query_block;
  int longest_context;  // of the query blocks; 0 (unknown) in a batch that `repeats`
  int sequence_count;
  int output_count;
  int result_count;
  int filters;
  bool needs_all_logits;     // so the refined head can't be used
  bool has_images;           // a token has an `image_row`
  bool sees_ahead;           // and may have `keys_ahead`
  bool masked;               // a sample has a grammar mask
  bool outputs_follow_rows;  // output i follows row i, for every row
  bool repeats;              // as in decode: equal counts give equal operations, so a graph fits
  batch_token *tokens;
  batch_output *outputs;
  const batch_sequence *sequences;
  const query_block *query_blocks;
  const int32_t *output_rows;  // the row that each output follows
  const int32_t *pages;
} batch;

// The most bytes that the arrays of a step within `capacity` take.
size_t batch_bytes_limit(const runner_capacity *capacity);

// Writes a step's arrays to `host`, and returns their bytes. `out` describes them as they will lie
// once copied to `device`. Their places depend on the counts alone.
size_t batch_pack(const step *plan, const runner_capacity *capacity, uint8_t *host, uint8_t *device,
                  batch *out);

// Points a batch whose counts are set at arrays that lie at `device`.
void batch_locate(batch *work, uint8_t *device);
