#include "cuda/linear/blas.cuh"

#include <dlfcn.h>

namespace {

constexpr char kLibraryName[] = "libcublasLt.so.13";

status blas_status(cublasStatus_t result) {
  if (result == CUBLAS_STATUS_SUCCESS) return ok();
  return failure(STATUS_INTERNAL, "cuBLASLt failed with status %d", result);
}

}  // namespace

#define FUNCTION(name) \
  decltype(&cublasLt##name) name = reinterpret_cast<decltype(name)>(dlsym(file, "cublasLt" #name))

struct Blas::Library {
  void *file;
  FUNCTION(Create);
  FUNCTION(Destroy);
  FUNCTION(Matmul);
  FUNCTION(MatmulAlgoGetHeuristic);
  FUNCTION(MatmulDescInit_internal);
  FUNCTION(MatmulDescSetAttribute);
  FUNCTION(MatmulPreferenceInit_internal);
  FUNCTION(MatmulPreferenceSetAttribute);
  FUNCTION(MatrixLayoutInit_internal);

  // cuBLASLt is column-major, so each of our rows is one of its columns.
  status describe(cublasLtMatrixLayoutOpaque_t &layout, cudaDataType type, int width, int rows,
                  int stride) const {
    return blas_status(
        MatrixLayoutInit_internal(&layout, sizeof layout, type, width, rows, stride));
  }

  template <class Value>
  status set(cublasLtMatmulDescOpaque_t &product, cublasLtMatmulDescAttributes_t key,
             Value value) const {
    return blas_status(MatmulDescSetAttribute(&product, key, &value, sizeof value));
  }

  template <class Value>
  status set(cublasLtMatmulPreferenceOpaque_t &wishes, cublasLtMatmulPreferenceAttributes_t key,
             Value value) const {
    return blas_status(MatmulPreferenceSetAttribute(&wishes, key, &value, sizeof value));
  }
};

Blas::Blas(int device) : opened_(std::async(std::launch::async, &Blas::open, this, device)) {}

Blas::~Blas() {
  opened_.wait();
  if (handle_) library_->Destroy(handle_);
}

status Blas::open(int device) {
  void *file = dlopen(kLibraryName, RTLD_LAZY);
  if (!file) return failure(STATUS_FAILED_PRECONDITION, "opening cuBLASLt: %s", dlerror());
  library_.reset(new Library{file});
  TRY(cuda_status(cudaSetDevice(device), "selecting the device"));
  return blas_status(library_->Create(&handle_));
}

status Blas::multiply(const BlasProduct &asked, cudaStream_t stream) {
  TRY(opened_.get());
  const Library &lt = *library_;
  cublasLtMatmulDescOpaque_t product;
  cublasLtMatrixLayoutOpaque_t a, b, c;
  TRY(blas_status(
      lt.MatmulDescInit_internal(&product, sizeof product, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  TRY(lt.set(product, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  if (asked.bias) {
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, asked.bias));
  }
  bool alpha = !asked.fp8 && asked.row_scales;
  if (alpha) {
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_POINTER_MODE,
               CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO));
  }
  if (asked.fp8) {
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
               CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
               CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, asked.row_scales));
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, asked.input_scales));
    TRY(lt.set(product, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(knob("FAST", 1))));
  }
  cudaDataType type = asked.fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  TRY(lt.describe(a, type, asked.columns, asked.rows, asked.weights_width));
  TRY(lt.describe(b, type, asked.columns, asked.input_count, asked.input_width));
  TRY(lt.describe(c, asked.rounds ? CUDA_R_16BF : CUDA_R_32F, asked.rows, asked.input_count,
                  asked.sums_width));

  uint32_t alignment = 1U << __builtin_ctzl(reinterpret_cast<uintptr_t>(asked.sums) | 256);
  std::array<int, 11> key = {asked.rows,
                             asked.columns,
                             asked.fp8,
                             asked.weights_width,
                             !asked.bias,
                             asked.input_count,
                             asked.input_width,
                             asked.sums_width,
                             asked.rounds,
                             int(alignment),
                             alpha};
  if (!algorithms_.contains(key)) {
    // The other way to add up split sums is atomics, whose order varies.
    uint32_t fixed_order = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    cublasLtMatmulPreferenceOpaque_t wishes;
    TRY(blas_status(lt.MatmulPreferenceInit_internal(&wishes, sizeof wishes)));
    TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kBlasWorkspaceBytes));
    TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, fixed_order));
    TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment));
    TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    TRY(blas_status(
        lt.MatmulAlgoGetHeuristic(handle_, &product, &a, &b, &c, &c, &wishes, 1, &best, &found)));
    if (!found) TRY(blas_status(CUBLAS_STATUS_NOT_SUPPORTED));
    algorithms_[key] = best.algo;
  }
  const float one = 1;
  const float zero = 0;
  return blas_status(lt.Matmul(handle_, &product, alpha ? asked.row_scales : &one, asked.weights,
                               &a, asked.input, &b, &zero, asked.sums, &c, asked.sums, &c,
                               &algorithms_[key], asked.workspace, kBlasWorkspaceBytes, stream));
}
