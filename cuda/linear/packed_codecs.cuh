// The codecs of quantized weights: a kind of codes (codes.cuh) with a kind of scales (scales.cuh).
#pragma once

#include "cuda/linear/codec.cuh"
#include "cuda/linear/scales.cuh"

// The totals of an input's subgroups in one stage. Lane 4g + t loads those of unit t.
template <int kSubgroups>
struct FloatTotals {
  float own[kSubgroups];

  __device__ static void store(uint8_t *totals, int subgroup, float total) {
    reinterpret_cast<float *>(totals)[subgroup] = total;
  }
  __device__ void load(const uint8_t *totals) {
    load_words<kSubgroups>(own, totals + lane_index() % 4 * sizeof own);
  }
};

// The same for four subgroups, each as a BF16 and a remainder, which the tensor cores can take.
struct SplitTotals {
  uint32_t pairs[2][2];  // [most, remainder][subgroup / 2]

  __device__ static void store(uint8_t *totals, int subgroup, float total) {
    bf16 *own = reinterpret_cast<bf16 *>(totals) + subgroup / 4 * 8 + subgroup % 4;
    bf16 most = total;
    own[0] = most;
    own[4] = total - float(most);
  }
  __device__ void load(const uint8_t *totals) {
    load_words<4>(pairs, totals + lane_index() % 4 * sizeof pairs);
  }
};

// Its widened weights are its codes' pairs, times 2^kLift, times its scales.
//
// The tensor cores can also multiply the unscaled pairs, and the scales then apply to those sums.
// For that the input is *lifted*, multiplied by 2^kInputLift, or the products would underflow.
template <class CodeKind, class ScaleKind, int kLift>
struct PackedCodec {
  using Scales = ScaleKind;
  static constexpr bool kIntegers = requires { &CodeKind::quad; };
  static constexpr bool kLiftsFew = Scales::kOffsets;
  static constexpr int kInputLift = 64;
  static constexpr float kLiftedFactor = exact_power(kLift - kInputLift);
  static constexpr int kUnitBytes = unit_bytes(CodeKind::kCodeBits);
  static constexpr int kSubgroups = kUnitColumns / Scales::kSubgroup;
  static constexpr int kSubgroupSteps = Scales::kSubgroup / kStepColumns;
  static constexpr bool kSplitsTotals = std::is_same_v<Scales, NibbleScales>;  // see Q2KCodec
  using Totals = std::conditional_t<kSplitsTotals, SplitTotals, FloatTotals<kSubgroups>>;
  const Packed &weights;
  const uint8_t *stage;
  CodeKind codes;
  Scales scales;

  __device__ PackedCodec(const Packed &weights, const uint8_t *stage)
      : weights(weights), stage(stage) {
    scales.open(weights, stage);
  }

  // A fixed size of scales saves the instructions that work out each unit's address.
  __device__ void load_codes(uint32_t unit) {
    if constexpr (requires { Scales::kBytes; }) {
      codes.load(stage + Scales::kBytes + unit * kUnitBytes);
    } else {
      codes.load(stage + weights.scale_bytes + unit * kUnitBytes);
    }
  }

  __device__ void load(uint32_t unit) {
    load_codes(unit);
    scales.load(weights, stage, unit);
  }

  __device__ static int subgroup_of(int index) {
    return index / 2 / kSubgroupSteps;
  }

