#include "cuda/linear/kernels.cuh"

const Kernels *dense_kernels(number_type scale) {
  return scale == NUMBER_NONE ? kernels_of<DenseCodec>() : nullptr;
}
