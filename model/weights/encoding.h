// How weights are held, whatever file format they came from:
//
//     W[n,k] = ((value(code[n,k]) - zero[n,g]) * scale[n,g] + offset[n,g]) * row_scale[n]
//
// with g = k / group. Each term is a plane: a row-major array with one row for each row of W.
// Formats lower their tensors to planes, and backends read planes. Neither knows the other.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
  NUMBER_NONE,
  NUMBER_UNSIGNED,  // a code of 2 to 8 bits
  NUMBER_IQ4,       // a code of 4 bits that picks one of IQ4_VALUES
  NUMBER_INT8,      // a scale or offset of two levels: see PLANE_SUPER_SCALES
  NUMBER_UINT4,     // likewise, two to a byte, the first in its low bits
  NUMBER_E2M1,
  NUMBER_E4M3,
  NUMBER_E5M2,
  NUMBER_E8M0,
  NUMBER_BF16,
  NUMBER_F16,
  NUMBER_F32,
} number_type;

// GGUF's non-linear values, for an array's initializer.
#define IQ4_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

static inline bool number_has_two_levels(number_type scale) {
  return scale == NUMBER_INT8 || scale == NUMBER_UINT4;
}

typedef struct {
  number_type code;
  int code_bits;
  number_type scale;  // NUMBER_NONE: the scale is 1
  int group;          // a multiple of 16; a row's last group may be short; 0 without scales
  int zero;           // of every group, where there is no plane of zeros
  bool has_zeros;
  bool has_offsets;
} encoding;

enum { SUPER_GROUP = 256 };

typedef enum {
  PLANE_CODES,         // one bit stream a row, least significant bit first
  PLANE_SCALES,        // one for each group
  PLANE_ZEROS,         // one byte for each group
  PLANE_OFFSETS,       // one for each group, of the scales' type
  PLANE_SUPER_SCALES,  // with two-level scales: two F16 for each SUPER_GROUP columns, the factors
                       // of their scales and of their offsets
  PLANE_ROW_SCALES,    // one F32; absent, so 1, where codes are 16 or 32 bits wide
  PLANE_COUNT,
} plane;

// Consecutive rows of a matrix. An absent plane is never touched.
typedef struct {
  uint8_t *bytes[PLANE_COUNT];
} planes;

// The bytes that one row takes in one plane: 0 if the encoding has no such plane.
size_t encoding_plane_bytes(const encoding *scheme, plane which, int columns);

// The bytes that one row takes in all planes.
size_t encoding_row_bytes(const encoding *scheme, int columns);

// The bytes that `encoding_lay_out` needs.
size_t encoding_layout_bytes(const encoding *scheme, int columns, size_t rows);

// Cuts a buffer into the planes of `rows` rows, each at a multiple of 64 bytes from its start.
planes encoding_lay_out(const encoding *scheme, int columns, size_t rows, uint8_t *buffer);

// The planes that start `rows` rows further on.
planes encoding_skip_rows(const encoding *scheme, int columns, planes from, size_t rows);

// Writes the FP32 weights of the first row of `row`.
void encoding_decode_row(const encoding *scheme, int columns, planes row, float *weights);

// Unpacks a bit stream into one byte for each code. It may write 7 bytes more than `count`.
void encoding_spread(const uint8_t *stream, int bits, int count, uint8_t *codes);

// Converts numbers to FP32, which loses nothing. Those of under 8 bits must be spread first.
void encoding_widen(number_type type, const uint8_t *from, int count, float *values);

// Writes the nearest E4M3 code of each value / scale, ties to even, and saturates.
void encoding_to_e4m3(const float *values, float scale, int count, uint8_t *codes);

bool encoding_equal(const encoding *a, const encoding *b);

// A short name, such as "e2m1, e4m3 scale per 16".
typedef struct {
  char text[72];
} encoding_name;
encoding_name encoding_describe(const encoding *scheme);
