#include "cuda/linear/codecs/iq4.cuh"

#include "cuda/linear/packed_codecs.cuh"

const Kernels *iq4_kernels(const encoding &scheme) {
  if (scheme.group % 32) return nullptr;
  if (scheme.scale == NUMBER_F16) return kernels_of<ScaledCodec<Iq4, BlockScales>>();
  if (scheme.scale != NUMBER_INT8) return nullptr;
  return kernels_of<ScaledCodec<Iq4, TwoLevelScales<32, false>>>();
}
