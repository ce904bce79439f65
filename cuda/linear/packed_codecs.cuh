// The codecs of quantized weights: a kind of codes (codes.cuh) with a kind of terms (terms.cuh).
#pragma once

#include "cuda/linear/codec.cuh"
#include "cuda/linear/terms.cuh"

// Its widened weights are its codes' pairs, times 2^kLift, times its scales.
//
// The tensor cores can also multiply the bare pairs, and the terms then apply to those sums. The
// input is lifted for that, or the products would underflow.
template <class CodeKind, class TermKind, int kLift>
struct PackedCodec {
  using Terms = TermKind;
  static constexpr bool kIntegers = requires { &CodeKind::quad; };
  static constexpr bool kLiftsFew = Terms::kOffsets;
  static constexpr int kInputLift = 64;
  static constexpr float kLiftedFactor = exact_power(kLift - kInputLift);
  static constexpr int kUnitBytes = unit_bytes(CodeKind::kCodeBits);
  static constexpr int kSpans = kUnitColumns / Terms::kSpan;
  static constexpr int kSpanSteps = Terms::kSpan / kStepColumns;
  const Packed &weights;
  const uint8_t *stage;
  CodeKind codes;
  Terms terms;

  __device__ PackedCodec(const Packed &weights, const uint8_t *stage)
      : weights(weights), stage(stage) {
    terms.open(weights, stage);
  }

  __device__ void load(uint32_t unit) {
    codes.load(stage + weights.term_bytes + unit * kUnitBytes);
    terms.load(weights, stage, unit);
  }

  __device__ static int span_of(int index) {
    return index / 2 / kSpanSteps;
  }

  // Units past the last are finite whatever their bits, and meet zeros, so one branch is enough.
  __device__ static bool takes(int unit, int units) {
    return unit != 2 || unit < units;
  }

