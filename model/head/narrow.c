#include "model/head/narrow.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

static const encoding ENCODINGS[] = {
    [NARROW_INT8] = {NUMBER_UNSIGNED, 8, .zero = 128},
    [NARROW_INT4] = {NUMBER_UNSIGNED, 4, NUMBER_BF16, 64, .zero = 8},
    [NARROW_FP8_ROW] = {NUMBER_E4M3, 8, .group = 0},
    [NARROW_FP8_BLOCK] = {NUMBER_E4M3, 8, NUMBER_F32, .group = 128},
    [NARROW_RESIDUAL] = {NUMBER_UNSIGNED, 4, NUMBER_F32, 64, .zero = 8},
};

// The `source` of one part.
typedef struct {
  const matrix_part *stored;
  int columns;
  narrowing how;
  float *reaches;
} narrow;

typedef struct {
  matrix base;
  narrow parts[MATRIX_PART_LIMIT];
} narrow_matrix;

// Compares bit patterns, so that a NaN wins and spoils the row, as it spoils the stored one.
static float greatest_magnitude(const float *values, int count) {
  int32_t greatest = 0;
#pragma omp simd reduction(max : greatest)
  for (int i = 0; i < count; i++) {
    int32_t bits;
    memcpy(&bits, &values[i], sizeof bits);
    greatest = MAX(greatest, bits & INT32_MAX);
  }
  float magnitude;
  memcpy(&magnitude, &greatest, sizeof magnitude);
  return magnitude;
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
static uint8_t to_integer(float value, int zero) {
  uint32_t bits;
  memcpy(&bits, &(float){value + 0x1.8p23F}, sizeof bits);
  return bits + zero;
}

static float round_up_to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  bits = (bits + 0xffffU) & ~0xffffU;
  memcpy(&value, &bits, sizeof bits);
  return value;
}

// Quantizes weights that share a scale, and returns that scale.
static float encode_group(const encoding *scheme, const float *weights, int count, uint8_t *codes) {
  float top_code = scheme->code == NUMBER_E4M3 ? 448 : scheme->zero - 1;
  float scale = greatest_magnitude(weights, count) / top_code + FLT_MIN;
  if (scheme->scale == NUMBER_BF16) scale = round_up_to_bf16(scale);
  int zero = scheme->zero;
  if (scheme->code == NUMBER_E4M3) {
    encoding_to_e4m3(weights, scale, count, codes);
  } else {
#pragma omp simd
    for (int i = 0; i < count; i++) codes[i] = to_integer(weights[i] / scale, zero);
  }
  return scale;
}

// `codes` is scratch, a byte for each column and one more.
static void encode_row(const encoding *scheme, const float *weights, int columns, uint8_t *codes,
                       planes out) {
  float row_scale = scheme->group ? 1 : encode_group(scheme, weights, columns, codes);
  memcpy(out.bytes[PLANE_ROW_SCALES], &row_scale, sizeof row_scale);
  for (int first = 0; scheme->group && first < columns; first += scheme->group) {
    float scale =
        encode_group(scheme, weights + first, MIN(scheme->group, columns - first), codes + first);
    size_t size = scheme->scale == NUMBER_BF16 ? 2 : sizeof scale;  // of the float's high bytes
    memcpy(out.bytes[PLANE_SCALES] + first / scheme->group * size,
           (char *)&scale + sizeof scale - size, size);
  }
  if (scheme->code_bits == 8) {
    memcpy(out.bytes[PLANE_CODES], codes, columns);
    return;
  }
  for (int i = 0; i < columns; i += 2) out.bytes[PLANE_CODES][i / 2] = codes[i] | codes[i + 1] << 4;
}

// A row's error bound. By Cauchy-Schwarz, a change d in the weights moves a sum by at most |d| |x|.
// Each of the two sums may also lose a unit in the last place for each of its terms, and a GPU
// rounds F16 and F32 weights to BF16.
static float reach_of(const narrow *self, const float *weights, const float *rounded) {
  int columns = self->columns;
  double length = 0, error = 0;
#pragma omp simd reduction(+ : length, error)
  for (int i = 0; i < columns; i++) {
    double weight = weights[i], change = weight - rounded[i];
    length += weight * weight;
    error += change * change;
  }
  double summing = (columns + 8) * 0x1p-22;
  double holding = self->stored->encoding.code == NUMBER_BF16 ? 0 : 0x1p-8;
  return (float)((sqrt(error) + sqrt(length) * (summing + holding)) * (1 + summing));
}

// One thread's working rows.
typedef struct {
  float *weights;
  float *rounded;
  uint8_t *codes;
  uint8_t *encoded;  // any one row
} scratch;

static status narrow_row(const narrow *self, index_range window, int row, scratch work,
                         planes out) {
  int columns = self->columns;
  planes stored = encoding_lay_out(&self->stored->encoding, columns, 1, work.encoded);
  TRY(self->stored->read(self->stored, 0, row, 1, stored));
  encoding_decode_row(&self->stored->encoding, columns, stored, work.weights);
  if (self->how == NARROW_RESIDUAL) {
    const encoding *first = &ENCODINGS[NARROW_FP8_ROW];
    planes fp8 = encoding_lay_out(first, columns, 1, work.encoded);
    encode_row(first, work.weights, columns, work.codes, fp8);
    encoding_decode_row(first, columns, fp8, work.rounded);
    for (int i = 0; i < columns; i++) work.weights[i] -= work.rounded[i];
  }
  const encoding *scheme = &ENCODINGS[self->how];
  encode_row(scheme, work.weights + window.first, window.count, work.codes, out);
  if (self->reaches) {
    encoding_decode_row(scheme, columns, out, work.rounded);
    self->reaches[row] = reach_of(self, work.weights, work.rounded);
  }
  return ok();
}

static status read_rows(const matrix_part *part, int index, int first_row, int row_count,
                        planes out) {
  (void)index;
  const narrow *self = part->source;
  int columns = self->columns;
  size_t encoded_bytes = encoding_layout_bytes(&self->stored->encoding, columns, 1) +
                         encoding_layout_bytes(&ENCODINGS[NARROW_FP8_ROW], columns, 1);
  scratch work = {NEW_ARRAY(float, columns), NEW_ARRAY(float, columns),
                  NEW_ARRAY(uint8_t, columns + 1), NEW_ARRAY(uint8_t, encoded_bytes)};
  index_range window = part->window.count ? part->window : (index_range){0, columns};
  status result = ok();
  for (int i = 0; i < row_count && result.code == STATUS_OK; i++) {
    planes row = encoding_skip_rows(&part->encoding, window.count, out, i);
    result = narrow_row(self, window, first_row + i, work, row);
  }
  free(work.weights);
  free(work.rounded);
  free(work.codes);
  free(work.encoded);
  return result;
}

matrix *narrow_create(const matrix *stored, narrowing how, float *reaches) {
  narrow_matrix *self = NEW(narrow_matrix);
  self->base = *stored;
  for (int i = 0; i < stored->part_count; i++) {
    self->parts[i] = (narrow){&stored->parts[i], stored->columns, how, reaches};
    self->base.parts[i] = (matrix_part){.encoding = ENCODINGS[how],
                                        .rows = stored->parts[i].rows,
                                        .read = read_rows,
                                        .source = &self->parts[i]};
  }
  if (how == NARROW_RESIDUAL) self->base.bias = NULL;
  return &self->base;
}
