// Codes: where their bits lie among a lane's words, and how they widen.
//
// Each bit order is chosen for the fewest instructions to widen it. At full bandwidth a
// multiprocessor has only about four for each 4-bit weight.
#pragma once

#include "cuda/linear/packed.cuh"

// A code's low 2, 4 or 8 bits fill a lane's first words, and its other bits the rest.
__host__ __device__ constexpr int low_bits(int bits) {
  return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

// A lane's words are stored as up to two pieces of up to 16 bytes. All lanes' first pieces come
// first, so that each load of a warp is contiguous.
__host__ __device__ constexpr int first_piece_words(int bits) {
  return bits >= 4 ? 4 : 2;
}

__host__ __device__ constexpr int word_in_unit(int bits, int lane, int word) {
  int first = first_piece_words(bits);
  return word < first ? lane * first + word : kWarp * first + lane * (bits - first) + word - first;
}

// The fields of `width` bits of a half's four codes for one step lie at the same shift in the four
// bytes of a word: its first pair in the even ones.
struct FieldPlace {
  int word;
  int shift;
};

__host__ __device__ constexpr FieldPlace field_place(int width, int half, int step) {
  int bit = (4 * half + step) * width;
  return {bit / 8, bit % 8};
}

// Each 16 bits of an E2M1 word hold four codes, scattered so that few instructions bring each to a
// BF16's sign and bits 8 to 6. Pair p of the word's four has the bits at:
struct E2m1Place {
  int sign;
  int magnitude;
};

__host__ __device__ constexpr E2m1Place e2m1_place(int pair) {
  constexpr E2m1Place kPlaces[] = {{15, 6}, {12, 3}, {14, 0}, {13, 9}};
  return kPlaces[pair];
}

__host__ __device__ constexpr uint32_t both_halves(uint32_t bits) {
  return bits * 0x10001U;
}

// The BF16 pair (2^exponent, 2^exponent).
__device__ constexpr uint32_t power_pair(int exponent) {
  return both_halves((127 + exponent) << 7);
}

__host__ __device__ constexpr float exact_power(int exponent) {
  return __builtin_bit_cast(float, (127 + exponent) << 23);
}

template <int kBits>
struct Words {
  static constexpr int kCodeBits = kBits;
  uint32_t words[kBits];

  __device__ void load(const uint8_t *unit) {
    constexpr int kFirst = first_piece_words(kBits);
    auto all = reinterpret_cast<const uint32_t *>(unit);
    load_words<kFirst>(words, all + word_in_unit(kBits, lane_index(), 0));
    if constexpr (kBits > kFirst) {
      load_words<kBits - kFirst>(words + kFirst, all + word_in_unit(kBits, lane_index(), kFirst));
    }
  }
};

// Each kind of code has `pair(half, i)`: two BF16 that are its values times 2^-kDeficit. They are
// the code's own bits at the bottom of a BF16, since subnormals continue the lowest binade's line.
template <int kBits>
struct Unsigned : Words<kBits> {
  static constexpr int kDeficit = 133;

  // A step's four codes, a byte each.
  __device__ uint32_t quad(int half, int step) const {
    constexpr int kLow = low_bits(kBits);
    constexpr int kHigh = kBits - kLow;
    FieldPlace low = field_place(kLow, half, step);
    uint32_t bytes = this->words[low.word] >> low.shift & 0x01010101U * ((1 << kLow) - 1);
    if constexpr (kHigh > 0) {
      FieldPlace high = field_place(kHigh, half, step);
      uint32_t word = this->words[kLow + high.word];
      word = high.shift > kLow ? word >> (high.shift - kLow) : word << (kLow - high.shift);
      bytes |= word & 0x01010101U * ((1 << kHigh) - 1) << kLow;
    }
    return bytes;
  }

  // The pairs of some steps are 2^lead times greater still, which saves shifting them down.
  __device__ static constexpr int lead(int step) {
    return kBits == 4 ? field_place(kBits, 0, step).shift : 0;
  }

  __device__ uint32_t pair(int half, int index) const {
    if constexpr (kBits == 4) {
      uint32_t word = this->words[field_place(kBits, half, index / 2).word];
      return word >> index % 2 * 8 & both_halves(0xf << lead(index / 2));
    }
    return __byte_perm(quad(half, index / 2), 0, index % 2 ? 0x4341 : 0x4240);
  }
};

struct E2m1 : Words<4> {
  static constexpr int kDeficit = 126;

  __device__ uint32_t pair(int half, int index) const {
    uint32_t word = words[2 * half + index / 4];
    if (index % 4 == 3) return (word << 2 & 0x80008000U) | (word >> 3 & 0x01c001c0U);
    if (index % 4 == 2) word = (word & 0x40074007U) * (2 + 64);  // two shifts in one
    return word << (index % 4 == 1 ? 3 : 0) & 0x81c081c0U;
  }
};

// Two 8-bit floats among the bytes of a word.
template <int kExponentBits>
__device__ inline uint32_t float8_pair(uint32_t word, int first, int second) {
  return extend_signs(word, first, second) << kExponentBits &
         both_halves(0x8000 | 0x7f << kExponentBits);
}

template <int kExponentBits>
struct Float8 : Words<8> {
  static constexpr int kDeficit = 128 - (1 << (kExponentBits - 1));

  __device__ uint32_t pair(int half, int index) const {
    return float8_pair<kExponentBits>(words[4 * half + index / 2], index % 2, index % 2 + 2);
  }
};
