// Dense BF16 products of many inputs, through cuBLASLt.
//
// The library is large and slow to open, so a thread opens it while the weights load.
#pragma once

#include <cublasLt.h>

#include <future>
#include <map>
#include <tuple>

#include "cuda/linear/packed.cuh"
#include "cuda/plan/planner.cuh"

constexpr size_t kBlasWorkspaceBytes = size_t{32} << 20;  // what NVIDIA advises for Hopper

// sums[input][row] = W input + bias, with `sums_width` between inputs.
struct BlasProduct {
  Packed weights;
  const bf16 *input;
  int input_count;
  float *sums;
  int sums_width;
  void *workspace;
};

class Blas {
 public:
  explicit Blas(int device);
  ~Blas();

  // The first waits for the library.
  MUST_USE status multiply(const BlasProduct &asked, cudaStream_t stream);

 private:
  struct Library;
  MUST_USE status open(int device);

  std::unique_ptr<Library> library_;
  cublasLtHandle_t handle_ = nullptr;
  std::shared_future<status> opened_;

  // By rows, columns, inputs, width of the sums, their alignment, and whether there is a bias.
  std::map<std::tuple<int, int, int, int, uint32_t, bool>, cublasLtMatmulAlgo_t> algorithms_;
};
