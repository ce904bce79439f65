// Planes to FP32. The helpers are free of branches and inlined, so that each clone of an entry
// point vectorizes them at its own width. No clone fuses a multiply with an add, so all give the
// same bits.

#include <string.h>

#include "base/numbers.h"
#include "model/weights/encoding.h"

#define INLINED static inline __attribute__((always_inline))
#define CLONED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))

INLINED uint32_t load(const uint8_t *bytes, int index, int size_bytes) {
  uint16_t half;
  uint32_t word;
  if (size_bytes == 1) return bytes[index];
  if (size_bytes == 2) return memcpy(&half, bytes + (size_t)index * 2, 2), half;
  return memcpy(&word, bytes + (size_t)index * 4, 4), word;
}

typedef union {
  float value;
  uint32_t bits;
} float_bits;

INLINED uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  uint32_t mask = -(uint32_t)condition;
  return (yes & mask) | (no & ~mask);
}

// A sign, an exponent and a mantissa, as F32 bits. Magnitudes from `first_special` on are not
// finite.
INLINED uint32_t small_float(uint32_t code, int exponent_bits, int mantissa_bits,
                             int first_special) {
  int width = exponent_bits + mantissa_bits;
  int bias = (1 << (exponent_bits - 1)) - 1;
  int32_t magnitude = code & ((1 << width) - 1);
  uint32_t normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
  float_bits subnormal = {(float)magnitude * (1.0F / (1 << (bias + mantissa_bits - 1)))};
  uint32_t bits = choose(magnitude < 1 << mantissa_bits, subnormal.bits, normal);
  return bits | choose(magnitude >= first_special, 0x7f800000, 0) | code >> width << 31;
}

INLINED float value_of(number_type type, uint32_t code) {
  static const float iq4_values[] = {IQ4_VALUES};
  float_bits result = {.bits = code};
  if (type == NUMBER_IQ4) result.value = iq4_values[code];
  if (type == NUMBER_UNSIGNED) result.value = (float)(int32_t)code;
  if (type == NUMBER_INT8) result.value = (float)(int8_t)code;
  if (type == NUMBER_E2M1) result.bits = small_float(code, 2, 1, INT32_MAX);
  if (type == NUMBER_E4M3) result.bits = small_float(code, 4, 3, 0x7f);
  if (type == NUMBER_E5M2) result.bits = small_float(code, 5, 2, 0x7c);
  if (type == NUMBER_F16) result.bits = small_float(code, 5, 10, 0x7c00);
  if (type == NUMBER_BF16) result.bits = code << 16;
  if (type == NUMBER_E8M0) result.bits = code << 23 | choose(code == 0 || code == 255, 1 << 22, 0);
  return result.value;
}

INLINED void widen_as(number_type type, int size_bytes, const uint8_t *from, int count,
                      float *values) {
#pragma omp simd
  for (int i = 0; i < count; i++) values[i] = value_of(type, load(from, i, size_bytes));
}

CLONED void encoding_widen(number_type type, const uint8_t *from, int count, float *values) {
  if (type == NUMBER_UINT4) type = NUMBER_UNSIGNED;
  if (type == NUMBER_UNSIGNED) widen_as(NUMBER_UNSIGNED, 1, from, count, values);
  if (type == NUMBER_IQ4) widen_as(NUMBER_IQ4, 1, from, count, values);
  if (type == NUMBER_E2M1) widen_as(NUMBER_E2M1, 1, from, count, values);
  if (type == NUMBER_INT8) widen_as(NUMBER_INT8, 1, from, count, values);
  if (type == NUMBER_E4M3) widen_as(NUMBER_E4M3, 1, from, count, values);
  if (type == NUMBER_E5M2) widen_as(NUMBER_E5M2, 1, from, count, values);
  if (type == NUMBER_E8M0) widen_as(NUMBER_E8M0, 1, from, count, values);
  if (type == NUMBER_BF16) widen_as(NUMBER_BF16, 2, from, count, values);
  if (type == NUMBER_F16) widen_as(NUMBER_F16, 2, from, count, values);
  if (type == NUMBER_F32) widen_as(NUMBER_F32, 4, from, count, values);
}

