// AWQ's gemm layout: W = (q - zero) * scale, with every tensor transposed. A word of codes or of
// zeros holds eight outputs of one input, the even ones first.

#include "base/numbers.h"
#include "model/formats/integers.h"

static bool recognizes(const module *from) {
  const tensor_index *tensors = from->tensors;
  const json_t *settings = tensors->source->quantization.keys;
  if (!module_find(from, "qweight")) return false;
  if (!*tensors->method) return json_object_get(settings, "zero_point");
  return IS_ONE_OF(tensors->method, "awq") ||
         IS_ONE_OF(setting_text(settings, "packing_format"), "*awq");
}

static int shift_of(int row) {
  return 4 * (row % 2 * 4 + row % 8 / 2);
}

static uint32_t zero_of(const stored_matrix *self, int row, int group) {
  return grid_word(&self->zeros, row / 8, group) >> shift_of(row) & 15;
}

enum { TILE_COLUMNS = 128 };

// Works in tiles, so that each cache line and each word of the transposed tensor is read once.
static void lower_codes(const stored_matrix *self, int first_row, int row_count, uint8_t *out) {
  size_t row_bytes = self->columns / 2;
  for (int left = 0; left < self->columns; left += TILE_COLUMNS) {
    int pairs = MIN(TILE_COLUMNS, self->columns - left) / 2;
    uint32_t even[TILE_COLUMNS / 2];
    uint32_t odd[TILE_COLUMNS / 2];
    for (int row = first_row; row < first_row + row_count; row++) {
      for (int i = 0; i < pairs && (row == first_row || row % 8 == 0); i++) {
        even[i] = grid_word(&self->codes, row / 8, left + 2 * i);
        odd[i] = grid_word(&self->codes, row / 8, left + 2 * i + 1);
      }
      uint8_t *to = out + (row - first_row) * row_bytes + left / 2;
      int shift = shift_of(row);
#pragma omp simd
      for (int i = 0; i < pairs; i++) to[i] = (even[i] >> shift & 15) | (odd[i] >> shift & 15) << 4;
    }
  }
}

static void lower(const stored_matrix *self, int first_row, int row_count, planes out) {
  lower_codes(self, first_row, row_count, out.bytes[PLANE_CODES]);
  lower_scales(self, first_row, row_count, out);
  lower_zeros(self, first_row, row_count, out, zero_of);
}

static status bind(const module *whole, stored_matrix *out) {
  const document *settings = &whole->tensors->source->quantization;
  const char *version = setting_text(settings->keys, "version");
  if (version && strcasecmp(version, "gemm") != 0) {
    return failure(STATUS_UNIMPLEMENTED, "%s: version is %s, but only gemm is supported",
                   settings->file, version);
  }
  module from = *whole;
  from.transposed = true;
  out->format = "AWQ";
  out->encoding = (encoding){.code = NUMBER_UNSIGNED, .code_bits = 4};
  out->lower = lower;
  TRY(module_take(&from, "qweight", KIND(I32), (extent){DIVIDE_UP(from.rows, 8), from.columns},
                  &out->codes));
  if (from.columns % 2) {
    return tensor_context(out->codes.from,
                          failure(STATUS_UNIMPLEMENTED, "it has an odd number of inputs"));
  }
  TRY(take_scales(&from, FLOAT_KINDS, true, out));
  return take_packed_zeros(&from, "qzeros", out);
}

const weight_format awq_format = {recognizes, bind};
