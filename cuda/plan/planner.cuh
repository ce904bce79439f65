// Turns a list of operations into a list of launches. Planning touches no GPU: it depends only on
// the card's figures and the operations, so any card's plans can be checked on any host.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "cuda/interface.cuh"
#include "cuda/ptx.cuh"
#include "cuda/routing.cuh"

extern "C" {
#include "cuda/cuda.h"
#include "model/ops/access.h"
#include "model/sampling/formulas.h"
}

class Blas;
struct Offload;

inline status cuda_status(cudaError_t error, const char *doing) {
  if (error == cudaSuccess) return ok();
  return failure(error == cudaErrorMemoryAllocation ? STATUS_RESOURCE_EXHAUSTED : STATUS_INTERNAL,
                 "%s: %s", doing, cudaGetErrorString(error));
}

struct Card : cuda_card {
  // The shared memory for two blocks on one multiprocessor. The 5 kB that are left hold the
  // kilobyte that the driver keeps for each further block, and an add-norm's block beside them.
  int pair_bytes() const {
    return shared_bytes - (5 << 10);
  }
};

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  bool decodes = true;  // so it may share a multiprocessor with the kernels around it
  int cluster = 1;      // blocks along x that run together
};

// How an operation's kernels overlap those before them. schedule.cuh has the rules.
struct Overlap {
  bool fenced = false;         // it starts only once all before it have ended
  bool waits = true;           // for them, before it reads its input
  bool triggers_late = false;  // the next kernel may start only once that wait is over
  bool routes_ready = false;   // an expert bank's routes are complete when it starts
};

// A kernel, or a call that queues a library's own.
struct Launch {
  const any_op *op;  // the first of the operations that it carries out
  Overlap overlap;
  const void *kernel = nullptr;
  LaunchShape shape = {};
  std::vector<uint8_t> arguments;
  std::function<status(cudaStream_t)> call;

  // Of a multiprocessor's shared memory, in a product (product_plan.cuh).
  bool is_product = false;
  int spare_bytes = 0;      // that it leaves for the kernel after it
  int secondary_bytes = 0;  // that it holds beside the kernel before it
};

// Working memory that operations share. A kernel touches it only after its wait, except that a bank
// may read routes that are ready (`Overlap::routes_ready`).
enum class Buffer {
  kRouteList,
  kRouteTiles,
  kRouteArrivals,
  kQueries,
  kChunkRows,
  kPartials,  // empty between kernels (partials.cuh)
  kSplitValues,
  kSplitSoftmax,
  kUnfinishedSums,
  kReorderedInput,
  kBlasWorkspace,
  kUnpackedWeights,
  kLogitChunks,
  kMassHistograms,
  kRefineChunks,
  kRefineOutputs,
  kRefineRows,
  kRefineFlags,
  kRefineNuclei,
  kNarrowSums,
  kLatentParts,
  kIndexScores,
  kCount,
};

template <class Item>
using PerBuffer = std::array<Item, size_t(Buffer::kCount)>;

// A tensor of BF16, innermost first, and the box of it that a TMA copy takes: rows of 64 numbers.
struct TensorShape {
  uint64_t sizes[3];
  uint64_t stride_bytes[2];
  uint32_t box[3];
  bool swizzled = false;  // already, or else TMA does it
};

// What launches point to. A plan that is only measured needs none of it.
struct Resources {
  PerBuffer<void *> buffers = {};
  Blas *blas = nullptr;
  const Offload *offload = nullptr;  // NULL: all experts are on the GPU
  status (*encode_map)(const void *numbers, const TensorShape &shape, CUtensorMap *out) = nullptr;
};

struct Plan {
  std::vector<Launch> launches;
  std::vector<std::pair<const any_op *, const any_op *>> fused;  // an operation, and its launch's
  PerBuffer<size_t> buffer_bytes = {};  // enough for the same operations on fewer rows too
  status result = ok();
};

Plan plan_ops(const Card &card, const Resources &resources, std::span<const any_op> ops);

// A plan as it is being made, for the functions that plan one operation.
struct Planner : Card, Plan {
  const Resources &resources;
  const any_op *op = nullptr;
  Overlap overlap = {};
  bool sorts_routes = true;  // as in `Stage`

  // Keeps the first failure.
  void note(const status &other) {
    if (result.code == STATUS_OK) result = other;
  }

  template <class Item>
  Item *buffer(Buffer which, size_t count) {
    size_t &needed = buffer_bytes[size_t(which)];
    needed = MAX(needed, count * sizeof(Item));
    return static_cast<Item *>(resources.buffers[size_t(which)]);
  }

  CUtensorMap tensor_map(const void *numbers, const TensorShape &shape) {
    CUtensorMap map = {};
    if (resources.encode_map) note(resources.encode_map(numbers, shape, &map));
    return map;
  }

  // Adds a kernel that follows the rules of dependent launch (ptx.cuh).
  template <class Arguments>
  Launch &launch(void (*kernel)(Arguments), LaunchShape shape, const Arguments &arguments) {
    auto bytes = reinterpret_cast<const uint8_t *>(&arguments);
    launches.push_back({op,
                        overlap,
                        reinterpret_cast<const void *>(kernel),
                        shape,
                        {bytes, bytes + sizeof arguments}});
    overlap.fenced = false;  // Its further kernels come after the fence anyway.
    return launches.back();
  }

  Launch &call(std::function<status(cudaStream_t)> library) {
    launches.push_back({.op = op, .overlap = overlap, .call = std::move(library)});
    return launches.back();
  }

  // The shared memory that the latest kernel leaves on each multiprocessor.
  int spare_bytes() const {
    return launches.empty() ? 0 : launches.back().spare_bytes;
  }
};

// plan_linear and so on, a file or a folder each.
#define DECLARE_PLAN(KIND, name) void plan_##name(Planner &planner, const name##_op &op);
FOR_EACH_OP(DECLARE_PLAN)

// An add-norm, the router's product and the choice of experts as one kernel, where that is faster.
bool fuses_router(const Card &card, const add_norm_op &add_norm, const linear_op &scores);
void plan_add_norm_route(Planner &planner, const add_norm_op &add_norm, const linear_op &scores,
                         const route_op &routes);

// An expert bank's two products as one kernel, for few tokens, and those of a shared expert too.
struct ExpertBlock {
  const linear_op *banks[2];    // gate and up, then down
  const linear_op *shared[2];   // likewise, or NULL
  const sigmoid_gate_op *gate;  // NULL, or between those
};
bool fuses_experts(const Card &card, const linear_op &gate_up, const linear_op &down);
bool fuses_shared_expert(const Card &card, const ExpertBlock &block);
void plan_expert_block(Planner &planner, const ExpertBlock &block);

// Two independent products as one kernel, for few tokens.
bool pairs_products(const Card &card, const linear_op &one, const linear_op &other);
void plan_linear_pair(Planner &planner, const linear_op &one, const linear_op &other);

// As `plan_linear` for a dense matrix and up to 8 inputs, to the bit, but only some rows.
void plan_listed_rows(Planner &planner, const linear_op &op, RowList list);

// Where a route operation leaves its lists.
Routing routing_lists(Planner &planner, const route_op &op);

// Brings in the offloaded experts that a route operation chose, and points its lists at them.
void plan_fetch_experts(Planner &planner, const route_op &op);

// Where each expert then lies in its banks, or NULL if all stay on the GPU.
const int32_t *offloaded_slots(const Planner &planner, const routing_spec &routing);

inline const float *placed_or_null(const vector *weights) {
  return weights ? weights->placed : nullptr;
}