  // Whether to multiply a unit. Those past the last are finite whatever their bits, and their
  // inputs are zeros, so one branch in a stage is enough.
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
    constexpr int kSubgroupLanes = Scales::kSubgroup / 8;
    uint32_t pairs[4];
    load_words<4>(pairs, stage + 16 * lane_index());
    int lead = 0;
    if constexpr (kIntegers) {
      float total = 0;
#pragma unroll
      for (uint32_t pair : pairs) total += first_of(pair) + second_of(pair);
      total = lane_sum<1, kSubgroupLanes>(total) * exact_power(kInputLift - CodeKind::kDeficit);
      Totals::store(stage + kStageInputBytes, lane_index() / kSubgroupLanes, total);
      lead = CodeKind::lead(lane_index() / 2 % kUnitSteps);
    }
#pragma unroll
    for (uint32_t &pair : pairs) pair = pair_product(pair, power_pair(kInputLift - lead));
    reinterpret_cast<uint4 *>(stage)[lane_index()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // A whole stage for one lifted input, which leaves seven columns of a product free. Each subgroup
  // takes a column of its own and has zeros in the others, so lane 4g + t ends with the subgroups
  // of unit t, and no two lanes decode the same scales. It adds to sums 0 and 2.
  __device__ void multiply_one(float (&sums)[4], int units, const uint8_t *input,
                               const uint8_t *zeros) {
    float products[kSubgroups / 2][4] = {};

    // A lane gives each of the stage's 8 loads its own chunk of the input, or moves on to the zeros
    // where that load's byte of `moves` is 16.
    uint32_t column = lane_index() % 8, chunk = lane_index() / 8;
    uint64_t stays = kSubgroups == 2
                         ? uint64_t{0x10} << 8 * column
                         : uint64_t{column % 2 == chunk / 2 ? 0x1010U : 0} << column / 2 * 16;
    uint64_t moves = stays ^ 0x1010101010101010;
    uint32_t own = shared_address(input) + 16 * (column / 2 * 8 + chunk);
    uint32_t distance = (shared_address(zeros) - own) / 16;
#pragma unroll
    for (int unit = 0; unit < kStageUnits; unit++) {
      if (!takes(unit, units)) break;
      UnitInputs columns;
      load_codes(unit);
      int load = 2 * unit;
      load_unit_inputs(columns, [&](int) {
        uint32_t bytes = moves >> load / 4 * 32;
        uint32_t at = load % 2 ? add_byte_product(own + 64, bytes, load % 4, (distance - 4) << 16)
                               : add_byte_product(own, bytes, load % 4, distance);
        load++;
        return __cvta_shared_to_generic(at);
      });
#pragma unroll
      for (int step = 0; step < kUnitSteps; step++) {
        multiply_step(products[step / kSubgroupSteps / 2], step, columns,
                      [&](int half, int i) { return codes.pair(half, i); });
      }
    }
    FloatTotals<kSubgroups> totals;
    if (kIntegers && !kSplitsTotals) totals.load(input + kStageInputBytes);
    scales.load(weights, stage, lane_index() % 4);
#pragma unroll
    for (int i = 0; i < 2 * kSubgroups; i++) {
      int subgroup = i / 2, half = i % 2;
      float product = products[subgroup / 2][2 * half + subgroup % 2];
      if constexpr (Scales::kOffsets) {
        if constexpr (!kSplitsTotals)
          sums[2 * half] += scales.offset(subgroup, half) * totals.own[subgroup];
      } else if constexpr (kIntegers) {
        product += one_of(scales.minus_zero(subgroup), half) * (64 * totals.own[subgroup]);
      }
      sums[2 * half] += scales.scale(subgroup, half) * product;
    }
  }

  // Multiplies by pair(half, i), a subgroup at a time, and scales those sums.
  template <class Pair>
  __device__ void multiply_subgroups(float (&sums)[4], const UnitInputs &input, Pair pair) const {
#pragma unroll
    for (int subgroup = 0; subgroup < kSubgroups; subgroup++) {
      float products[4] = {};
#pragma unroll
      for (int step = subgroup * kSubgroupSteps; step < (subgroup + 1) * kSubgroupSteps; step++) {
        multiply_step(products, step, input, pair);
      }
#pragma unroll
      for (int i = 0; i < 4; i++)
        sums[i] = fmaf(scales.scale(subgroup, i / 2), products[i], sums[i]);
    }
  }
};

// Float codes with scales of one byte. Each product is exact.
template <class Code, class Scales>
struct ExactCodec : PackedCodec<Code, Scales, 0> {
  using ExactCodec::PackedCodec::PackedCodec;
  static constexpr int kDeficit = Code::kDeficit - Scales::kSurplus;

