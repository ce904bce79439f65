// The types of scale that go with 8-bit floats and with integers.
#pragma once

#include "cuda/linear/kernels.cuh"

template <template <class, class> class Codec, class Code>
const Kernels *kernels_with_float_scales(number_type scale) {
  if (scale == NUMBER_F32) return kernels_of<Codec<Code, FloatScales>>();
  bool is_short = scale == NUMBER_NONE || scale == NUMBER_F16 || scale == NUMBER_BF16;
  return is_short ? kernels_of<Codec<Code, ShortScales>>() : nullptr;
}

template <int kExponentBits>
const Kernels *float8_kernels(number_type scale) {
  using Code = Float8<kExponentBits>;
  if (scale == NUMBER_E8M0) return kernels_of<ExactCodec<Code, E8m0Scales>>();
  return kernels_with_float_scales<FloatCodec, Code>(scale);
}

template <int kBits>
const Kernels *integer_kernels(number_type scale) {
  if constexpr (kBits >= 4 && kBits <= 6) {
    if (scale == NUMBER_INT8) return kernels_of<IntegerCodec<Unsigned<kBits>, TwoLevelScales>>();
  }
  return kernels_with_float_scales<IntegerCodec, Unsigned<kBits>>(scale);
}
