// The ceiling over prefill: cuBLAS's rate on a large BF16 product, printed as one JSON object.
#include <cublasLt.h>

#include "tools/gpu/timing.cuh"

namespace {

constexpr size_t kTokens = 8192, kRows = 8192, kColumns = 2816;
constexpr size_t kWorkspaceBytes = 32 << 20;
constexpr size_t kNumbersInWord = 8;
constexpr int kProductsInSample = 4;  // so that the host's time to queue one is hidden

void require(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fprintf(stderr, "%s\n", cublasLtGetStatusString(status));
  exit(1);
}

struct Matrix {
  cublasLtMatrixLayout_t layout;
  uint4 *words;

  Matrix(size_t inner, size_t outer) : words(allocate_noise(inner * outer / kNumbersInWord, 0)) {
    require(cublasLtMatrixLayoutCreate(&layout, CUDA_R_16BF, inner, outer, inner));
  }
};

}  // namespace

int main() {
  Matrix weights(kColumns, kRows), inputs(kColumns, kTokens), outputs(kRows, kTokens);
  void *workspace = allocate_noise(kWorkspaceBytes / sizeof(uint4), 0);
  cublasLtHandle_t library;
  cublasLtMatmulDesc_t product;
  cublasOperation_t transposed = CUBLAS_OP_T;
  require(cublasLtCreate(&library));
  require(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  require(cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                         sizeof transposed));
  float one = 1, zero = 0;
  double us = median_microseconds(0, [&] {
    for (int i = 0; i < kProductsInSample; i++) {
      require(cublasLtMatmul(library, product, &one, weights.words, weights.layout, inputs.words,
                             inputs.layout, &zero, outputs.words, outputs.layout, outputs.words,
                             outputs.layout, nullptr, workspace, kWorkspaceBytes, 0));
    }
  });
  double operations = 2.0 * kProductsInSample * kTokens * kRows * kColumns;
  printf("{\"bf16_tflop_per_second\": %.0f}\n", operations / us / 1e6);
  return 0;
}
