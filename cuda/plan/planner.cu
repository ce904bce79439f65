#include "cuda/plan/schedule.cuh"

Plan plan_ops(const Card &card, const Resources &resources, std::span<const any_op> ops) {
  Planner planner = {card, {}, resources};
  planner.launches.reserve(2 * ops.size());
  for (const Stage &stage : schedule_ops(card, ops)) {
    const any_op &op = *(planner.op = stage.op);
    planner.overlap = stage.overlap;
    if (stage.routes) {
      plan_add_norm_route(planner, op.add_norm, stage.scores->linear, stage.routes->route);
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
