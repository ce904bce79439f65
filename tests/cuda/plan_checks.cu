// Replays a plan by the rules of dependent launch, to see that no launch races with an earlier one.
#include <algorithm>

#include "cuda/gpu.cuh"

extern "C" {
#include "tests/cuda/plan_checks.h"
}

namespace {

bool conflict(const access_list &earlier, const access_list &later, bool early_reads_only) {
  for (memory_access own : std::span(later.items, later.count)) {
    if (early_reads_only && own.mode != ACCESS_READ_EARLY) continue;
    for (memory_access other : std::span(earlier.items, earlier.count)) {
      if (accesses_conflict(own, other)) return true;
    }
  }
  return false;
}

// For each operation, the first and the last launch that carries it out.
std::vector<std::pair<int, int>> find_launches(const Plan &plan, std::span<const any_op> ops) {
  std::vector<std::pair<int, int>> found(ops.size(), {-1, -1});
  for (int i = 0; i < int(plan.launches.size()); i++) {
    auto &[first, last] = found[plan.launches[i].op - ops.data()];
    first = first < 0 ? i : first, last = i;
  }
  for (auto [own, leader] : plan.fused) found[own - ops.data()] = found[leader - ops.data()];
  return found;
}

// For each launch, how many before it are sure to have ended when it starts.
std::vector<int> count_ended(const Plan &plan, std::span<const any_op> ops) {
  std::vector<std::pair<int, int>> launches = find_launches(plan, ops);
  std::vector<int> ended;
  for (int i = 0, known = 0; i < int(plan.launches.size()); i++) {
    const Launch &own = plan.launches[i];
    if (own.overlap.fenced) known = i;
    ended.push_back(known);
    auto [first, last] = launches[own.op - ops.data()];
    if (i == last && own.overlap.triggers_late && own.overlap.waits) known = MAX(known, first);
  }
  return ended;
}

status check_order(const Plan &plan, std::span<const any_op> ops) {
  std::vector<std::pair<int, int>> launches = find_launches(plan, ops);
  std::vector<int> ended = count_ended(plan, ops);
  std::vector<access_list> accesses;
  for (const any_op &op : ops) accesses.push_back(op_accesses(&op, CUDA_OPERAND_BYTES));
  for (size_t later = 0; later < ops.size(); later++) {
    int start = launches[later].first;
    const Overlap &overlap = plan.launches[start].overlap;
    for (size_t earlier = 0; earlier < later; earlier++) {
      int end = launches[earlier].second;
      if (launches[earlier] == launches[later] || end < ended[start]) continue;
      bool reads_routes = ops[earlier].kind == OP_ROUTE && ops[later].kind == OP_LINEAR &&
                          ops[later].linear.routes.routing && overlap.routes_ready;
      bool waits_for_it = overlap.waits && end < start;
      if (!reads_routes && !conflict(accesses[earlier], accesses[later], waits_for_it)) continue;
      return failure(STATUS_INTERNAL, "operation %zu races with %zu", later, earlier);
    }
  }
  return ok();
}

status check_fit(const Card &card, const Launch &launch) {
  const LaunchShape &shape = launch.shape;
  bool fits = shape.shared_bytes <= card.shared_bytes && shape.threads >= 1 &&
              shape.threads <= 1024 && shape.grid.x >= 1 && shape.grid.y >= 1 &&
              shape.grid.y <= 65535 && (card.hopper || shape.cluster == 1) &&
              launch.arguments.size() <= 4096;
  if (fits || !launch.kernel) return ok();
  return failure(STATUS_INTERNAL, "%u x %u blocks of %d threads and %d bytes don't fit",
                 shape.grid.x, shape.grid.y, shape.threads, shape.shared_bytes);
}

}  // namespace

void note_loaded_kernels(backend *simulated, const any_op *list, int count) {
  Gpu &gpu = *static_cast<Gpu *>(simulated);
  Plan plan = gpu.plan({list, size_t(count)});
  for (const Launch &launch : plan.launches) gpu.loaded_kernels.insert(launch.kernel);
}

status check_plan(backend *simulated, const any_op *list, int count, plan_counts *counts) {
  Gpu &gpu = *static_cast<Gpu *>(simulated);
  std::span ops(list, count);
  Plan plan = gpu.plan(ops);
  TRY(plan.result);
  *counts = {int(plan.launches.size())};
  for (const Launch &launch : plan.launches) {
    TRY(check_fit(gpu.card, launch));
    if (launch.kernel && !gpu.loaded_kernels.contains(launch.kernel)) {
      return failure(STATUS_INTERNAL,
                     "operation %td, of kind %d, would wait for its kernel to load",
                     launch.op - list, launch.op->kind);
    }
    counts->fenced += launch.overlap.fenced;
    counts->not_waiting += !launch.overlap.waits;
  }
  TRY(check_order(plan, ops));

  // The check must be able to fail: it does once a product no longer waits for its input.
  auto waiting = std::ranges::find_if(plan.launches,
                                      [](const Launch &own) { return own.op->kind == OP_LINEAR; });
  waiting->overlap = {.waits = false};
  return check_order(plan, ops).code ? ok() : failure(STATUS_INTERNAL, "a planted race was missed");
}
