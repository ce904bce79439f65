#include "cuda/linear/blas.cuh"

#include <dlfcn.h>

#include <algorithm>
#include <bit>

namespace {

constexpr char kLibraryName[] = "libcublasLt.so.13";

status blas_status(cublasStatus_t result) {
  if (result == CUBLAS_STATUS_SUCCESS) return ok();
  return failure(STATUS_INTERNAL, "cuBLASLt failed with status %d", result);
}

// The runner loads steps whose sizes are this far apart (model/run/load.c).
constexpr int kLoadedStepRatio = 4;

// Up to one of eight counts between two powers of two.
int round_inputs(int count) {
  int unit = std::max(int(std::bit_floor(unsigned(count))) / 8, 16);
  return (count + unit - 1) / unit * unit;
}

uint32_t alignment_of(const void *sums) {
  return 1U << __builtin_ctzl(reinterpret_cast<uintptr_t>(sums) | 256);
}

struct Descriptors {
  cublasLtMatmulDescOpaque_t product;
  cublasLtMatrixLayoutOpaque_t a, b, c;
};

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

  status describe(const BlasProduct &asked, Descriptors &out) const {
    auto &[product, a, b, c] = out;
    TRY(blas_status(
        MatmulDescInit_internal(&product, sizeof product, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
    TRY(set(product, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
    if (asked.bias) {
      TRY(set(product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
      TRY(set(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, asked.bias));
    }
    if (asked.fp8) {
      TRY(set(product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
              CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
      TRY(set(product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
              CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
      TRY(set(product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, asked.row_scales));
      TRY(set(product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, asked.input_scales));
      TRY(set(product, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1}));
    }
    cudaDataType type = asked.fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
    TRY(describe(a, type, asked.columns, asked.rows, asked.weights_width));
    TRY(describe(b, type, asked.columns, asked.input_count, asked.input_width));
    return describe(c, asked.rounds ? CUDA_R_16BF : CUDA_R_32F, asked.rows, asked.input_count,
                    asked.sums_width);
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

status Blas::choose(const BlasProduct &asked, cublasLtMatmulAlgo_t *out) const {
  const Library &lt = *library_;
  Descriptors it;
  TRY(lt.describe(asked, it));
  // The other way to add up split sums is atomics, whose order varies.
  uint32_t fixed_order = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  cublasLtMatmulPreferenceOpaque_t wishes;
  TRY(blas_status(lt.MatmulPreferenceInit_internal(&wishes, sizeof wishes)));
  TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kBlasWorkspaceBytes));
  TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, fixed_order));
  TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(asked.sums)));
  TRY(lt.set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(asked.sums)));
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  TRY(blas_status(lt.MatmulAlgoGetHeuristic(handle_, &it.product, &it.a, &it.b, &it.c, &it.c,
                                            &wishes, 1, &best, &found)));
  *out = best.algo;
  return blas_status(found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
}

status Blas::multiply(const BlasProduct &asked, cudaStream_t stream) {
  TRY(opened_.get());
  Shape &shape =
      shapes_[{asked.rows, asked.columns, asked.fp8, asked.weights_width, !asked.bias,
               asked.input_width, asked.sums_width, asked.rounds, int(alignment_of(asked.sums))}];
  shape.example = asked;
  shape.fewest_inputs = std::min(shape.fewest_inputs, asked.input_count);
  BlasProduct rounded = asked;
  rounded.input_count = round_inputs(asked.input_count);
  if (!shape.algorithms.contains(rounded.input_count)) {
    cublasLtMatmulAlgo_t best;
    TRY(choose(rounded, &best));
    shape.algorithms[rounded.input_count] = best;
  }
  Descriptors it;
  TRY(library_->describe(asked, it));
  auto launch = [&](const cublasLtMatmulAlgo_t &algorithm) {
    const float one = 1;
    const float zero = 0;
    return library_->Matmul(handle_, &it.product, &one, asked.weights, &it.a, asked.input, &it.b,
                            &zero, asked.sums, &it.c, asked.sums, &it.c, &algorithm,
                            asked.workspace, kBlasWorkspaceBytes, stream);
  };
  cublasStatus_t result = launch(shape.algorithms[rounded.input_count]);
  if (result != CUBLAS_STATUS_NOT_SUPPORTED) return blas_status(result);
  cublasLtMatmulAlgo_t exact;  // cuBLASLt does not promise that an algorithm suits another count.
  TRY(choose(asked, &exact));
  return blas_status(launch(exact));
}

status Blas::load_kernels(cudaStream_t capturing) {
  for (auto &[key, shape] : shapes_) {
    if (shape.algorithms.empty()) continue;
    BlasProduct product = shape.example;
    int fewest = shape.fewest_inputs, most = shape.algorithms.rbegin()->first;
    for (int inputs = round_inputs(fewest / kLoadedStepRatio + 1); inputs < most;
         inputs = round_inputs(inputs + 1)) {
      product.input_count = inputs;
      if (!shape.algorithms.contains(inputs)) TRY(multiply(product, capturing));
    }
    shape.fewest_inputs = fewest;
  }
  return ok();
}
