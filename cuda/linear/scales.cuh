// Scales: how the scales, zeros and offsets of a stage are stored, and their values.
//
// A kind of scales holds what a lane needs of them for its two rows. Within a unit they are the
// same for each subgroup of kSubgroup columns. One that covers several subgroups may be stored
// several times.
//
//     bytes(weights)                         of a stage; kBytes too, if that is fixed
//     pack(weights, row, column, stage, r)   stores those of tile row r's subgroup at `column`
//     open(weights, stage)                   reads what a stage's units share
//     load(weights, stage, unit)             reads a unit's
#pragma once

#include <cuda_fp16.h>

#include "cuda/linear/codes.cuh"

// One row's scales as its format lowered them.
struct StoredRow {
  const encoding &scheme;
  planes own;
  int exponent = 0;  // of a power of two that goes from its scales into its row scale

  template <class Item>
  __device__ Item at(plane which, int column) const {
    int columns = which == PLANE_SUPER_SCALES ? SUPER_GROUP : scheme.group;
    return reinterpret_cast<const Item *>(own.bytes[which])[column / columns];
  }

  // A scale or an offset of a float type.
  __device__ float number(plane which, int column) const {
    return scheme.scale == NUMBER_NONE  ? 1
           : scheme.scale == NUMBER_F32 ? at<float>(which, column)
           : scheme.scale == NUMBER_F16 ? float(at<__half>(which, column))
                                        : ldexpf(at<bf16>(which, column), -exponent);
  }

  // Makes the greatest BF16 scale an F16 of the top binade, or the greatest E8M0 scale 1. A whole
  // warp calls it.
  __device__ void normalize(int columns) {
    if (scheme.scale != NUMBER_BF16 && scheme.scale != NUMBER_E8M0) return;
    uint32_t top = 0;
    for (int column = lane_index() * scheme.group; column < columns;
         column += kWarp * scheme.group) {
      auto biased = [&](plane which) { return at<uint16_t>(which, column) >> 7 & 0xff; };
      top = max(top, scheme.scale == NUMBER_E8M0 ? at<uint8_t>(PLANE_SCALES, column)
                                                 : biased(PLANE_SCALES));
      if (scheme.has_offsets) top = max(top, biased(PLANE_OFFSETS));
    }
    exponent = __reduce_max_sync(kAllLanes, top) - 127 - (scheme.scale == NUMBER_BF16 ? 15 : 0);
  }
};

// A stage's scales are arrays of [index][g][items], where the items are both halves' in turn.
template <class Item, int kItems = 2, class Byte>
__device__ inline auto *entry(Byte *array, uint32_t index, uint32_t g = lane_index() / 4) {
  using Own = std::conditional_t<std::is_const_v<Byte>, const Item, Item>;
  return reinterpret_cast<Own *>(array) + (index * kRowPairs + g) * kItems;
}

__device__ inline float half_of(uint32_t pair, int half) {
  __half2 both;
  memcpy(static_cast<void *>(&both), &pair, sizeof both);
  return half ? __high2float(both) : __low2float(both);
}

// An integer's zero as the BF16 that its codec adds: -zero / 64.
__device__ inline uint32_t minus_zero_pair(int zero) {
  return pack_pair(zero * -0x1p-6F, zero * -0x1p-6F);
}

// For each group a scale, and an offset or else, after all the scales, perhaps a zero. `Number` is
// float, or F16 for scales of 16 bits whose groups are multiples of 32. An F16 holds a BF16 scale
// exactly, down to 2^-32 of the greatest in its row.
template <class Number, bool kHasOffsets>
struct PlainScales {
  static constexpr bool kOffsets = kHasOffsets;
  static constexpr bool kShort = sizeof(Number) == 2;
  static constexpr int kSubgroup = kShort ? 32 : 16;
  static constexpr int kItems = kOffsets ? 4 : 2;
  static constexpr int kWords = kItems * sizeof(Number) / 4;
  uint32_t numbers[kUnitColumns / kSubgroup][kWords];
  uint32_t minus_zeros[kUnitColumns / kSubgroup];

  __host__ __device__ static uint32_t array_bytes(const Packed &weights, int words) {
    return kStageColumns * kRowPairs * words * 4 >> weights.group_shift;
  }

