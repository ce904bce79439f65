// The order of a list's operations on the GPU, and how far they overlap. Both follow from what each
// reads and writes (model/ops/access.h).
//
// On Hopper every kernel uses programmatic dependent launch. It *triggers* to let the next kernel
// start, and *waits* for all before it to end. A layer of Gemma 4's decode step:
//
//     add-norm + route   T-W#####
//     dense gate, up      ......WT########                  . fetches weights
//     experts' gate, up          T############W             - idle       # computes
//     dense down                  ............WT#####       W its wait ends
//     experts' down                            T########W   T it triggers
//     add-norm                                  T-------W###
//
// Most kernels trigger at once, so that the next fetches its weights meanwhile. That tells the next
// kernel nothing. A *late* trigger follows the wait, and so tells all later kernels that everything
// before this one has ended. Here the dense products trigger late, and so the experts' products,
// whose inputs come from before them, need not wait until they end.
//
// A kernel that reads something early, as attention does its older keys, needs the same knowledge.
// Where no kernel between can trigger late, it is *fenced*: launched with no overlap at all.
#pragma once

#include "cuda/plan/planner.cuh"

// An operation, or several that are fused.
struct Stage {
  const any_op *op;
  // The other operations. After an add-norm: a router's product and route. After a product: the
  // other of a pair, or else the rest of `experts`.
  std::vector<const any_op *> fused;
  ExpertBlock experts = {};  // set if they run as expert_block.cuh
  bool sorts_routes = true;  // false for routes that only an `ExpertBlock` reads
  std::vector<memory_access> accesses;
  Overlap overlap;
};

std::vector<Stage> schedule_ops(const Card &card, std::span<const any_op> ops);
