#include "cuda/plan/schedule.cuh"

Plan plan_ops(const Card &card, const Resources &resources, std::span<const any_op> ops) {
  Planner planner = {card, {}, resources};
  planner.launches.reserve(2 * ops.size());
  for (const Stage &stage : schedule_ops(card, ops)) {
    const any_op &op = *(planner.op = stage.op);
    planner.overlap = stage.overlap;
    planner.sorts_routes = stage.sorts_routes;
    for (const any_op *other : stage.fused) planner.fused.emplace_back(other, stage.op);
    if (stage.experts.banks[0]) {
      plan_expert_block(planner, stage.experts);
      continue;
    }
    if (op.kind == OP_LINEAR && !stage.fused.empty()) {
      plan_linear_pair(planner, op.linear, stage.fused[0]->linear);
      continue;
    }
    if (!stage.fused.empty()) {
      plan_add_norm_route(planner, op.add_norm, stage.fused[0]->linear, stage.fused[1]->route);
      continue;
    }
#define PLAN(KIND, name)           \
  case OP_##KIND:                  \
    plan_##name(planner, op.name); \
    break;
    switch (op.kind) { FOR_EACH_OP(PLAN) }
  }
  return std::move(static_cast<Plan &>(planner));
}
