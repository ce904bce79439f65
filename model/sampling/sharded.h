// Sampling across ranks: its rounds, and what the ranks exchange after each. sharded_rounds.h
// computes them.
//
// Each rank has the logits of some tokens. All ranks reach the result of sampling.h:
//
//     round     each rank finds                            then the ranks
//     MAXIMA    its highest logit                          gather `maxima`
//     TOP_K     a histogram of its tokens, RADIX_DIGITS     add up `weights`
//     TOP_P     times; each fixes a digit of the cut-off   add up `weights`
//     DRAW      its best candidate, its part of the sum    gather `draws`
//     DECIDE    the result
//
// The rounds of a filter that no row uses may be left out.
#pragma once

#include "model/sampling/sample_op.h"
#include "model/weights/weights.h"

typedef enum { ROUND_MAXIMA, ROUND_TOP_K, ROUND_TOP_P, ROUND_DRAW, ROUND_DECIDE } sharded_round;

// The first digit has 11 bits.
enum { RADIX_DIGITS = 3, RADIX_DIGIT_BITS = 10, RADIX_BINS = 2048 };

typedef struct {
  float value;
  int32_t token;
} candidate;

typedef struct {
  float highest;   // of the model's own logits; NaN if one is not finite
  candidate best;  // by adjusted logit
} shard_maxima;

typedef struct {
  candidate pick;
  float logit;   // the model's own, of the pick
  float weight;  // the sum of exp(logit - the highest of all ranks)
  candidate likeliest[TOP_LIMIT];
} shard_draw;

// The state of a radix selection. A token's depth is the bit pattern of (the best adjusted logit -
// its own) / temperature. A filter keeps the tokens down to some depth, which is so far known to
// lie between `first` and `last`.
typedef struct {
  uint32_t first;
  uint32_t last;
  float wanted;   // the weight that the tokens from `first` on must add to those above them
  bool as_share;  // `wanted` is a share of all the weight
  bool counted;   // `weights` has a histogram that starts at `first`
  uint8_t shift;  // each of its bins spans 2^shift depths
} filter_cut;

// One round of a sample operation.
typedef struct {
  sample_op sample;  // whose sums are [rows][tokens.count]
  index_range tokens;
  int rank;
  int ranks;
  sharded_round round;
  int digit;

  shard_maxima *maxima;  // [ranks][rows]
  shard_draw *draws;     // [ranks][rows]
  float *weights;        // [rows][RADIX_BINS]
  filter_cut *cuts;      // [rows], the same on every rank
} sharded_sample_op;
