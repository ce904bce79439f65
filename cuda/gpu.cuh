// One GPU as the backend holds it: its streams, its memory, and its graphs.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "cuda/plan/planner.cuh"

struct Graph {
  cudaGraphExec_t executable;
  uint64_t last_launch;  // by `Gpu::graph_launches`
};

struct Gpu : backend {
  Card card = {};
  int ordinal = 0;  // -1 where it is simulated
  cudaStream_t stream = nullptr;
  cudaEvent_t events[EVENT_LIMIT] = {};
  status first_failure = ok();

  // The host tier's.
  cudaStream_t copy_streams[DIRECTION_COUNT] = {};
  cudaEvent_t copy_events[DIRECTION_COUNT] = {};

  size_t allocated_bytes = 0;
  std::unordered_map<void *, size_t> allocations;  // with the bytes that each takes of the card
  std::vector<void *> host_allocations;
  std::vector<std::shared_ptr<placed_matrix>> matrices;
  std::unordered_set<const void *> loaded_kernels;

  // By graph key.
  std::unordered_map<uint64_t, Graph> graphs;
  std::unordered_map<uint64_t, int> misses;  // since a graph was last evicted
  uint64_t graph_launches = 0;

  Resources resources;
  PerBuffer<size_t> buffer_bytes = {};
  std::shared_ptr<Blas> blas;
  std::shared_ptr<Offload> offload;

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
  void release(void *memory);

  // Plans operations in the buffers that `reserve` has allocated. A failure is kept for `wait`.
  Plan plan(std::span<const any_op> ops);

  // Queues a launch on the main stream, or adds it to the graph that is being captured there.
  void queue_launch(const Launch &launch);
};

// The backend's table. A simulated card replaces the entries that need a device.
backend gpu_table();
status reserve_buffers(Gpu &gpu, std::span<const any_op> ops);

// The driver deals out large allocations in pages of 2 MB.
inline size_t allocation_bytes(size_t size_bytes) {
  return ROUND_UP(MAX(size_bytes, 1), size_bytes > 1 << 20 ? size_t{2} << 20 : 512);
}

// The backend's `place` and `finish_placing`.
MUST_USE status allocate_matrices(Gpu &gpu, std::span<matrix *const> matrices);
MUST_USE status read_matrices(Gpu &gpu, std::span<matrix *const> matrices,
                              const std::function<status()> &meanwhile);

MUST_USE status place_and_offload(Gpu &gpu, std::span<const expert_banks> layers,
                                  size_t size_bytes);

// run.cu
void run_ops(Gpu &gpu, std::span<const any_op> ops, uint64_t graph_key);
void load_kernels_of(Gpu &gpu, std::span<const any_op> ops);
void drop_graphs(Gpu &gpu);
status encode_tensor_map(const void *numbers, const TensorShape &shape, CUtensorMap *out);