  static uint32_t bytes(const Packed &weights) {
    return array_bytes(weights, kWords + weights.scheme.has_zeros);
  }

  __device__ static void pack(const Packed &weights, const StoredRow &row, int column,
                              uint8_t *stage, int r) {
    uint32_t group = column % kStageColumns >> weights.group_shift;
    Number *own = entry<Number, kItems>(stage, group, r / 2) + r % 2;
    own[0] = row.number(PLANE_SCALES, column);
    if (kOffsets) own[2] = row.number(PLANE_OFFSETS, column);
    if (!row.scheme.has_zeros) return;
    entry<uint16_t>(stage + array_bytes(weights, kWords), group, r / 2)[r % 2] =
        minus_zero_pair(row.at<uint8_t>(PLANE_ZEROS, column));
  }

  __device__ void open(const Packed &weights, const uint8_t *) {
#pragma unroll
    for (uint32_t &pair : minus_zeros) pair = minus_zero_pair(weights.scheme.zero);
  }

  __device__ void load(const Packed &weights, const uint8_t *stage, uint32_t unit) {
    auto own_numbers = entry<uint32_t, kWords>(stage, 0);
    auto own_zeros = entry<uint32_t, 1>(stage + array_bytes(weights, kWords), 0);
#pragma unroll
    for (int subgroup = 0; subgroup < kUnitColumns / kSubgroup; subgroup++) {
      uint32_t group = (unit * kUnitColumns + subgroup * kSubgroup) >> weights.group_shift;
      load_words<kWords>(numbers[subgroup], own_numbers + group * kRowPairs * kWords);
      if (weights.scheme.has_zeros) minus_zeros[subgroup] = own_zeros[group * kRowPairs];
    }
  }

  __device__ float number(int subgroup, int item) const {
    if constexpr (kShort) return half_of(numbers[subgroup][item / 2], item % 2);
    return __uint_as_float(numbers[subgroup][item]);
  }
  __device__ float scale(int subgroup, int half) const {
    return number(subgroup, half);
  }
  __device__ float offset(int subgroup, int half) const {
    return number(subgroup, 2 + half);
  }
  __device__ uint32_t minus_zero(int subgroup) const {
    return minus_zeros[subgroup];
  }
};

// An F16 scale for each 32 columns, as PlainScales would hold it, but with no arithmetic on places.
struct BlockScales {
  static constexpr bool kOffsets = false;
  static constexpr int kSubgroup = 32;
  static constexpr int kBytes = kStageColumns / kSubgroup * kTileRows * sizeof(__half);
  uint32_t pairs[kUnitColumns / kSubgroup];
  uint32_t minus_zeros;

  static uint32_t bytes(const Packed &) {
    return kBytes;
  }

  __device__ static void pack(const Packed &, const StoredRow &row, int column, uint8_t *stage,
                              int r) {
    __half *own = entry<__half, 4>(stage, column % kStageColumns / kUnitColumns, r / 2);
    own[column % kUnitColumns / kSubgroup * 2 + r % 2] = row.at<__half>(PLANE_SCALES, column);
  }

  __device__ void open(const Packed &weights, const uint8_t *) {
    minus_zeros = minus_zero_pair(weights.scheme.zero);
  }

  __device__ void load(const Packed &, const uint8_t *stage, uint32_t unit) {
    load_words<2>(pairs, entry<__half, 4>(stage, unit));
  }

  __device__ float scale(int subgroup, int half) const {
    return half_of(pairs[subgroup], half);
  }
  __device__ uint32_t minus_zero(int) const {
    return minus_zeros;
  }
};

// Scales of a byte each, all of a unit's in one entry: [subgroup][scale, offset][half].
template <int kSubgroupColumns, bool kHasOffsets = false>
struct ByteScales {
  static constexpr bool kOffsets = kHasOffsets;
  static constexpr int kSubgroup = kSubgroupColumns;
  static constexpr int kSubgroupItems = kOffsets ? 4 : 2;
  static constexpr int kItems = kUnitColumns / kSubgroup * kSubgroupItems;
  static constexpr int kBytes = kStageUnits * kRowPairs * kItems;
  uint32_t words[kItems / 4];

  static uint32_t bytes(const Packed &) {
    return kBytes;
  }

