// The types of scale that go with 8-bit floats and with integers.
#pragma once

#include "cuda/linear/integers.cuh"
#include "cuda/linear/kernels.cuh"

inline bool has_short_scales(const encoding &scheme) {
  return scheme.scale == NUMBER_NONE || scheme.scale == NUMBER_F16 || scheme.scale == NUMBER_BF16;
}

template <int kExponentBits>
const Kernels *float8_kernels(const encoding &scheme) {
  using Code = Float8<kExponentBits>;
  if (scheme.scale == NUMBER_E8M0) return kernels_of<ExactCodec<Code, E8m0Scales>>();
  if (scheme.scale == NUMBER_F32) return kernels_of<FloatCodec<Code, FloatScales<false>>>();
  return has_short_scales(scheme) ? kernels_of<FloatCodec<Code, ShortScales<false>>>() : nullptr;
}

template <int kBits, class Scales>
const Kernels *kernels_of_integers() {
  if constexpr (kBits == 8 || Scales::kOffsets) {
    return kernels_of<AffineCodec<Unsigned<kBits>, Scales>>();
  } else {
    return kernels_of<NarrowCodec<Unsigned<kBits>, Scales>>();
  }
}

template <int kBits, bool kOffsets>
const Kernels *integer_kernels_with(const encoding &scheme) {
  using Code = Unsigned<kBits>;
  bool two_level = scheme.scale == NUMBER_INT8;
  if constexpr (kBits == 4 || kBits == 5) {
    if (has_grouped_codes(scheme)) {
      if (two_level && kOffsets) return kernels_of<GroupedCodec<Code, TwoLevelScales<true>>>();
      if (scheme.scale == NUMBER_F16)
        return kernels_of<GroupedCodec<Code, ShortScales<kOffsets, NUMBER_F16>>>();
      if (scheme.scale == NUMBER_BF16)
        return kernels_of<GroupedCodec<Code, ShortScales<kOffsets, NUMBER_BF16>>>();
      return nullptr;
    }
  }
  if constexpr (kBits == 6 && !kOffsets) {
    if (two_level) return kernels_of_integers<kBits, TwoLevelScales<false>>();
  }
  if (scheme.scale == NUMBER_F32) return kernels_of_integers<kBits, FloatScales<kOffsets>>();
  return has_short_scales(scheme) ? kernels_of_integers<kBits, ShortScales<kOffsets>>() : nullptr;
}

template <int kBits>
const Kernels *integer_kernels(const encoding &scheme) {
  if (!scheme.has_offsets) return integer_kernels_with<kBits, false>(scheme);
  return scheme.zero || scheme.has_zeros ? nullptr : integer_kernels_with<kBits, true>(scheme);
}
