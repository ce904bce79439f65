// Dense BF16 products of many inputs, through cuBLASLt.
//
// The library is large and slow to open, so a thread opens it while the weights load.
#pragma once

#include <cublasLt.h>

#include <future>
#include <map>
#include <tuple>

#include "cuda/gpu.cuh"
#include "cuda/linear/packed.cuh"

class Blas {
 public:
  explicit Blas(int device);
  ~Blas();

  // Waits for the library, and takes its working memory. Comes before any product.
  MUST_USE status reserve(Gpu &gpu);

  // sums[input][row] = W input + bias, with `sums_width` between inputs.
  MUST_USE status multiply(Gpu &gpu, const Packed &weights, const bf16 *input, int input_count,
                           float *sums, int sums_width);

 private:
  struct Library;
  MUST_USE status open(int device);

  std::unique_ptr<Library> library_;
  cublasLtHandle_t handle_ = nullptr;
  uint8_t *workspace_ = nullptr;
  std::shared_future<status> opened_;

  // By rows, columns, inputs, width of the sums, their alignment, and whether there is a bias.
  std::map<std::tuple<int, int, int, int, uint32_t, bool>, cublasLtMatmulAlgo_t> algorithms_;
};
