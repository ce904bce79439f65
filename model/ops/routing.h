// How a router's scores choose and weigh a token's experts, as plain data and as formulas.
//
//  1. Each score becomes an affinity: its softmax over all experts, or its sigmoid.
//  2. Experts are ranked by affinity + `selection_bias`. With groups, only those in the best
//     `kept_groups` take part; a group's rank is the sum of its two best. Ties go to the lowest.
//  3. The `top_k` best are chosen. Their weights are their affinities, without the bias, and then
//     `renormalize`, `scale` and `expert_scale` apply.
#pragma once

#include <math.h>

#include "model/ops/formula.h"
#include "model/ops/gate.h"
#include "model/weights/weights.h"

typedef struct {
  int experts;
  int top_k;
  bool renormalize;      // the chosen weights are scaled to sum to 1
  vector *expert_scale;  // NULL, or [experts]
  index_range held;      // the experts that this rank's banks hold; empty: all

  bool sigmoid;            // The rest apply only with it.
  vector *selection_bias;  // NULL, or [experts]
  int groups;              // of adjacent experts, at least two in each; 0: none
  int kept_groups;
  float scale;

  bool integer_experts;  // their weights are integers under 8 bits, for a GPU's choice of kernel
} routing_spec;

enum { NO_EXPERT = -1 };

// An expert's index in banks that hold the range `held`, or NO_EXPERT.
FORMULA int held_expert(index_range held, int expert) {
  int place = expert - held.first;
  return !held.count || (place >= 0 && place < held.count) ? place : NO_EXPERT;
}

// The sum of a group's two best.
FORMULA float group_score(const float *ranked_by, int count) {
  float best = -INFINITY, second = -INFINITY;
  for (int i = 0; i < count; i++) {
    second = fmaxf(second, fminf(best, ranked_by[i]));
    best = fmaxf(best, ranked_by[i]);
  }
  return best + second;
}

FORMULA bool group_is_kept(const float *group_scores, int groups, int kept_groups, int group) {
  int better = 0;
  for (int i = 0; i < groups; i++) {
    better +=
        i < group ? group_scores[i] >= group_scores[group] : group_scores[i] > group_scores[group];
  }
  return better < kept_groups;
}

// What keeps renormalizing finite where all chosen affinities are 0, as in transformers.
#define LEAST_AFFINITY_TOTAL 1e-20F
