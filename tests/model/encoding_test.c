// Decoding against the formula of encoding.h, worked one weight at a time.

#include "model/weights/encoding.h"

#include <math.h>

#include "base/memory.h"
#include "tests/support/check.h"

static double small_float(uint32_t code, int exponent_bits, int mantissa_bits) {
  int exponent = (int)(code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  int mantissa = (int)code & ((1 << mantissa_bits) - 1);
  int bias = (1 << (exponent_bits - 1)) - 1;
  double size = exponent ? ldexp(mantissa + (1 << mantissa_bits), exponent - 1) : mantissa;
  return ldexp(code >> (exponent_bits + mantissa_bits) & 1 ? -size : size,
               1 - bias - mantissa_bits);
}

// Each type's width, and the bits that are all set in a number that is not finite.
static const struct {
  int bits;
  int exponent_bits;
  uint32_t special;
} types[] = {
    [NUMBER_UNSIGNED] = {8, 0, 0},      [NUMBER_INT8] = {8, 0, 0},
    [NUMBER_IQ4] = {4, 0, 0},           [NUMBER_UINT4] = {4, 0, 0},
    [NUMBER_E2M1] = {4, 2, 0},          [NUMBER_E4M3] = {8, 4, 0x7f},
    [NUMBER_E5M2] = {8, 5, 0x7c},       [NUMBER_E8M0] = {8, 0, 0xff},
    [NUMBER_BF16] = {16, 8, 0x7f80},    [NUMBER_F16] = {16, 5, 0x7c00},
    [NUMBER_F32] = {32, 8, 0x7f800000},
};

static float number_at(number_type type, int bits, const uint8_t *stream, int index) {
  uint32_t code = 0;
  for (int i = 0, at = index * bits; i < bits; i++, at++)
    code |= (uint32_t)(stream[at / 8] >> at % 8 & 1) << i;
  if (types[type].special && (code & types[type].special) == types[type].special) return NAN;
  if (type == NUMBER_UNSIGNED || type == NUMBER_UINT4) return (float)code;
  if (type == NUMBER_IQ4) return (const float[]){IQ4_VALUES}[code];
  if (type == NUMBER_INT8) return (float)((int)code - (code > 127 ? 256 : 0));
  if (type == NUMBER_E8M0) return ldexpf(1, (int)code - 127);
  return (float)small_float(code, types[type].exponent_bits, bits - 1 - types[type].exponent_bits);
}

static float weight_at(const encoding *scheme, planes row, int k) {
  float value = number_at(scheme->code, scheme->code_bits, row.bytes[PLANE_CODES], k);
  if (scheme->code_bits > 8) return value;
  int g = scheme->group ? k / scheme->group : 0;
  int bits = types[scheme->scale].bits;
  float zero = scheme->has_zeros ? (float)row.bytes[PLANE_ZEROS][g] : (float)scheme->zero;
  float scale = scheme->group ? number_at(scheme->scale, bits, row.bytes[PLANE_SCALES], g) : 1;
  float offset =
      scheme->has_offsets ? number_at(scheme->scale, bits, row.bytes[PLANE_OFFSETS], g) : 0;
  if (number_has_two_levels(scheme->scale)) {
    const uint8_t *factors = row.bytes[PLANE_SUPER_SCALES];
    scale *= number_at(NUMBER_F16, 16, factors, k / SUPER_GROUP * 2);
    if (scheme->has_offsets) offset *= number_at(NUMBER_F16, 16, factors, k / SUPER_GROUP * 2 + 1);
  }
  return ((value - zero) * scale + offset) *
         number_at(NUMBER_F32, 32, row.bytes[PLANE_ROW_SCALES], 0);
}

static void assert_same(float actual, float expected) {
  if (isfinite(expected) ? actual != expected : isfinite(actual))
    fail_msg("got %a, not %a", actual, expected);
}

TEST(every_small_number_widens_exactly) {
  for (number_type type = NUMBER_UNSIGNED; type < NUMBER_F32; type++) {
    for (uint32_t code = 0; code < 1U << types[type].bits; code++) {
      float value;
      encoding_widen(type, (const uint8_t *)&code, 1, &value);
      assert_same(value, number_at(type, types[type].bits, (const uint8_t *)&code, 0));
    }
  }
}

static encoding random_encoding(uint64_t *seed) {
  static const number_type floats[] = {NUMBER_IQ4,  NUMBER_E2M1, NUMBER_E4M3, NUMBER_E5M2,
                                       NUMBER_BF16, NUMBER_F16,  NUMBER_F32};
  static const number_type scales[] = {NUMBER_NONE, NUMBER_INT8, NUMBER_UINT4, NUMBER_E4M3,
                                       NUMBER_E8M0, NUMBER_BF16, NUMBER_F16,   NUMBER_F32};
  encoding scheme = {.code = NUMBER_UNSIGNED,
                     .code_bits = 2 + random_below(seed, 7),
                     .zero = random_below(seed, 129)};
  if (random_below(seed, 2)) {
    number_type code = floats[random_below(seed, COUNT_OF(floats))];
    scheme = (encoding){.code = code, .code_bits = types[code].bits};
  }
  if (scheme.code_bits <= 8) scheme.scale = scales[random_below(seed, COUNT_OF(scales))];
  if (scheme.scale == NUMBER_NONE) return scheme;
  scheme.group = number_has_two_levels(scheme.scale) || random_below(seed, 2)
                     ? 16 << random_below(seed, 4)
                     : 16 + 16 * random_below(seed, 200);
  scheme.has_zeros = random_below(seed, 2);
  scheme.has_offsets = random_below(seed, 2);
  return scheme;
}

// Each plane has memory of its exact size, so that the sanitizer sees a read past its end.
TEST(rows_follow_the_formula) {
  uint64_t seed = 1;
  for (int round = 0; round < 1000; round++) {
    encoding scheme = random_encoding(&seed);
    int columns = 1 + random_below(&seed, round % 4 ? 100 : 5000);
    planes row = {0};
    for (plane p = 0; p < PLANE_COUNT; p++) {
      size_t size_bytes = encoding_plane_bytes(&scheme, p, columns);
      if (size_bytes) row.bytes[p] = NEW_ARRAY(uint8_t, size_bytes);
      for (size_t i = 0; i < size_bytes; i++) row.bytes[p][i] = (uint8_t)random_bits(&seed);
    }
    float row_scale = random_float(&seed);
    if (row.bytes[PLANE_ROW_SCALES])
      memcpy(row.bytes[PLANE_ROW_SCALES], &row_scale, sizeof row_scale);

    float *weights = NEW_ARRAY(float, columns);
    encoding_decode_row(&scheme, columns, row, weights);
    for (int k = 0; k < columns; k++) assert_same(weights[k], weight_at(&scheme, row, k));
    free(weights);
    for (plane p = 0; p < PLANE_COUNT; p++) free(row.bytes[p]);
  }
}

static int e4m3_of(double value) {
  uint8_t code;
  encoding_to_e4m3(&(float){(float)value}, 1, 1, &code);
  return code;
}

TEST(e4m3_is_the_nearest_finite_code) {
  for (int code = 0; code < 0x7e; code++) {
    double low = small_float(code, 4, 3), gap = small_float(code + 1, 4, 3) - low;
    assert_int_equal(e4m3_of(low + 0.49 * gap), code);
    assert_int_equal(e4m3_of(low + 0.5 * gap), code + code % 2);
    assert_int_equal(e4m3_of(-low - 0.51 * gap), 0x80 + code + 1);
  }
  assert_int_equal(e4m3_of(470), 0x7e);
  assert_int_equal(e4m3_of(-INFINITY), 0xfe);
  assert_int_equal(e4m3_of(NAN), 0x7f);
}

TEST(planes_are_laid_out_apart_and_aligned) {
  encoding nvfp4 = {.code = NUMBER_E2M1, .code_bits = 4, .scale = NUMBER_E4M3, .group = 16};
  uint8_t buffer[320];
  assert_int_equal(encoding_row_bytes(&nvfp4, 96), 48 + 6 + 4);
  assert_int_equal(encoding_layout_bytes(&nvfp4, 96, 3), sizeof buffer);
  planes last = encoding_skip_rows(&nvfp4, 96, encoding_lay_out(&nvfp4, 96, 3, buffer), 2);
  assert_ptr_equal(last.bytes[PLANE_CODES], buffer + 96);
  assert_ptr_equal(last.bytes[PLANE_SCALES], buffer + 192 + 12);
  assert_ptr_equal(last.bytes[PLANE_ROW_SCALES], buffer + 256 + 8);
  assert_null(last.bytes[PLANE_ZEROS]);
  assert_string_equal(encoding_describe(&nvfp4).text, "e2m1, e4m3 scale per 16");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_small_number_widens_exactly),
      cmocka_unit_test(rows_follow_the_formula),
      cmocka_unit_test(e4m3_is_the_nearest_finite_code),
      cmocka_unit_test(planes_are_laid_out_apart_and_aligned),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
