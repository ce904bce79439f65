#include "model/weights/encoding.h"

#include <stdio.h>

#include "base/numbers.h"

static const struct {
  const char *name;
  int bits;  // 0 for the types that are only ever codes
} numbers[] = {
    [NUMBER_NONE] = {"none", 0},
    [NUMBER_UNSIGNED] = {"u", 0},
    [NUMBER_IQ4] = {"iq4", 0},
    [NUMBER_INT8] = {"two-level", 8},
    [NUMBER_UINT4] = {"two-level u4", 4},
    [NUMBER_E2M1] = {"e2m1", 0},
    [NUMBER_E4M3] = {"e4m3", 8},
    [NUMBER_E5M2] = {"e5m2", 8},
    [NUMBER_E8M0] = {"e8m0", 8},
    [NUMBER_BF16] = {"bf16", 16},
    [NUMBER_F16] = {"f16", 16},
    [NUMBER_F32] = {"f32", 32},
};

enum { PLANE_ALIGNMENT = 64 };

size_t encoding_plane_bytes(const encoding *scheme, plane which, int columns) {
  size_t groups = scheme->group ? DIVIDE_UP(columns, scheme->group) : 0;
  size_t scale_bytes = DIVIDE_UP(groups * numbers[scheme->scale].bits, 8);
  switch (which) {
    case PLANE_CODES:
      return DIVIDE_UP((size_t)columns * scheme->code_bits, 8);
    case PLANE_SCALES:
      return scale_bytes;
    case PLANE_ZEROS:
      return scheme->has_zeros ? groups : 0;
    case PLANE_OFFSETS:
      return scheme->has_offsets ? scale_bytes : 0;
    case PLANE_SUPER_SCALES:
      return number_has_two_levels(scheme->scale)
                 ? DIVIDE_UP(columns, SUPER_GROUP) * sizeof(uint16_t[2])
                 : 0;
    case PLANE_ROW_SCALES:
      return scheme->code_bits <= 8 ? sizeof(float) : 0;
    case PLANE_COUNT:
      break;
  }
  return 0;
}

size_t encoding_row_bytes(const encoding *scheme, int columns) {
  size_t total = 0;
  for (plane p = 0; p < PLANE_COUNT; p++) total += encoding_plane_bytes(scheme, p, columns);
  return total;
}

static size_t padded_bytes(const encoding *scheme, plane which, int columns, size_t rows) {
  size_t size_bytes = encoding_plane_bytes(scheme, which, columns) * rows;
  return ROUND_UP(size_bytes, PLANE_ALIGNMENT);
}

size_t encoding_layout_bytes(const encoding *scheme, int columns, size_t rows) {
  size_t total = 0;
  for (plane p = 0; p < PLANE_COUNT; p++) total += padded_bytes(scheme, p, columns, rows);
  return total;
}

planes encoding_lay_out(const encoding *scheme, int columns, size_t rows, uint8_t *buffer) {
  planes result = {0};
  for (plane p = 0; p < PLANE_COUNT; p++) {
    if (encoding_plane_bytes(scheme, p, columns)) result.bytes[p] = buffer;
    buffer += padded_bytes(scheme, p, columns, rows);
  }
  return result;
}

planes encoding_skip_rows(const encoding *scheme, int columns, planes from, size_t rows) {
#pragma GCC unroll PLANE_COUNT
  for (plane p = 0; p < PLANE_COUNT; p++) {
    if (from.bytes[p]) from.bytes[p] += encoding_plane_bytes(scheme, p, columns) * rows;
  }
  return from;
}

bool encoding_equal(const encoding *a, const encoding *b) {
  return a->code == b->code && a->code_bits == b->code_bits && a->scale == b->scale &&
         a->group == b->group && a->zero == b->zero && a->has_zeros == b->has_zeros &&
         a->has_offsets == b->has_offsets;
}

encoding_name encoding_describe(const encoding *scheme) {
  char bits[12] = "";
  char groups[56] = "";
  if (scheme->code == NUMBER_UNSIGNED) snprintf(bits, sizeof bits, "%d", scheme->code_bits);
  if (scheme->group) {
    snprintf(groups, sizeof groups, ", %s scale%s%s per %d", numbers[scheme->scale].name,
             scheme->has_zeros ? " and zero" : "", scheme->has_offsets ? " and offset" : "",
             scheme->group);
  }
  encoding_name name;
  snprintf(name.text, sizeof name.text, "%.4s%s%s", numbers[scheme->code].name, bits, groups);
  return name;
}
