// The kinds of scales that go with 8-bit floats and with integers.
#pragma once

#include "cuda/linear/kernels.cuh"
#include "cuda/linear/packed_codecs.cuh"

template <class Code, class Scales>
const Kernels *kernels_with() {
  using Codec =
      std::conditional_t<Scales::kOffsets, AffineCodec<Code, Scales>, ScaledCodec<Code, Scales>>;
  return kernels_of<Codec>();
}

template <class Code, bool kOffsets>
const Kernels *plain_kernels(const encoding &scheme) {
  bool is_short =
      scheme.scale == NUMBER_NONE || scheme.scale == NUMBER_F16 || scheme.scale == NUMBER_BF16;
  if (is_short && scheme.group % 32 == 0)
    return kernels_with<Code, PlainScales<__half, kOffsets>>();
  if (!is_short && scheme.scale != NUMBER_F32) return nullptr;
  return kernels_with<Code, PlainScales<float, kOffsets>>();
}

template <int kExponentBits>
const Kernels *float8_kernels(const encoding &scheme) {
  using Code = Float8<kExponentBits>;
  if (scheme.scale != NUMBER_E8M0) return plain_kernels<Code, false>(scheme);
  return scheme.group % 32 ? nullptr : kernels_of<ExactCodec<Code, E8m0Scales>>();
}

// GGUF's mixes hold v in this, beside q and k in Q4_K or Q5_K.
using Q6KCodec = ScaledCodec<Unsigned<6>, TwoLevelScales<16, false>>;

template <int kBits>
const Kernels *integer_kernels(const encoding &scheme) {
  using Code = Unsigned<kBits>;
  if (scheme.has_offsets && (scheme.zero || scheme.has_zeros)) return nullptr;
  if constexpr (kBits == 2) {
    if (scheme.scale == NUMBER_UINT4 && scheme.has_offsets) return kernels_of<Q2KCodec>();
  }
  if (scheme.scale == NUMBER_INT8) {
    if constexpr (kBits == 3) {
      if (scheme.zero == Q3KCodec::kZero && !scheme.has_zeros) return kernels_of<Q3KCodec>();
    }
    if constexpr (kBits == 4 || kBits == 5) {
      if (scheme.has_offsets && scheme.group % 32 == 0)
        return kernels_of<AffineCodec<Code, TwoLevelScales<32, true>>, Q6KCodec>();
    }
    if constexpr (kBits == 6) {
      if (!scheme.has_offsets && !scheme.has_zeros) return kernels_of<Q6KCodec, Q6KCodec>();
    }
  }
  return scheme.has_offsets ? plain_kernels<Code, true>(scheme)
                            : plain_kernels<Code, false>(scheme);
}