  __device__ uint32_t widen(int half, int index) const {
    uint32_t both = this->scales.pair(this->subgroup_of(index));
    return pair_product(this->codes.pair(half, index), twice(both, half));
  }
};

// Codes, less a zero if they are integers, times a wider scale.
template <class Code, class Scales>
struct ScaledCodec : PackedCodec<Code, Scales, MIN(Code::kDeficit, 127)> {
  using ScaledCodec::PackedCodec::PackedCodec;
  static constexpr int kLift = MIN(Code::kDeficit, 127);
  static constexpr int kDeficit = Code::kDeficit - kLift;

  // Exact in BF16.
  __device__ uint32_t unscaled(int half, int index) const {
    uint32_t pair = this->codes.pair(half, index);
    if constexpr (ScaledCodec::kIntegers) {
      uint32_t minus_zeros = this->scales.minus_zero(this->subgroup_of(index));
      return pair_fma(pair, power_pair(kLift - Code::lead(index / 2)), twice(minus_zeros, half));
    } else {
      return pair_product(pair, power_pair(kLift));
    }
  }

  // The scale is its nearest BF16 plus a remainder, whose product is too small for its own rounding
  // to matter.
  __device__ uint32_t widen(int half, int index) const {
    float first = this->scales.scale(this->subgroup_of(index), 0);
    float second = this->scales.scale(this->subgroup_of(index), 1);
    uint32_t most = pack_pair(first, second);
    uint32_t remainder = pack_pair(first - first_of(most), second - second_of(most));
    uint32_t pair = unscaled(half, index);
    return pair_fma(pair, twice(most, half), pair_product(pair, twice(remainder, half)));
  }

  __device__ void multiply(float (&sums)[4], const UnitInputs &input) const {
    this->multiply_subgroups(sums, input, [&](int half, int i) { return unscaled(half, i); });
  }
};

// Integers times a scale, plus an offset.
//
// With few inputs the tensor cores multiply the bare codes, and then the offsets by the totals of
// the inputs' subgroups, once for a whole stage.
template <class Code, class Scales>
struct AffineCodec : PackedCodec<Code, Scales, Code::kDeficit> {
  using AffineCodec::PackedCodec::PackedCodec;
  static constexpr int kDeficit = 0;

  // A code placed in the mantissa of a power of two gives that power plus the code, with no
  // conversion. For codes under 8 bits the power is 128, which is folded into the offset at no loss
  // that a BF16 would show.
  __device__ uint32_t widen(int half, int index) const {
    constexpr bool kWide = Code::kCodeBits == 8;
    float scale = this->scales.scale(this->subgroup_of(index), half);
    float offset = this->scales.offset(this->subgroup_of(index), half);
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
    constexpr int kSubgroups = AffineCodec::kSubgroups;
    auto remainder = [](uint32_t bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000U));
    };
    FloatTotals<kSubgroups> floats;
    floats.load(totals);
    uint32_t own[kSubgroups];
    memcpy(own, &floats, sizeof own);
    this->scales.load(this->weights, this->stage, lane_index() % 4);
#pragma unroll
    for (int subgroup = 0; subgroup < kSubgroups; subgroup += 2) {
      uint32_t offsets[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        offsets[i] = __float_as_uint(this->scales.offset(subgroup + i / 2, i % 2));
      mma_tf32(sums, offsets, own[subgroup], own[subgroup + 1]);
      mma_tf32(sums, offsets, remainder(own[subgroup]), remainder(own[subgroup + 1]));
      if constexpr (!std::is_same_v<Scales, PlainScales<__half, true>>) {
#pragma unroll
        for (uint32_t &offset : offsets) offset = remainder(offset);
        mma_tf32(sums, offsets, own[subgroup], own[subgroup + 1]);
      }
    }
  }

