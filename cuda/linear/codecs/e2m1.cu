#include "cuda/linear/kernels.cuh"
#include "cuda/linear/packed_codecs.cuh"

const Kernels *e2m1_kernels(const encoding &scheme) {
  if (scheme.scale == NUMBER_E4M3) return kernels_of<ExactCodec<E2m1, E4m3Scales>>();
  if (scheme.scale != NUMBER_E8M0 || scheme.group % 32) return nullptr;
  return kernels_of<ExactCodec<E2m1, E8m0Scales>>();
}
