#include "cuda/linear/kernels.cuh"

const Kernels *dense_kernels(const encoding &scheme) {
  return scheme.scale == NUMBER_NONE ? kernels_of<DenseCodec>() : nullptr;
}