  __device__ void multiply(float (&sums)[4], const UnitInputs &input) const {
    this->multiply_subgroups(sums, input,
                             [&](int half, int i) { return this->codes.pair(half, i); });
  }
};

// Q2_K and Q3_K have a scale for each step, and too few bytes to pay for scaling each step's sums.
// But a code times a scale is a small integer, which a BF16 holds exactly. So with few inputs the
// tensor cores multiply by those integers, and only the stage's factor applies to their sums.
// `multiply` gathers those sums, and `finish` adds them after the stage's last unit.
template <class Base>
struct SmallCodec : Base {
  using Base::Base;
  mutable float stage_sums[4] = {};

  template <class Pair>
  __device__ void multiply_integers(const UnitInputs &input, Pair pair) const {
#pragma unroll
    for (int step = 0; step < kUnitSteps; step++)
      this->multiply_step(stage_sums, step, input, pair);
  }

  // `which` is 0 for the scales' factor and 1 for the offsets'.
  __device__ void add_scaled(float (&sums)[4], const float (&products)[4], int which,
                             float unit) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      sums[i] = fmaf(this->scales.super.factors[i / 2][which] * unit, products[i], sums[i]);
    }
  }
};

struct Q2KCodec : SmallCodec<AffineCodec<Unsigned<2>, NibbleScales>> {
  using SmallCodec::SmallCodec;

  // A stage's 16 offsets are one operand of the tensor cores: lane 4g + t brings those of unit t.
  __device__ void add_offsets(float (&sums)[4], const uint8_t *stored_totals, float share = 1) {
    SplitTotals totals;
    totals.load(stored_totals);
    scales.load(weights, stage, lane_index() % 4);
    uint32_t offsets[4];
#pragma unroll
    for (int i = 0; i < 4; i++) offsets[i] = scales.pair(i / 2 * 2, 1, i % 2);
    float products[4] = {};
#pragma unroll
    for (auto &part : totals.pairs) mma(products, offsets, part[0], part[1]);
    add_scaled(sums, products, 1, share);
  }

  // Four lanes' sums are added up in the end, and each of them gets all of the offsets.
  __device__ void multiply_one(float (&sums)[4], int units, const uint8_t *input,
                               const uint8_t *zeros) {
    SmallCodec::multiply_one(sums, units, input, zeros);
    add_offsets(sums, input + kStageInputBytes, 0.25F);
  }

  __device__ void finish(float (&sums)[4]) const {
    add_scaled(sums, stage_sums, 0, 1);
  }

  __device__ void multiply(float (&)[4], const UnitInputs &input) const {
    multiply_integers(input, [&](int half, int i) {
      return pair_product(codes.pair(half, i), twice(scales.pair(i / 2, 0, half), i / 2 % 2));
    });
  }
};

// The integers are exact for Q3_K's scales, which have 6 bits. Wider ones are rounded once.
struct Q3KCodec : SmallCodec<ScaledCodec<Unsigned<3>, TwoLevelScales<16, false>>> {
  using SmallCodec::SmallCodec;
  static constexpr int kZero = 4;

  __device__ void finish(float (&sums)[4]) const {
    add_scaled(sums, stage_sums, 0, exact_power(13 - kDeficit));
  }

  // The tensor cores get (code - kZero) scale 2^-13, since a greater `lifted` would overflow.
  __device__ void multiply(float (&)[4], const UnitInputs &input) const {
    multiply_integers(input, [&](int half, int i) {
      int step = i / 2;
      uint32_t bytes = __byte_perm(scales.words[step / 2], 0, step % 2 ? 0x4342 : 0x4140);
      uint32_t small =
          pair_fma(bytes, power_pair(127), minus_zero_pair(Scales::kBias));  // scale / 64
      uint32_t lifted = pair_product(small, power_pair(126 - codes.lead(step)));
      uint32_t shift = pair_product(small, minus_zero_pair(kZero / 2));
      return pair_fma(codes.pair(half, i), twice(lifted, half), twice(shift, half));
    });
  }
};
