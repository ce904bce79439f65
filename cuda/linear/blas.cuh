// Products of row-major matrices, through cuBLASLt.
//
// The library is large and slow to open, so a thread opens it while the weights load.
#pragma once

#include <cublasLt.h>

#include <climits>
#include <future>
#include <map>

#include "cuda/linear/packed.cuh"
#include "cuda/plan/planner.cuh"

constexpr size_t kBlasWorkspaceBytes = size_t{32} << 20;  // what NVIDIA advises for Hopper

// sums[input][row] = W input + bias. A width is the distance between two rows, in numbers.
struct BlasProduct {
  int rows;
  int columns;
  bool fp8;  // Weights and inputs are E4M3, and both have scales. Otherwise they are BF16.
  const void *weights;
  int weights_width;
  const float *row_scales;
  const float *bias;  // or NULL
  const void *input;
  int input_count;
  int input_width;
  const float *input_scales;
  void *sums;
  int sums_width;
  bool rounds;  // the sums to BF16
  void *workspace;
};

class Blas {
 public:
  explicit Blas(int device);
  ~Blas();

  // The first call waits for the library to open.
  MUST_USE status multiply(const BlasProduct &asked, cudaStream_t stream);

  // Loads every kernel that the matrices multiplied so far could need, for any count of inputs up
  // to their largest. The stream must be capturing a graph that never runs.
  MUST_USE status load_kernels(cudaStream_t capturing);

 private:
  struct Library;

  // cuBLASLt has hundreds of kernels, and loads each as it first launches it. So like counts of
  // inputs share one algorithm, and few are left to load.
  struct Shape {
    BlasProduct example;
    int fewest_inputs = INT_MAX;
    std::map<int, cublasLtMatmulAlgo_t> algorithms;  // by the count of inputs, rounded up
  };

  MUST_USE status choose(const BlasProduct &asked, cublasLtMatmulAlgo_t *out) const;
  MUST_USE status open(int device);

  std::unique_ptr<Library> library_;
  cublasLtHandle_t handle_ = nullptr;
  std::shared_future<status> opened_;

  // Keyed by the alignment of a product's sums, and all its fields but addresses and input count.
  std::map<std::array<int, 9>, Shape> shapes_;
};
