// Reads the numbers of a panel's planes (see encoding.h), one row in each lane.
#pragma once

#include <math.h>

#include "cpu/kernels/lanes.h"

// Field `index` of each row's bit stream, in the low bits. The bits above it are left as they come.
INLINE words field_at(const uint32_t *stream, size_t index, int bits) {
  const words *word = (const words *)stream + index * bits / 32 * PANEL_VECTORS;
  int shift = (int)(index * bits % 32);
  words field = word[0] >> shift;
  if (shift + bits > 32) field |= word[PANEL_VECTORS] << (32 - shift);
  return field;
}

// A float narrower than FP32, whose magnitudes from `first_special` on are not finite.
INLINE floats widen_float(words field, int exponent_bits, int mantissa_bits,
                          int32_t first_special) {
  int sign_at = exponent_bits + mantissa_bits;
  int bias = (1 << (exponent_bits - 1)) - 1;
  integers magnitude = (integers)field & ((1 << sign_at) - 1);
  integers normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
  normal |= (magnitude >= first_special) & 0x7f800000;
  floats subnormal = to_floats((words)magnitude) / (float)(1 << (bias - 1 + mantissa_bits));
  floats value = choose(magnitude < (1 << mantissa_bits), subnormal, (floats)normal);
  return (floats)((words)value | (field >> sign_at << 31));
}

// One of 16 values, each an integer times `unit`, by the nibble at `place`.
INLINE floats look_up(words fields, int place, const int8_t integer_values[16], float unit) {
#if defined(__AVX512F__)
  floats table;
  UNROLLED for (int i = 0; i < 16; i++) table[i] = (float)integer_values[i] * unit;
  return __builtin_shuffle(table, fields >> 4 * place);
#elif defined(__AVX2__)
  // Byte shuffles are the fast ones. The first looks up the integers of every second nibble, so
  // four places share it. The second moves this place's integer to the top of its lane.
  __m128i table = _mm_loadu_si128((const __m128i *)integer_values);
  words codes = fields >> place % 2 * 4 & 0x0f0f0f0f;
  __m256i bytes = _mm256_shuffle_epi8(_mm256_set_m128i(table, table), (__m256i)codes);
  words to_top = ((words){0, 4, 8, 12, 0, 4, 8, 12} + place / 2) << 24 | 0x808080;
  return to_floats((words)_mm256_shuffle_epi8(bytes, (__m256i)to_top)) * (0x1p-24F * unit);
#else
  floats values = {0};
  UNROLLED for (int i = 0; i < LANES; i++) values[i] = integer_values[fields[i] >> 4 * place & 15];
  return values * unit;
#endif
}

INLINE floats widen_e2m1(words fields, int place) {
#if defined(__AVX2__)
  static const int8_t doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return look_up(fields, place, doubled, 0.5F);
#else
  return widen_float(fields >> 4 * place, 2, 1, 8);
#endif
}

INLINE floats widen_iq4(words fields, int place) {
  static const int8_t values[] = {IQ4_VALUES};
  return look_up(fields, place, values, 1);
}

INLINE floats widen_f16(words field) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)field));
#elif defined(__AVX2__)
  __m256i low = (__m256i)(field & 0xffff);
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
  return widen_float(field, 5, 10, 0x7c00);
#endif
}

INLINE floats widen_e8m0(words field) {
  words exponent = field & 0xff;
  return choose(exponent == 0, splat(0x1p-127F),
                choose(exponent == 0xff, splat(NAN), (floats)(exponent << 23)));
}

// The number at one `place` of those that lie side by side in `fields`, each `bits` wide.
INLINE floats number_in(words fields, int place, number_type type, int bits) {
  words field = fields >> place * bits;
  switch (type) {
    case NUMBER_UNSIGNED:
    case NUMBER_UINT4:
      return to_floats(field & ((1U << bits) - 1));
    case NUMBER_IQ4:
      return widen_iq4(fields, place);
    case NUMBER_INT8:
      return to_floats((words)((integers)(field << 24) >> 24));
    case NUMBER_E2M1:
      return widen_e2m1(fields, place);
    case NUMBER_E4M3:
      return widen_float(field, 4, 3, 0x7f);
    case NUMBER_E5M2:
      return widen_float(field, 5, 2, 0x7c);
    case NUMBER_E8M0:
      return widen_e8m0(field);
    case NUMBER_BF16:
      return (floats)(field << 16);
    case NUMBER_F16:
      return widen_f16(field);
    case NUMBER_F32:
      return (floats)field;
    case NUMBER_NONE:
      break;
  }
  return splat(1);
}

// Number `index` of each row of a plane other than the codes'. Without a type it is 1.
INLINE floats number_at(const uint32_t *stream, size_t index, number_type type) {
  if (type == NUMBER_NONE) return splat(1);
  int bits = type == NUMBER_F32 ? 32 : type == NUMBER_F16 || type == NUMBER_BF16 ? 16 : 8;
  if (type == NUMBER_UINT4) bits = 4;
  return number_in(field_at(stream, index, bits), 0, type, bits);
}
