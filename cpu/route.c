#include <math.h>
#include <string.h>

#include "cpu/operations.h"
#include "model/formulas.h"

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

static void route_row(const void *context, int row) {
  const route_op *op = context;
  const router_block *router = op->router;
  int count = router->scores->rows;
  const float *scores = op->scores + (size_t)row * count;
  int32_t *chosen = op->experts + (size_t)row * router->top_k;
  float *weights = op->weights + (size_t)row * router->top_k;
  choose_experts(scores, count, router->top_k, chosen);

  float highest = scores[chosen[0]];
  float total = 0;
  for (int i = 0; i < (router->renormalize ? router->top_k : count); i++) {
    total += expf(scores[router->renormalize ? chosen[i] : i] - highest);
  }
  for (int expert = 0; expert < count; expert++) {
    if (!isfinite(scores[expert])) total = NAN;
  }
  for (int rank = 0; rank < router->top_k; rank++) {
    weights[rank] = expf(scores[chosen[rank]] - highest) / total;
    if (router->expert_scale) weights[rank] *= router->expert_scale->placed[chosen[rank]];
    chosen[rank] = held_expert(router->held, chosen[rank]);
  }
}

void cpu_route(backend *device, const route_op *op) {
  team_run(cpu_of(device)->team, op->rows, route_row, op);
}
