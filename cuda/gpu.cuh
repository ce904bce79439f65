// One GPU as the operations see it: its stream, its memory, and their working buffers.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cuda/interface.cuh"
#include "cuda/ptx.cuh"

class Blas;
struct Offload;

inline status cuda_status(cudaError_t error, const char *doing) {
  if (error == cudaSuccess) return ok();
  return failure(error == cudaErrorMemoryAllocation ? STATUS_RESOURCE_EXHAUSTED : STATUS_INTERNAL,
                 "%s: %s", doing, cudaGetErrorString(error));
}

// Up to a tile's worth of the routes that go to one expert: route_list[first, first + count).
struct alignas(16) RouteTile {
  int32_t expert;
  int32_t first;
  int32_t count;
};

// The latest route operation, sorted by expert. A route is a token's index * top_k + its rank.
struct Routing {
  int32_t *route_list;
  RouteTile *tiles;
  int tile_count;  // some at the end may be empty
  int tile_size;
  bool settled;  // a kernel that starts now finds the lists complete, even before its wait
};

// What a refine operation's kernels hand on.
struct Refinement {
  float2 *chunk_lows;  // [outputs][chunks]: the best lower bound, and the best with its noise
  struct RefineOutput *outputs;
  int32_t *rows;
};

// Some rows of a matrix, in any order, whose number is known only on the GPU.
struct RowList {
  const int32_t *rows;
  const int32_t *count;
};

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  bool decodes = true;  // so it may share a multiprocessor with the kernels around it
};

struct Gpu : backend {
  int ordinal = 0;
  int multiprocessors = 0;
  bool dependent_launch = false;
  cudaStream_t stream = nullptr;
  cudaEvent_t marks[MARK_LIMIT] = {};
  status first_failure = ok();

  size_t allocated_bytes = 0;
  std::vector<void *> allocations;
  std::vector<void *> host_allocations;
  std::vector<std::shared_ptr<placed_matrix>> matrices;
  std::unordered_map<int, cudaGraphExec_t> graphs;
  std::unordered_set<const void *> prepared_kernels;
  std::shared_ptr<Blas> blas;
  std::shared_ptr<Offload> offload;  // NULL: all experts are on the GPU

  Routing routing = {};
  bool inputs_settled = false;      // as Routing::settled, for products BESIDE the latest FIRST
  bf16 *queries = nullptr;          // after their norm and rotation
  struct Parcel *boxes = nullptr;   // for the splits of single tokens' contexts
  float *split_values = nullptr;    // attention over parts of a context
  float2 *split_softmax = nullptr;  // each part's highest score and total weight
  float *ungated_sums = nullptr;    // of a product that can't apply its own gate
  bf16 *reordered_input = nullptr;  // for a matrix whose columns are permuted
  struct LogitChunk *chunks = nullptr;
  Refinement refinement = {};

  // Keeps the first failure, for `wait` to report.
  void note(const status &result) {
    if (first_failure.code == STATUS_OK) first_failure = result;
  }
  void check(cudaError_t error, const char *doing) {
    if (error != cudaSuccess) note(cuda_status(error, doing));
  }

  template <class Item>
  MUST_USE status allocate_array(size_t count, Item **out) {
    return allocate(this, count * sizeof(Item), reinterpret_cast<void **>(out));
  }

  // Queues a kernel that follows the rules of dependent launch (see ptx.cuh).
  template <class Arguments>
  void launch(void (*kernel)(Arguments), LaunchShape shape, Arguments arguments) {
    launch_untyped(reinterpret_cast<const void *>(kernel), shape, &arguments);
  }
  void launch_untyped(const void *kernel, LaunchShape shape, void *arguments);
};

// The operations of backend.h, a file each, and the working memory that they need.
void run_embed(Gpu &gpu, const embed_op &op);
void run_join(Gpu &gpu, const join_op &op);
void run_route(Gpu &gpu, const route_op &op);
void run_linear(Gpu &gpu, const linear_op &op);
void run_attend(Gpu &gpu, const attend_op &op);
void run_refine(Gpu &gpu, const refine_op &op);
void run_sample(Gpu &gpu, const sample_op &op);
void run_blend(Gpu &gpu, const blend_op &op);
void run_vote(Gpu &gpu, const vote_op &op);

MUST_USE status reserve_join(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_route(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_linear(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_attend(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_refine(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_sample(Gpu &gpu, const backend_limits &limits);

// As `run_linear` for a dense matrix and up to kFewInputs inputs, to the bit, but only some rows.
void multiply_listed_rows(Gpu &gpu, const linear_op &op, RowList list);

MUST_USE status place_matrices(Gpu &gpu, matrix *const *matrices, int count);
MUST_USE status place_and_offload(Gpu &gpu, const model_description &model, size_t size_bytes);

// Brings in the offloaded experts that a route operation chose, and points `routing` at them.
void fetch_experts(Gpu &gpu, const route_op &op);

inline const float *placed_or_null(const vector *weights) {
  return weights ? weights->placed : nullptr;
}
