// The codecs of integer codes. These need no conversion: a byte put into the mantissa of a power of
// two is that power plus the byte.
#pragma once

#include "cuda/linear/codec.cuh"

// 32768 + a byte of a word, or 128 + a byte below 128.
template <int kBits>
__device__ inline float biased_byte(uint32_t bytes, int which) {
  return __uint_as_float(kBits == 8 ? __byte_perm(bytes, 0x47000000, 0x7404 | which << 4)
                                    : __byte_perm(bytes, 0x43000000, 0x7044 | which << 8));
}

// 128 + each of a row's codes 2 * index and 2 * index + 1, as BF16.
template <class Code>
__device__ inline uint32_t biased_pair(const Code &codes, int half, int index) {
  return __byte_perm(codes.quad(half, index / 2), 0x43, index % 2 ? 0x4342 : 0x4140);
}

// One group's scales, with its offsets or its zeros: no encoding has both.
template <class Scales>
struct Terms : Scales {
  uint32_t zeros;

  __device__ void load(const Packed &weights, GroupIndex at) {
    Scales::load(weights, at);
    if (Scales::kOffsets) return;
    zeros = weights.scheme.zero * 0x101;
    if (weights.scheme.has_zeros) zeros = load_entry<uint16_t>(weights, PLANE_ZEROS, at.group);
  }

  // A weight is (biased code - pivot) * scale + offset. The smaller bias goes into the offset, at
  // no loss that a BF16 would show.
  struct Line {
    float pivot, scale, offset;
  };
  template <int kBits>
  __device__ Line line(const Packed &weights, int half) const {
    Line all = {biased_byte<kBits>(Scales::kOffsets ? 0 : zeros, half), this->scale(weights, half),
                Scales::kOffsets ? this->offset(weights, half) : -0.0F};
    return kBits == 8 ? all : Line{0, all.scale, fmaf(-all.pivot, all.scale, all.offset)};
  }

  // Widens pairs [first, end) of a row, in FP32.
  template <class Code>
  __device__ void widen(const Packed &weights, const Code &codes, int half, int first, int end,
                        uint32_t (&pairs)[8]) const {
    Line own = line<Code::kCodeBits>(weights, half);
    auto weight = [&](int column) {
      float code = biased_byte<Code::kCodeBits>(codes.quad(half, column / 4), column % 4);
      return fmaf(code - own.pivot, own.scale, own.offset);
    };
#pragma unroll
    for (int i = first; i < end; i++) pairs[i] = pack_pair(weight(2 * i), weight(2 * i + 1));
  }
};

// Any integers.
template <class Code, class Scales>
struct AffineCodec : ScaledCodec<Code, Terms<Scales>> {
  __device__ void widen(const Packed &weights, int half, uint32_t (&pairs)[8]) const {
    this->scales.widen(weights, this->codes, half, 0, 8, pairs);
  }
};

// Integers of up to 6 bits without offsets, widened two at a time.
template <class Code, class Scales>
struct NarrowCodec : ScaledCodec<Code, Terms<Scales>> {
  __device__ void widen(const Packed &weights, int half, uint32_t (&pairs)[8]) const {
    SplitScale scale(this->scales.scale(weights, half));
    uint32_t minus_zero = __byte_perm(this->scales.zeros, 0xc3, half ? 0x4141 : 0x4040);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      pairs[i] =
          scale.times(pair_fma(biased_pair(this->codes, half, i), kPowerOfTwo<0>, minus_zero));
    }
  }
};

// Integers that are so narrow that widening them would take longer than reading them. With few
// inputs the tensor cores multiply the bare codes, 32 columns of one group at a time, and the
// group's terms apply to those sums. That takes the lane's columns in two runs, as in dense rows.
template <class Code, class Scales>
struct GroupedCodec : ScaledCodec<Code, Terms<Scales>> {
  Terms<Scales> later_scales;

  __device__ static int chunk(int t, int i) {
    return DenseCodec::chunk(t, i);
  }

  __device__ void load(const Packed &weights, const Cursor<GroupedCodec> &at, int ahead) {
    ScaledCodec<Code, Terms<Scales>>::load(weights, at, ahead);
    later_scales.load(weights, at.group(weights, ahead, 1));
  }

  __device__ void widen(const Packed &weights, int half, uint32_t (&pairs)[8]) const {
    this->scales.widen(weights, this->codes, half, 0, 4, pairs);
    later_scales.widen(weights, this->codes, half, 4, 8, pairs);
  }

  __device__ void multiply(const Packed &weights, float (&sums)[4], const uint4 (&input)[2]) const {
    const uint32_t ones[4] = {kPowerOfTwo<0>, kPowerOfTwo<0>, kPowerOfTwo<0>, kPowerOfTwo<0>};
#pragma unroll
    for (int run = 0; run < 2; run++) {
      uint32_t codes[2][4];
#pragma unroll
      for (int i = 0; i < 8; i++)
        codes[i / 4][i % 4] = biased_pair(this->codes, i % 2, 4 * run + i / 2);
      float products[4] = {}, totals[4] = {};
      mma(products, codes[0], input[run].x, input[run].y);
      mma(totals, ones, input[run].x, input[run].y);
      mma(products, codes[1], input[run].z, input[run].w);
      mma(totals, ones, input[run].z, input[run].w);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        auto line =
            (run ? later_scales : this->scales).template line<Code::kCodeBits>(weights, i / 2);
        sums[i] = fmaf(line.offset, totals[i], fmaf(line.scale, products[i], sums[i]));
      }
    }
  }
};
