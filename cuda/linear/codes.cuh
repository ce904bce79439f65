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

// Four columns' fields of `width` bits lie at the same shift in the four bytes of a word. This is
// where, for columns 4 * quad to 4 * quad + 3 of a half.
struct FieldPlace {
  int word;
  int shift;
};

__host__ __device__ constexpr FieldPlace field_place(int width, int half, int quad) {
  int bit = (4 * half + quad) * width;
  return {bit / 8, bit % 8};
}

// Each 16 bits of an E2M1 word hold four codes, scattered so that three of them reach a BF16's sign
// and bits 8 to 6 with a single shift. Pair p of the word's eight columns has the bits at:
struct E2m1Place {
  int sign;
  int high_exponent;
  int rest;  // the low exponent bit and the mantissa
};

__host__ __device__ constexpr E2m1Place e2m1_place(int pair) {
  return pair < 3 ? E2m1Place{15 - 3 * pair, 8 - 3 * pair, 6 - 3 * pair} : E2m1Place{14, 13, 10};
}

constexpr uint32_t both_halves(uint32_t bits) {
  return bits * 0x10001U;
}

// The BF16 pair (2^exponent, 2^exponent).
template <int kExponent>
constexpr uint32_t kPowerOfTwo = both_halves((127 + kExponent) << 7);

template <int kBits>
struct Words {
  static constexpr int kCodeBits = kBits;
  uint32_t words[kBits];

  __device__ void load(const uint8_t *first_piece, const uint8_t *second_piece) {
    constexpr int kFirst = first_piece_words(kBits);
    load_once<kFirst>(words, first_piece);
    if constexpr (kBits > kFirst) load_once<kBits - kFirst>(words + kFirst, second_piece);
  }
};

template <int kBits>
struct Unsigned : Words<kBits> {
  // Four codes, a byte each.
  __device__ uint32_t quad(int half, int index) const {
    constexpr int kLow = low_bits(kBits);
    constexpr int kHigh = kBits - kLow;
    FieldPlace low = field_place(kLow, half, index);
    uint32_t bytes = this->words[low.word] >> low.shift & 0x01010101U * ((1 << kLow) - 1);
    if constexpr (kHigh > 0) {
      FieldPlace high = field_place(kHigh, half, index);
      uint32_t word = this->words[kLow + high.word];
      word = high.shift > kLow ? word >> (high.shift - kLow) : word << (kLow - high.shift);
      bytes |= word & 0x01010101U * ((1 << kHigh) - 1) << kLow;
    }
    return bytes;
  }
};

// A small float's bits, moved to the bottom of a BF16's exponent, are its value times 2^-kDeficit.
// That holds for subnormals too.
struct E2m1 : Words<4> {
  static constexpr int kDeficit = 126;

  __device__ uint32_t pair(int half, int index) const {
    uint32_t word = words[2 * half + index / 4];
    if (index % 4 < 3) return word << 3 * (index % 4) & 0x81c081c0U;
    return (word << 1 & 0x80008000U) | (word >> 5 & 0x01000100U) | (word >> 4 & 0x00c000c0U);
  }
};

// Two 8-bit floats, from bytes `first` and `first` + 1 of a word.
template <int kExponentBits>
__device__ inline uint32_t float8_pair(uint32_t word, int first) {
  uint32_t spread = __byte_perm(word, 0, first ? 0x3424 : 0x1404);
  return (spread & 0x80008000U) | (spread & 0x7f007f00U) >> (8 - kExponentBits);
}

template <int kExponentBits>
struct Float8 : Words<8> {
  static constexpr int kDeficit = 128 - (1 << (kExponentBits - 1));

  __device__ uint32_t pair(int half, int index) const {
    return float8_pair<kExponentBits>(words[4 * half + index / 2], index % 2 * 2);
  }
};