// Times 2^-120, an FP32's low exponent bits are an E4M3's.
void encoding_to_e4m3(const float *values, float scale, int count, uint8_t *codes) {
  for (int i = 0; i < count; i++) {
    float_bits small = {values[i] / scale * 0x1p-120F};
    uint32_t magnitude = small.bits & INT32_MAX;
    uint32_t nearest = (magnitude + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    codes[i] = (small.bits >> 24 & 0x80) | (magnitude > 0x7f800000 ? 0x7f : MIN(nearest, 0x7e));
  }
}

CLONED void encoding_spread(const uint8_t *stream, int bits, int count, uint8_t *codes) {
  int done = 0;
  if (bits == 4) {
    done = count / 2 * 2;
#pragma omp simd
    for (int i = 0; i < count / 2; i++) {
      uint16_t pair = (stream[i] | stream[i] << 4) & 0x0f0f;
      memcpy(codes + (size_t)i * 2, &pair, 2);
    }
  }
  // Eight codes at a time: halves, then quarters, then eighths move apart.
  uint64_t half = (UINT64_C(1) << 4 * bits) - 1;
  uint64_t quarters = ((1 << 2 * bits) - 1) * UINT64_C(0x0000000100000001);
  uint64_t eighths = ((1 << bits) - 1) * UINT64_C(0x0001000100010001);
  for (int size_bytes = DIVIDE_UP(count * bits, 8); done < count; done += 8) {
    int at = done / 8 * bits + done % 8 * bits / 8;
    uint64_t word = 0;
    if (at + 8 <= size_bytes) {
      memcpy(&word, stream + at, 8);
    } else {
      memcpy(&word, stream + at, size_bytes - at);
    }
    word = (word & half) | (word >> 4 * bits & half) << 32;
    word = (word & quarters) | (word >> 2 * bits & quarters) << 16;
    word = (word & eighths) | (word >> bits & eighths) << 8;
    memcpy(codes + done, &word, 8);
  }
}

enum { RUN = 16, TILE_COLUMNS = 2048 };  // a group is whole runs, and a tile stays in the L1 cache

// The scales of the groups that a tile of columns meets.
typedef struct {
  float zeros[TILE_COLUMNS / RUN + 1];
  float scales[TILE_COLUMNS / RUN + 1];
  float offsets[TILE_COLUMNS / RUN + 1];
} group_scales;

// Some groups' numbers in a plane of scales or of offsets.
INLINED void widen_groups(const encoding *scheme, const uint8_t *numbers, int first, int count,
                          float *values) {
  uint8_t spread[TILE_COLUMNS / RUN + 8];
  numbers += encoding_plane_bytes(scheme, PLANE_SCALES, first * scheme->group);
  if (scheme->scale == NUMBER_UINT4) {
    encoding_spread(numbers, 4, count, spread);
    numbers = spread;
  }
  encoding_widen(scheme->scale, numbers, count, values);
}

INLINED void read_scales(const encoding *scheme, const planes *row, int first, int count,
                         group_scales *out) {
  widen_groups(scheme, row->bytes[PLANE_SCALES], first, count, out->scales);
  if (scheme->has_offsets) {
    widen_groups(scheme, row->bytes[PLANE_OFFSETS], first, count, out->offsets);
  }
  if (scheme->has_zeros) {
    encoding_widen(NUMBER_UNSIGNED, row->bytes[PLANE_ZEROS] + first, count, out->zeros);
  }
  for (int g = 0; g < count && number_has_two_levels(scheme->scale); g++) {
    int at = (first + g) * scheme->group / SUPER_GROUP * 2;
    const uint8_t *factors = row->bytes[PLANE_SUPER_SCALES];
    out->scales[g] *= value_of(NUMBER_F16, load(factors, at, 2));
    if (scheme->has_offsets) out->offsets[g] *= value_of(NUMBER_F16, load(factors, at + 1, 2));
  }
}

// Turns the values of the columns from `first` to `end` into weights.
INLINED void apply_scales(const encoding *scheme, const planes *row, int first, int end,
                          float *weights) {
  float row_scale = value_of(NUMBER_F32, load(row->bytes[PLANE_ROW_SCALES], 0, 4));
  int group = scheme->group ? scheme->group : end;
  int first_group = first / group;
  int count = DIVIDE_UP(end, group) - first_group;
  group_scales groups = {.scales = {1}};
  if (scheme->group) read_scales(scheme, row, first_group, count, &groups);

  const encoding plain = *scheme;  // which the stores below cannot change
  for (int g = 0, k = first; k < end; g++) {
    float zero = plain.has_zeros ? groups.zeros[g] : (float)plain.zero;
    float offset = plain.has_offsets ? groups.offsets[g] : 0;
    float scale = groups.scales[g];
    int stop = MIN(end, (first_group + g + 1) * group);
    for (; k + RUN <= stop; k += RUN) {
      float *run = weights + k;
#pragma omp simd
      for (int i = 0; i < RUN; i++) run[i] = ((run[i] - zero) * scale + offset) * row_scale;
    }
    for (; k < stop; k++) weights[k] = ((weights[k] - zero) * scale + offset) * row_scale;
  }
}

CLONED void encoding_decode_row(const encoding *scheme, int columns, planes row, float *weights) {
  int bits = scheme->code_bits;
  if (bits > 8) {
    encoding_widen(scheme->code, row.bytes[PLANE_CODES], columns, weights);
    return;
  }
  for (int first = 0; first < columns; first += TILE_COLUMNS) {
    int count = MIN(TILE_COLUMNS, columns - first);
    const uint8_t *codes = row.bytes[PLANE_CODES] + first / 8 * bits;
    uint8_t spread[TILE_COLUMNS + 8];
    if (bits < 8) {
      encoding_spread(codes, bits, count, spread);
      codes = spread;
    }
    encoding_widen(scheme->code, codes, count, weights + first);
    apply_scales(scheme, &row, first, first + count, weights);
  }
}
