// The operations that drafters add to those of a forward pass. They follow a step's commit.
#pragma once

#include "model/sampling/sample_op.h"
#include "model/weights/weights.h"

typedef struct operand operand;

// Where drafts go: into the cursors for the next step, and into the results for the host. Only a
// sequence that has just committed a sample gets any.
typedef struct {
  const batch *batch;  // the target's
  slot_tables slots;
  step_output *results;
} draft_sink;

// Stores the rows' tokens in pages. Then it finds the longest earlier match of each sequence's last
// tokens, and drafts what followed that.
typedef struct {
  draft_sink sink;
  int count;
  int pool;
  int window;      // the pool's
  int32_t *pages;  // [pages of the pool][PAGE_TOKENS]
} lookup_op;

// Makes the rows of a drafter's own batch: `rows_each` for each of the target's first sequences.
// The first holds the new sample, and the others `filler`.
typedef struct {
  draft_sink sink;
  int sequence_count;
  int rows_each;
  int shift;       // the first row's position minus that of the last committed row
  int idle_shift;  // the same, for a sequence that gets no drafts in this step
  int32_t filler;
  batch_token *tokens;
  query_block *query_blocks;  // one for each sequence
  int32_t *last_rows;         // for each sequence, the target's last committed row
} draft_rows_op;

// Copies the target's rows, each with the token that follows it in place of its own.
typedef struct {
  draft_sink sink;
  batch_token *tokens;
} shift_rows_op;

// to[row][column + i] = N(N_inner(from[pick[row]]))[i]
typedef struct {
  const float *from;  // [from_rows][width]; NULL: no such part
  int from_rows;
  const int32_t *pick;  // NULL: the same row
  const vector *norm;   // NULL: none
  int column;
  const vector *inner_norm;  // NULL: none. It needs a `norm`.
} gather_part;

enum { GATHER_PARTS = 2 };

// Concatenates the parts' rows, as floats or as operands.
typedef struct {
  int rows;
  int width;   // of a part
  int stride;  // of the rows that it writes
  float epsilon;
  gather_part parts[GATHER_PARTS];
  float *floats;  // One of these two is NULL.
  operand *operands;
} gather_op;

// A causal convolution within each block of `rows_each` rows, with weights that vary by the row:
//     to[r][i] = sum over taps t of (base[t][i] + own[r][t][i / group_size]) * from[r - t][i]
// With neither kind of weights it copies.
typedef struct {
  int rows;
  int rows_each;
  int width;
  int tap_count;
  int group_size;
  const float *from;
  const vector *base;  // may be NULL
  int first_base;
  const float *own;  // NULL, or [rows][own_stride]
  int own_stride;
  int first_own;
  float *floats;  // One of these two is NULL.
  operand *operands;
} mix_rows_op;

// An approximate top-k threshold for each row: its best `count` sums reach the floor, and rarely
// any other. Columns fall into classes modulo FLOOR_CLASSES, and the floor is the `count`-th
// highest of the classes' maxima.
enum { FLOOR_CLASSES = 1024 };
typedef struct {
  int rows;
  int width;
  int count;
  const float *sums;
  float *floors;
} find_floors_op;

// Chooses `drafts_each` drafts for each of the first sequences, from `first_draft` on. Each is the
// token with the highest logit under the sequence's penalties and biases. With `draws`, it gets the
// same noise as the target's sample at its position will, so that the two tend to agree.
typedef struct {
  draft_sink sink;
  int vocabulary;  // the target's
  int sequence_count;
  int first_draft;
  int drafts_each;
  bool draws;

  // Draft j of sequence s has the row s * rows_each + first_row + j.
  const float *sums;  // [rows][width]
  int rows_each;
  int first_row;
  int width;
  const float *floors;   // NULL, or for each row the least sum that may be chosen
  const float *addends;  // NULL, or [sequences][width], which add to the logits
  float logit_scale;
  float logit_cap;
  const vector *token_map;  // NULL, or the token of each column

  // NULL, or each column's cluster. Then its cluster's sum must reach the floor, and not its own.
  const vector *cluster_map;
  const float *cluster_sums;  // [rows][cluster_count]
  int cluster_count;

  batch_token *next_rows;  // NULL, or a row for each sequence, which gets the draft as its token
  int advance;             // added to that row's position
} choose_draft_op;
