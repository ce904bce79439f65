// Codes, the quantized numbers: where their bits lie among a lane's words, and how they *widen*,
// which is to become BF16.
//
// Each bit order is chosen for the fewest instructions to widen it. At full bandwidth a
// multiprocessor has time for only about four instructions for each 4-bit weight. Its ALU pipe,
// which masks, shifts right and permutes bytes, saturates first, so whatever the FMA pipe can do
// goes there.
#pragma once

#include "cuda/linear/packed.cuh"

// A code of 5 or 6 bits has its low 4 in a lane's first words, and its other bits in the rest.
__host__ __device__ constexpr int low_bits(int bits) {
  return bits == 5 || bits == 6 ? 4 : bits;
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

// A lane has four codes for each half and step. Their fields of `width` bits lie at the same shift
// in the four bytes of a word, with the first pair in the even bytes.
struct FieldPlace {
  int word;
  int shift;
};

__host__ __device__ constexpr FieldPlace field_place(int width, int half, int step) {
  int field = 4 * half + step, per_byte = 8 / width;
  return {field / per_byte, 8 - (per_byte - field % per_byte) * width};
}

// Fields of 3 bits take the top 6 bits of each byte of four words. The last word is not stored: the
// lowest two bits of each byte of word i hold its bits 2i + 2 and 2i + 3.
constexpr int kSpreadWord = 3;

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

// The bits of `yes` where the mask has ones, and those of `no` elsewhere.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t yes, uint32_t no) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(yes), "r"(no), "r"(mask));
  return result;
}

// Each of the four low nibbles of `picks` gives one of eight bytes or, from 8 on, that byte's sign.
__device__ inline uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t picks) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(second), "r"(picks));
  return result;
}

// Keeps a constant in a register, where the compiler would make it anew before each use.
// threadIdx.y is always 0, but the compiler does not know that.
__device__ inline uint32_t in_register(uint32_t constant) {
  return constant + threadIdx.y;
}

// total + a byte of `bytes` times the 16 bits of `factors` that have the same parity. The other
// 16 are 0.
__device__ inline uint32_t add_byte_product(uint32_t total, uint32_t bytes, int byte,
                                            uint32_t factors) {
  if (byte < 2) {
    asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(total) : "r"(factors), "r"(bytes));
  } else {
    asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(total) : "r"(factors), "r"(bytes));
  }
  return total;
}

// The even or the odd bytes of a word, as 16 bits each.
__device__ inline uint32_t pair_of_quad(uint32_t quad, int odd) {
  return __byte_perm(quad, 0, odd ? 0x4341 : 0x4240);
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

// Each kind of code has `pair(half, i)`: two BF16 that are its values times 2^-kDeficit. They need
// no conversion, only the code's own bits at the bottom of a BF16, since subnormals have the same
// spacing as the lowest normal numbers.
template <int kBits>
struct Unsigned : Words<kBits> {
  static constexpr int kDeficit = 133;

  __device__ uint32_t word_at(int index) const {
    const uint32_t *all = this->words;
    if (kBits != 3 || index != kSpreadWord) return all[index];
    return select_bits(0x3f3f3f3f, select_bits(0x0f0f0f0f, all[0] << 2, all[1] << 4), all[2] << 6);
  }

  // A step's four codes, a byte each.
  __device__ uint32_t quad(int half, int step) const {
    constexpr int kLow = low_bits(kBits);
    constexpr int kHigh = kBits - kLow;
    FieldPlace low = field_place(kLow, half, step);
    uint32_t bytes = word_at(low.word) >> low.shift & 0x01010101U * ((1 << kLow) - 1);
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
    return kBits <= 4 ? field_place(kBits, 0, step).shift : 0;
  }

  __device__ uint32_t pair(int half, int index) const {
    if constexpr (kBits <= 4) {
      uint32_t word = word_at(field_place(kBits, half, index / 2).word);
      return word >> index % 2 * 8 & both_halves(((1 << kBits) - 1) << lead(index / 2));
    }
    return pair_of_quad(quad(half, index / 2), index % 2);
  }
};

// IQ4 codes, looked up as integers whose zero is kZero. Each 16 bits of a word hold a step's four.
struct Iq4 : Words<4> {
  static constexpr int kDeficit = 133;
  static constexpr int kZero = 128;

  // The magnitudes of four codes' values, a byte each.
  __device__ static constexpr uint32_t magnitudes(int first, int step) {
    constexpr int kValues[] = {IQ4_VALUES};
    uint32_t bytes = 0;
    for (int i = 0; i < 4; i++) {
      int value = kValues[first + i * step];
      bytes |= (value < 0 ? -value : value) << 8 * i;
    }
    return bytes;
  }

  // The first eight values are the negative ones. Every magnitude is under 128, so each lookup
  // gives 0 for the other eight codes.
  __device__ uint32_t quad(int half, int step) const {
    uint32_t codes = words[2 * half + step / 2] >> step % 2 * 16;
    uint32_t ones = in_register(~0U);
    uint32_t flipped = codes * ones + ones;  // ~codes
    uint32_t negative = pick_bytes(in_register(magnitudes(0, 1)), magnitudes(4, 1), codes);
    uint32_t positive = pick_bytes(in_register(magnitudes(15, -1)), magnitudes(11, -1), flipped);
    return negative * ones + (positive * in_register(1) + 0x01010101U * kZero);
  }

  __device__ static constexpr int lead(int) {
    return 0;
  }

  __device__ uint32_t pair(int half, int index) const {
    return pair_of_quad(quad(half, index / 2), index % 2);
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
