// Sampling across ranks: its rounds, and what the ranks exchange after each. vote.h computes them.
//
// Each rank has the logits of some tokens. All ranks reach the result of sampling.h:
//
//     round     each rank finds                            then the ranks
//     SURVEY    its highest logit                          gather `surveys`
//     TOP_K     a histogram of its tokens, VOTE_DIGITS     add up `weights`
//     TOP_P     times; each fixes a digit of the cut-off   add up `weights`
//     DRAW      its best candidate, its part of the sum    gather `draws`
//     DECIDE    the result
//
// The rounds of a filter that no row uses may be left out.
#pragma once

#include "model/backend.h"

typedef enum { VOTE_SURVEY, VOTE_TOP_K, VOTE_TOP_P, VOTE_DRAW, VOTE_DECIDE } vote_round;

enum { VOTE_DIGITS = 3, VOTE_DIGIT_BITS = 10, VOTE_BINS = 2048 };  // The first digit has 11 bits.

typedef struct {
  float value;
  int32_t token;
} nominee;

typedef struct {
  float highest;  // of the model's own logits; NaN if one is not finite
  nominee best;   // by adjusted logit
} survey_ballot;

typedef struct {
  nominee pick;
  float logit;   // the model's own, of the pick
  float weight;  // the sum of exp(logit - the highest of all ranks)
  nominee likeliest[TOP_LIMIT];
} draw_ballot;

// A token's depth is the bit pattern of (the best adjusted logit - its own) / temperature. Filters
// keep the tokens down to some depth, which is known to lie between `first` and `last`.
typedef struct {
  uint32_t first;
  uint32_t last;
  float wanted;   // the weight that the tokens from `first` on must add to those above them
  bool as_share;  // `wanted` is a share of all the weight
  bool counted;   // `weights` has a histogram that starts at `first`
  uint8_t shift;  // each of its bins spans 2^shift depths
} vote_cut;

struct vote_op {
  sample_op sample;  // whose sums are [rows][tokens.count]
  index_range tokens;
  int rank;
  int ranks;
  vote_round round;
  int digit;

  survey_ballot *surveys;  // [ranks][rows]
  draw_ballot *draws;      // [ranks][rows]
  float *weights;          // [rows][VOTE_BINS]
  vote_cut *cuts;          // [rows], the same on every rank
};