  template <class Pair>
  __device__ static void multiply_step(float (&sums)[4], int step, const UnitInputs &input,
                                       Pair pair) {
    int i = 2 * step;
    mma(sums, {pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1)}, input[step][0],
        input[step][1]);
  }

  // A warp lifts one stage of an input in place, and writes its totals after it: what pairs of
  // code 1 would sum to.
  __device__ static void lift_input(uint8_t *stage) {
    constexpr int kSpanLanes = Terms::kSpan / 8;
    uint32_t pairs[4];
    load_words<4>(pairs, stage + 16 * lane_index());
    int lead = 0;
    if constexpr (kIntegers) {
      float total = 0;
#pragma unroll
      for (uint32_t pair : pairs) total += first_of(pair) + second_of(pair);
      reinterpret_cast<float *>(stage + kStageInputBytes)[lane_index() / kSpanLanes] =
          lane_sum<1, kSpanLanes>(total) * exact_power(kInputLift - CodeKind::kDeficit);
      lead = CodeKind::lead(lane_index() / 2 % kUnitSteps);
    }
#pragma unroll
    for (uint32_t &pair : pairs) pair = pair_product(pair, power_pair(kInputLift - lead));
    reinterpret_cast<uint4 *>(stage)[lane_index()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // A whole stage for one lifted input, which leaves seven columns of a product free. Each span
  // takes a column of its own and has zeros in the others, so lane 4g + t ends with the spans of
  // unit t, and no two lanes decode the same terms. It adds to sums 0 and 2.
  __device__ void multiply_one(float (&sums)[4], int units, const uint8_t *input,
                               const uint8_t *zeros) {
    float products[kSpans / 2][4] = {};
    const uint8_t *own_unit = input + lane_index() % 8 / 2 * kUnitColumns * sizeof(bf16);
#pragma unroll
    for (int unit = 0; unit < kStageUnits; unit++) {
      if (!takes(unit, units)) break;
      UnitInputs columns;
      codes.load(stage + weights.term_bytes + unit * kUnitBytes);
      load_unit_inputs(columns, [&](int chunk) {
        bool own = lane_index() % 8 == 2 * unit + chunk / (2 * kSpanSteps) % 2;
        return own ? own_unit + 16 * chunk : zeros;
      });
#pragma unroll
      for (int step = 0; step < kUnitSteps; step++) {
        multiply_step(products[step / kSpanSteps / 2], step, columns,
                      [&](int half, int i) { return codes.pair(half, i); });
      }
    }
    float totals[kSpans];
    if (kIntegers)
      load_words<kSpans>(totals, input + kStageInputBytes + lane_index() % 4 * sizeof totals);
    terms.load(weights, stage, lane_index() % 4);
#pragma unroll
    for (int i = 0; i < 2 * kSpans; i++) {
      int span = i / 2, half = i % 2;
      float product = products[span / 2][2 * half + span % 2];
      if constexpr (Terms::kOffsets) {
        sums[2 * half] += terms.offset(span, half) * totals[span];
      } else if constexpr (kIntegers) {
        product += one_of(terms.minus_zero(span), half) * (64 * totals[span]);
      }
      sums[2 * half] += terms.scale(span, half) * product;
    }
  }

  // Multiplies by pair(half, i), a span at a time, and scales those sums.
  template <class Pair>
  __device__ void multiply_spans(float (&sums)[4], const UnitInputs &input, Pair pair) const {
#pragma unroll
    for (int span = 0; span < kSpans; span++) {
      float products[4] = {};
#pragma unroll
      for (int step = span * kSpanSteps; step < (span + 1) * kSpanSteps; step++) {
        multiply_step(products, step, input, pair);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = fmaf(terms.scale(span, i / 2), products[i], sums[i]);
    }
  }
};

// Float codes with scales of one byte. Each product is exact.
template <class Code, class Terms>
struct ExactCodec : PackedCodec<Code, Terms, 0> {
  using ExactCodec::PackedCodec::PackedCodec;
  static constexpr int kDeficit = Code::kDeficit - Terms::kSurplus;

  __device__ uint32_t widen(int half, int index) const {
    uint32_t scales = this->terms.pair(this->span_of(index));
    return pair_product(this->codes.pair(half, index), twice(scales, half));
  }
};

// Codes, less a zero if they are integers, times a wider scale.
template <class Code, class Terms>
struct ScaledCodec : PackedCodec<Code, Terms, MIN(Code::kDeficit, 127)> {
  using ScaledCodec::PackedCodec::PackedCodec;
  static constexpr int kLift = MIN(Code::kDeficit, 127);
  static constexpr int kDeficit = Code::kDeficit - kLift;

  // Exact in BF16.
  __device__ uint32_t unscaled(int half, int index) const {
    uint32_t pair = this->codes.pair(half, index);
    if constexpr (ScaledCodec::kIntegers) {
      uint32_t minus_zeros = this->terms.minus_zero(this->span_of(index));
      return pair_fma(pair, power_pair(kLift - Code::lead(index / 2)), twice(minus_zeros, half));
    } else {
      return pair_product(pair, power_pair(kLift));
    }
  }

  // The scale is its nearest BF16 plus a remainder, whose product is too small for its own rounding
  // to matter.
  __device__ uint32_t widen(int half, int index) const {
    float first = this->terms.scale(this->span_of(index), 0);
    float second = this->terms.scale(this->span_of(index), 1);
    uint32_t most = pack_pair(first, second);
    uint32_t remainder = pack_pair(first - first_of(most), second - second_of(most));
    uint32_t pair = unscaled(half, index);
    return pair_fma(pair, twice(most, half), pair_product(pair, twice(remainder, half)));
  }

  __device__ void multiply(float (&sums)[4], const UnitInputs &input) const {
    this->multiply_spans(sums, input, [&](int half, int i) { return unscaled(half, i); });
  }
};

// Integers times a scale, plus an offset.
//
// With few inputs the tensor cores multiply the bare codes, and then the offsets by the totals of
// the inputs' spans, once for a whole stage.
template <class Code, class Terms>
struct AffineCodec : PackedCodec<Code, Terms, Code::kDeficit> {
  using AffineCodec::PackedCodec::PackedCodec;
  static constexpr int kDeficit = 0;

  // A code in the mantissa of a power of two is that power plus the code. 128 can go into the
  // offset, at no loss that a BF16 would show.
  __device__ uint32_t widen(int half, int index) const {
    constexpr bool kWide = Code::kCodeBits == 8;
    float scale = this->terms.scale(this->span_of(index), half);
    float offset = this->terms.offset(this->span_of(index), half);
    uint32_t quad = this->codes.quad(half, index / 2);
    auto weight = [&](int byte) {
      float code = kWide
                       ? __uint_as_float(__byte_perm(quad, 0x47000000, 0x7404 | byte << 4)) - 32768
                       : __uint_as_float(__byte_perm(quad, 0x43000000, 0x7044 | byte << 8));
      return fmaf(code, scale, kWide ? offset : fmaf(-128, scale, offset));
    };
    return pack_pair(weight(index % 2), weight(index % 2 + 2));
  }

  // Lane 4g + t brings the offsets of unit t, and input g's totals. Each is a TF32 and a remainder.
  __device__ void add_offsets(float (&sums)[4], const uint8_t *totals) {
    constexpr int kSpans = AffineCodec::kSpans;
    auto remainder = [](uint32_t bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000U));
    };
    uint32_t own[kSpans];
    load_words<kSpans>(own, totals + lane_index() % 4 * sizeof own);
    this->terms.load(this->weights, this->stage, lane_index() % 4);
#pragma unroll
    for (int span = 0; span < kSpans; span += 2) {
      uint32_t offsets[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        offsets[i] = __float_as_uint(this->terms.offset(span + i / 2, i % 2));
      mma_tf32(sums, offsets, own[span], own[span + 1]);
      mma_tf32(sums, offsets, remainder(own[span]), remainder(own[span + 1]));
      if constexpr (!std::is_same_v<Terms, PlainTerms<__half, true>>) {
#pragma unroll
        for (uint32_t &offset : offsets) offset = remainder(offset);
        mma_tf32(sums, offsets, own[span], own[span + 1]);
      }
    }
  }

  __device__ void multiply(float (&sums)[4], const UnitInputs &input) const {
    this->multiply_spans(sums, input, [&](int half, int i) { return this->codes.pair(half, i); });
  }
};