  __device__ static uint8_t *place(uint8_t *stage, int column, int r) {
    return entry<uint8_t, kItems>(stage, column % kStageColumns / kUnitColumns, r / 2) +
           column % kUnitColumns / kSubgroup * kSubgroupItems + r % 2;
  }

  __device__ void open(const Packed &, const uint8_t *) {}

  __device__ void load(const Packed &, const uint8_t *stage, uint32_t unit) {
    load_words<kItems / 4>(words, entry<uint8_t, kItems>(stage, unit));
  }
};

// The F16 factors of a stage's two-level scales and offsets, which follow those.
struct SuperScales {
  static_assert(SUPER_GROUP == kStageColumns);
  static constexpr int kBytes = kTileRows * sizeof(uint32_t);
  float factors[2][2];  // [half][scale, offset]

  __device__ static void pack(const StoredRow &row, int column, uint8_t *array, int r) {
    entry<uint32_t>(array, 0, r / 2)[r % 2] = row.at<uint32_t>(PLANE_SUPER_SCALES, column);
  }

  __device__ void load(const uint8_t *array) {
    uint32_t pairs[2];
    load_words<2>(pairs, entry<uint32_t>(array, 0));
#pragma unroll
    for (int i = 0; i < 4; i++) factors[i / 2][i % 2] = half_of(pairs[i / 2], i % 2);
  }

  // factor * (a word's byte - bias), exactly. An integer conversion would use a slow pipe, so the
  // byte goes into the mantissa of 32768, which gives 32768 + byte.
  __device__ float times(int half, int which, uint32_t word, int byte, int bias) const {
    float factor = factors[half][which];
    uint32_t raised = add_byte_product(0x47000000, word, byte, 256 << byte % 2 * 16);
    return fmaf(__uint_as_float(raised), factor, -float(32768 + bias) * factor);
  }
};

// Two-level scales of a signed byte each.
template <int kSubgroup, bool kOffsets>
struct TwoLevelScales : ByteScales<kSubgroup, kOffsets> {
  using Bytes = ByteScales<kSubgroup, kOffsets>;
  static constexpr int kBias = 128;  // of a stored byte
  static constexpr int kBytes = Bytes::kBytes + SuperScales::kBytes;
  SuperScales super;
  uint32_t minus_zeros;

  static uint32_t bytes(const Packed &) {
    return kBytes;
  }

  __device__ static void pack(const Packed &, const StoredRow &row, int column, uint8_t *stage,
                              int r) {
    uint8_t *own = Bytes::place(stage, column, r);
    own[0] = row.at<int8_t>(PLANE_SCALES, column) + kBias;
    if (kOffsets) own[2] = row.at<int8_t>(PLANE_OFFSETS, column) + kBias;
    SuperScales::pack(row, column, stage + Bytes::kBytes, r);
  }

  __device__ void open(const Packed &weights, const uint8_t *stage) {
    minus_zeros = minus_zero_pair(weights.scheme.zero);
    super.load(stage + Bytes::kBytes);
  }

  __device__ float number(int subgroup, int which, int half) const {
    int item = subgroup * Bytes::kSubgroupItems + 2 * which + half;
    return super.times(half, which, this->words[item / 4], item % 4, kBias);
  }
  __device__ float scale(int subgroup, int half) const {
    return number(subgroup, 0, half);
  }
  __device__ float offset(int subgroup, int half) const {
    return number(subgroup, 1, half);
  }
  __device__ uint32_t minus_zero(int) const {
    return minus_zeros;
  }
};

// Two-level scales and offsets of 4 bits each. A unit has a word of each, whose bytes are
// [subgroup % 2][half], with the first two subgroups in their low nibbles.
struct NibbleScales {
  static constexpr bool kOffsets = true;
  static constexpr int kSubgroup = 16;
  static constexpr int kNibbleBytes = kStageUnits * kRowPairs * 2 * sizeof(uint32_t);
  static constexpr int kBytes = kNibbleBytes + SuperScales::kBytes;
  SuperScales super;
  uint32_t words[2];  // [scale, offset]

  static uint32_t bytes(const Packed &) {
    return kBytes;
  }

