// One GPU as the operations see it: its stream, its memory, and their working buffers.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cuda/interface.cuh"
#include "cuda/ptx.cuh"
#include "cuda/routing.cuh"

class Blas;
struct Offload;

inline status cuda_status(cudaError_t error, const char *doing) {
  if (error == cudaSuccess) return ok();
  return failure(error == cudaErrorMemoryAllocation ? STATUS_RESOURCE_EXHAUSTED : STATUS_INTERNAL,
                 "%s: %s", doing, cudaGetErrorString(error));
}

// What a refine operation's kernels hand on.
struct Refinement {
  float2 *chunk_lows;  // [outputs][chunks]: the best lower bound, and the best with its noise
  struct RefineOutput *outputs;
  int32_t *rows;
};

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  bool decodes = true;  // so it may share a multiprocessor with the kernels around it
  int cluster = 1;      // blocks along x that run together
};

// A tensor of BF16, innermost first, and the box of it that a copy takes: rows of 64 numbers.
struct TensorShape {
  uint64_t sizes[3];
  uint64_t stride_bytes[2];
  uint32_t box[3];
  bool swizzled = false;  // already, or else TMA does it
};

// What plans depend on.
struct Card {
  int multiprocessors = 0;
  bool hopper = false;   // it runs the code for sm_90a, with dependent launch
  int shared_bytes = 0;  // the most for one block

  // For two blocks together, with room left for a small third.
  int pair_bytes() const {
    return shared_bytes - (5 << 10);
  }
};

struct Gpu : backend, Card {
  int ordinal = 0;
  cudaStream_t stream = nullptr;
  cudaEvent_t events[EVENT_LIMIT] = {};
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
  bool inputs_settled = false;  // as Routing::settled, for products BESIDE the latest FIRST

  // Of a multiprocessor's shared memory: see plan.cuh.
  int spare_bytes = 0;      // that the latest kernel leaves for a secondary kernel
  int secondary_bytes = 0;  // that the latest product holds, if it is a secondary kernel

  bf16 *queries = nullptr;                            // after their norm and rotation
  struct PartialResult *split_kv_partials = nullptr;  // for the splits of decode tokens' contexts
  float *split_values = nullptr;                      // attention over parts of a context
  float2 *split_softmax = nullptr;                    // each part's highest score and total weight
  float *unfinished_sums = nullptr;  // of a product that can't write its own output
  bf16 *reordered_input = nullptr;   // for a matrix whose columns are permuted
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

  // For TMA.
  CUtensorMap describe(const void *numbers, const TensorShape &shape);

  // Queues a kernel that follows the rules of dependent launch (see ptx.cuh).
  template <class Arguments>
  void launch(void (*kernel)(Arguments), LaunchShape shape, Arguments arguments) {
    launch_untyped(reinterpret_cast<const void *>(kernel), shape, &arguments);
  }
  void launch_untyped(const void *kernel, LaunchShape shape, void *arguments);
};

// The operations of backend.h, a file each, and the working memory that they need.
void run_embed(Gpu &gpu, const embed_op &op);
void run_add_norm(Gpu &gpu, const add_norm_op &op);
void run_route(Gpu &gpu, const route_op &op);
bool run_add_norm_route(Gpu &gpu, const add_norm_op &add_norm, const route_op &routes);
void run_linear(Gpu &gpu, const linear_op &op);
void run_attend(Gpu &gpu, const attend_op &op);
void run_refine(Gpu &gpu, const refine_op &op);
void run_sample(Gpu &gpu, const sample_op &op);
void run_combine_experts(Gpu &gpu, const combine_experts_op &op);
void run_sharded_sample(Gpu &gpu, const sharded_sample_op &op);

MUST_USE status reserve_add_norm(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_route(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_linear(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_attend(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_refine(Gpu &gpu, const backend_limits &limits);
MUST_USE status reserve_sample(Gpu &gpu, const backend_limits &limits);

// As `run_linear` for a dense matrix and up to 8 inputs, to the bit, but only some rows.
void multiply_listed_rows(Gpu &gpu, const linear_op &op, RowList list);

MUST_USE status place_matrices(Gpu &gpu, matrix *const *matrices, int count);
MUST_USE status place_and_offload(Gpu &gpu, const model_description &model, size_t size_bytes);

// Brings in the offloaded experts that a route operation chose, and points `routing` at them.
void fetch_experts(Gpu &gpu, const route_op &op);

inline const float *placed_or_null(const vector *weights) {
  return weights ? weights->placed : nullptr;
}
