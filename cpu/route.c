#include <assert.h>
#include <math.h>
#include <string.h>

#include "cpu/operations.h"

static void choose_experts(const float *scores, int count, int top_k, int32_t *chosen) {
  bool taken[count];
  memset(taken, 0, sizeof taken);
  for (int rank = 0; rank < top_k; rank++) {
    int best = 0;
    for (int expert = 1; expert < count; expert++) {
      if (!taken[expert] && (taken[best] || scores[expert] > scores[best])) best = expert;
    }
    taken[best] = true;
    chosen[rank] = best;
  }
}

static void route_by_softmax(const routing_spec *routing, const float *scores, int32_t *chosen,
                             float *weights) {
  choose_experts(scores, routing->experts, routing->top_k, chosen);
  float highest = scores[chosen[0]];
  float total = 0;
  for (int i = 0; i < (routing->renormalize ? routing->top_k : routing->experts); i++) {
    total += expf(scores[routing->renormalize ? chosen[i] : i] - highest);
  }
  for (int i = 0; i < routing->top_k; i++) weights[i] = expf(scores[chosen[i]] - highest) / total;
}

static void drop_groups(const routing_spec *routing, float *ranked_by) {
  int size = routing->experts / routing->groups;
  assert(size >= 2);
  float group_scores[routing->groups];
  for (int i = 0; i < routing->groups; i++) {
    assert((i + 1) * size <= routing->experts);
    group_scores[i] = group_score(ranked_by + i * size, size);
  }
  for (int i = 0; i < routing->experts; i++) {
    if (group_is_kept(group_scores, routing->groups, routing->kept_groups, i / size)) continue;
    ranked_by[i] = -INFINITY;
  }
}

static void route_by_sigmoid(const routing_spec *routing, const float *scores, int32_t *chosen,
                             float *weights) {
  float ranked_by[routing->experts];
  for (int i = 0; i < routing->experts; i++) {
    ranked_by[i] = sigmoid_of(scores[i]);
    if (routing->selection_bias) ranked_by[i] += routing->selection_bias->placed[i];
  }
  if (routing->groups) drop_groups(routing, ranked_by);
  choose_experts(ranked_by, routing->experts, routing->top_k, chosen);
  float total = LEAST_AFFINITY_TOTAL;
  for (int i = 0; i < routing->top_k; i++) total += weights[i] = sigmoid_of(scores[chosen[i]]);
  for (int i = 0; i < routing->top_k; i++) {
    weights[i] = weights[i] / (routing->renormalize ? total : 1) * routing->scale;
  }
}

static void route_row(const void *context, int row) {
  const route_op *op = context;
  const routing_spec *routing = op->routing;
  const float *scores = op->scores + (size_t)row * routing->experts;
  int32_t *chosen = op->experts + (size_t)row * routing->top_k;
  float *weights = op->weights + (size_t)row * routing->top_k;
  (routing->sigmoid ? route_by_sigmoid : route_by_softmax)(routing, scores, chosen, weights);
  bool finite = true;
  for (int expert = 0; expert < routing->experts; expert++) finite &= isfinite(scores[expert]) != 0;
  for (int rank = 0; rank < routing->top_k; rank++) {
    if (!finite) weights[rank] = NAN;
    if (routing->expert_scale) weights[rank] *= routing->expert_scale->placed[chosen[rank]];
    chosen[rank] = held_expert(routing->held, chosen[rank]);
  }
}

void cpu_route(backend *device, const route_op *op) {
  team_run(cpu_of(device)->team, op->rows, route_row, op);
}