  // Other threads add to the same words, hence the atomics.
  __device__ static void pack(const Packed &, const StoredRow &row, int column, uint8_t *stage,
                              int r) {
    uint32_t *own = entry<uint32_t>(stage, column % kStageColumns / kUnitColumns, r / 2);
    int group = column / row.scheme.group, subgroup = column % kUnitColumns / kSubgroup;
    for (int which = 0; which < 2; which++) {
      uint8_t both = row.own.bytes[which ? PLANE_OFFSETS : PLANE_SCALES][group / 2];
      uint32_t nibble = both >> group % 2 * 4 & 15;
      atomicOr(own + which, nibble << (subgroup % 2 * 16 + r % 2 * 8 + subgroup / 2 * 4));
    }
    SuperScales::pack(row, column, stage + kNibbleBytes, r);
  }

  __device__ void open(const Packed &, const uint8_t *stage) {
    super.load(stage + kNibbleBytes);
  }

  __device__ void load(const Packed &, const uint8_t *stage, uint32_t unit) {
    load_words<2>(words, entry<uint32_t>(stage, unit));
  }

  // The nibbles of an even subgroup and of the next, a byte each.
  __device__ uint32_t quad(int subgroup, int which) const {
    return words[which] >> subgroup / 2 * 4 & 0x0f0f0f0f;
  }

  // One half's two of those nibbles, as BF16 and without their factor. A nibble in the mantissa of
  // 128 gives 128 + nibble.
  __device__ uint32_t pair(int subgroup, int which, int half) const {
    uint32_t raised = __byte_perm(quad(subgroup, which), 0x43, half ? 0x4341 : 0x4240);
    return pair_fma(raised, power_pair(0), power_pair(7) | both_halves(0x8000));
  }

  __device__ float number(int subgroup, int which, int half) const {
    return super.times(half, which, quad(subgroup, which), subgroup % 2 * 2 + half, 0);
  }
  __device__ float scale(int subgroup, int half) const {
    return number(subgroup, 0, half);
  }
  __device__ float offset(int subgroup, int half) const {
    return number(subgroup, 1, half);
  }
};

// The last two kinds are exact in BF16. `pair` is both halves' scales times 2^kSurplus, which makes
// up for most of the codes' deficit and so saves a product for each pair of weights.
//
// An E4M3 is stored with a fifth bit of exponent in place of its sign, so none is subnormal. Its
// sign goes into its codes, and so does its being 0.
struct E4m3Scales : ByteScales<16> {
  static constexpr int kSurplus = 119;  // the most that the greatest scale allows
  static constexpr int kLeastExponent = -9;

  __device__ static void pack(const Packed &, const StoredRow &row, int column, uint8_t *stage,
                              int r) {
    uint32_t small = float8_pair<4>(row.at<uint8_t>(PLANE_SCALES, column) & 0x7f, 0, 0);
    uint32_t exact = pair_product(small, power_pair(Float8<4>::kDeficit));
    *place(stage, column, r) = exact ? (exact - power_pair(kLeastExponent)) >> 4 : 0;
  }

  __device__ static uint32_t adjust_code(uint32_t code, uint8_t scale) {
    return scale & 0x7f ? code ^ scale >> 7 << 3 : 0;
  }

  __device__ uint32_t pair(int subgroup) const {
    return __byte_perm(words[subgroup / 2], 0, subgroup % 2 ? 0x4342 : 0x4140) * 16 +
           power_pair(kLeastExponent + kSurplus);
  }
  __device__ float scale(int subgroup, int half) const {
    return one_of(pair(subgroup), half);
  }
};

// No scale of a normalized row is above 1, which leaves room for the surplus.
struct E8m0Scales : ByteScales<32> {
  static constexpr int kSurplus = 126;

  __device__ static void pack(const Packed &, const StoredRow &row, int column, uint8_t *stage,
                              int r) {
    int biased = row.at<uint8_t>(PLANE_SCALES, column) - row.exponent;
    *place(stage, column, r) = max(0, biased + kSurplus);
  }

  __device__ uint32_t pair(int subgroup) const {
    return __byte_perm(words[0], 0, subgroup ? 0x4342 : 0x4140) << 7;
  }
  __device__ float scale(int subgroup, int half) const {
    return one_of(pair(subgroup), half);
  }
};
