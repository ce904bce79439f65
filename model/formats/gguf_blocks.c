// GGUF's quantized types. A block keeps its scales beside its codes, and splits each code's bits
// over several arrays. d, m and dmin are F16.

#include "base/numbers.h"
#include "model/formats/integers.h"

enum { SMALL = 32 };  // the values in a block that is not a K-quant's

// Where one block's terms go, and a byte for each of its codes.
typedef struct {
  uint8_t *restrict codes;
  uint8_t *restrict scales;
  uint8_t *restrict offsets;
  uint8_t *restrict super_scales;
} block_output;

// Low nibbles are the first `count` codes, and high nibbles the next.
static inline void split_nibbles(const uint8_t *restrict bytes, int count,
                                 uint8_t *restrict codes) {
#pragma omp simd
  for (int i = 0; i < count; i++) {
    codes[i] = bytes[i] & 15;
    codes[count + i] = bytes[i] >> 4;
  }
}

// Each of 32 codes gets some bits above its `low_bits` from one of 32 bytes.
static inline void add_high_bits(const uint8_t *restrict bytes, int shift, int mask, int low_bits,
                                 uint8_t *restrict codes) {
#pragma omp simd
  for (int i = 0; i < SMALL; i++) codes[i] |= (bytes[i] >> shift & mask) << low_bits;
}

// 32 fifth bits, then 16 bytes of nibbles.
static inline void split_five_bits(const uint8_t *bytes, uint8_t *codes) {
  uint64_t fifth[SMALL / 8];
  for (int i = 0; i < SMALL / 8; i++) {
    // Byte j of the word keeps only bit j, which the addition carries to its top.
    fifth[i] = (bytes[i] * 0x0101010101010101U & 0x8040201008040201U) + 0x7f7f7f7f7f7f7f7fU;
  }
  split_nibbles(bytes + 4, 16, codes);
  add_high_bits((const uint8_t *)fifth, 7, 1, 4, codes);
}

// Each 32 bytes hold 128 codes of 2 bits, the first 32 in their lowest bits.
static inline void split_bit_pairs(const uint8_t *restrict bytes, uint8_t *restrict codes) {
  for (int j = 0; j < 8; j++) {
#pragma omp simd
    for (int i = 0; i < SMALL; i++)
      codes[j * SMALL + i] = bytes[j / 4 * SMALL + i] >> j % 4 * 2 & 3;
  }
}

static inline void copy_d(const uint8_t *d, const block_output *out) {
  memcpy(out->super_scales, d, 2);
  memset(out->super_scales + 2, 0, 2);
}

static inline void copy_d_and_dmin(const uint8_t *d, const block_output *out) {
  memcpy(out->super_scales, d, 4);
  out->super_scales[3] ^= 0x80;  // minima are subtracted, and offsets added
}

// d, nibbles. IQ4_NL has the same.
static void unpack_q4_0(const uint8_t *block, const block_output *out) {
  memcpy(out->scales, block, 2);
  split_nibbles(block + 2, 16, out->codes);
}

// d, m, nibbles
static void unpack_q4_1(const uint8_t *block, const block_output *out) {
  memcpy(out->scales, block, 2);
  memcpy(out->offsets, block + 2, 2);
  split_nibbles(block + 4, 16, out->codes);
}

// d, fifth bits, nibbles
static void unpack_q5_0(const uint8_t *block, const block_output *out) {
  memcpy(out->scales, block, 2);
  split_five_bits(block + 2, out->codes);
}

// d, m, fifth bits, nibbles
static void unpack_q5_1(const uint8_t *block, const block_output *out) {
  memcpy(out->scales, block, 2);
  memcpy(out->offsets, block + 2, 2);
  split_five_bits(block + 4, out->codes);
}

// d, signed bytes
static void unpack_q8_0(const uint8_t *block, const block_output *out) {
  memcpy(out->scales, block, 2);
  uint8_t *codes = out->codes;
#pragma omp simd
  for (int i = 0; i < SMALL; i++) codes[i] = block[2 + i] ^ 0x80;
}

// an exponent, nibbles
static void unpack_mxfp4(const uint8_t *block, const block_output *out) {
  out->scales[0] = block[0];
  split_nibbles(block + 1, 16, out->codes);
}

// 16 bytes with a scale in the low nibble and a minimum in the high, 64 of bit pairs, d, dmin
static void unpack_q2_k(const uint8_t *block, const block_output *out) {
  for (size_t j = 0; j < 8; j++) {
    out->scales[j] = (block[2 * j] & 15) | block[2 * j + 1] << 4;
    out->offsets[j] = block[2 * j] >> 4 | (block[2 * j + 1] & 0xf0);
  }
  split_bit_pairs(block + 16, out->codes);
  copy_d_and_dmin(block + 80, out);
}

// 32 bytes of third bits, 64 of bit pairs, the nibbles of 16 scales, their high bit pairs, d
static void unpack_q3_k(const uint8_t *block, const block_output *out) {
  split_bit_pairs(block + 32, out->codes);
  for (int j = 0; j < 8; j++) add_high_bits(block, j, 1, 2, out->codes + j * SMALL);
  split_nibbles(block + 96, 8, out->scales);
  for (int j = 0; j < 16; j++) out->scales[j] += 16 * (block[104 + j % 4] >> j / 4 * 2 & 3) - 32;
  copy_d(block + 108, out);
}

// d, dmin, then eight 6-bit scales and eight 6-bit minima in 12 bytes
static void unpack_k_quant(const uint8_t *block, const uint8_t *nibbles, const block_output *out) {
  copy_d_and_dmin(block, out);
  const uint8_t *six = block + 4;
  for (size_t j = 0; j < 4; j++) {
    out->scales[j] = six[j] & 63;
    out->offsets[j] = six[j + 4] & 63;
    out->scales[j + 4] = (six[j + 8] & 15) | six[j] >> 6 << 4;
    out->offsets[j + 4] = six[j + 8] >> 4 | six[j + 4] >> 6 << 4;
    split_nibbles(nibbles + j * SMALL, SMALL, out->codes + j * 2 * SMALL);
  }
}

static void unpack_q4_k(const uint8_t *block, const block_output *out) {
  unpack_k_quant(block, block + 16, out);
}

// 32 bytes of fifth bits come before the nibbles.
static void unpack_q5_k(const uint8_t *block, const block_output *out) {
  unpack_k_quant(block, block + 48, out);
  for (int j = 0; j < 8; j++) add_high_bits(block + 16, j, 1, 4, out->codes + j * SMALL);
}

// 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales, d
static void unpack_q6_k(const uint8_t *block, const block_output *out) {
  for (size_t half = 0; half < 2; half++) {
    uint8_t *codes = out->codes + half * 128;
    split_nibbles(block + half * 64, 64, codes);
    for (int j = 0; j < 4; j++)
      add_high_bits(block + 128 + half * 32, 2 * j, 3, 4, codes + j * SMALL);
  }
  memcpy(out->scales, block + 192, 16);
  copy_d(block + 208, out);
}

// d, the high bit pairs of 8 scales, their nibbles, and 16 bytes of nibbles for each scale
static void unpack_iq4_xs(const uint8_t *block, const block_output *out) {
  copy_d(block, out);
  for (size_t j = 0; j < 8; j++) {
    int low = block[4 + j / 2] >> j % 2 * 4 & 15, high = block[2 + j / 4] >> j % 4 * 2 & 3;
    out->scales[j] = low + 16 * high - 32;
    split_nibbles(block + 8 + j * 16, 16, out->codes + j * SMALL);
  }
}

// Integers have either a constant zero or offsets.
#define INTEGERS(bits, scale_type, size, zero_code) \
  {NUMBER_UNSIGNED, bits, scale_type, size, zero_code, .has_offsets = (zero_code) == 0}

static const struct {
  void (*unpack)(const uint8_t *block, const block_output *out);
  encoding encoding;
} types[] = {
    [TENSOR_Q4_0] = {unpack_q4_0, INTEGERS(4, NUMBER_F16, 32, 8)},
    [TENSOR_Q4_1] = {unpack_q4_1, INTEGERS(4, NUMBER_F16, 32, 0)},
    [TENSOR_Q5_0] = {unpack_q5_0, INTEGERS(5, NUMBER_F16, 32, 16)},
    [TENSOR_Q5_1] = {unpack_q5_1, INTEGERS(5, NUMBER_F16, 32, 0)},
    [TENSOR_Q8_0] = {unpack_q8_0, INTEGERS(8, NUMBER_F16, 32, 128)},
    [TENSOR_Q2_K] = {unpack_q2_k, INTEGERS(2, NUMBER_UINT4, 16, 0)},
    [TENSOR_Q3_K] = {unpack_q3_k, INTEGERS(3, NUMBER_INT8, 16, 4)},
    [TENSOR_Q4_K] = {unpack_q4_k, INTEGERS(4, NUMBER_INT8, 32, 0)},
    [TENSOR_Q5_K] = {unpack_q5_k, INTEGERS(5, NUMBER_INT8, 32, 0)},
    [TENSOR_Q6_K] = {unpack_q6_k, INTEGERS(6, NUMBER_INT8, 16, 32)},
    [TENSOR_IQ4_NL] = {unpack_q4_0, {NUMBER_IQ4, 4, NUMBER_F16, .group = 32}},
    [TENSOR_IQ4_XS] = {unpack_iq4_xs, {NUMBER_IQ4, 4, NUMBER_INT8, .group = 32}},
    [TENSOR_MXFP4] = {unpack_mxfp4, {NUMBER_E2M1, 4, NUMBER_E8M0, .group = 32}},
};

enum { TILE_VALUES = 2048 };

// Rows are whole blocks, so a run of rows is a run of blocks, and each block is like a short row.
static void lower(const stored_matrix *self, int first_row, int row_count, planes out) {
  const tensor_type *type = self->codes.from->type;
  const uint8_t *block = grid_at(&self->codes, first_row, 0);
  size_t step[PLANE_COUNT];
  for (plane p = 0; p < PLANE_COUNT; p++)
    step[p] = encoding_plane_bytes(&self->encoding, p, type->block_values);
  uint8_t codes[TILE_VALUES];
  block_output next = {codes, out.bytes[PLANE_SCALES], out.bytes[PLANE_OFFSETS],
                       out.bytes[PLANE_SUPER_SCALES]};

  size_t total = (size_t)row_count * self->columns;
  for (size_t done = 0; done < total; done += TILE_VALUES) {
    int count = (int)MIN(TILE_VALUES, total - done);
    for (next.codes = codes; next.codes < codes + count; next.codes += type->block_values) {
      types[type->kind].unpack(block, &next);
      block += type->block_bytes;
      next.scales += step[PLANE_SCALES];
      if (next.offsets) next.offsets += step[PLANE_OFFSETS];
      if (next.super_scales) next.super_scales += step[PLANE_SUPER_SCALES];
    }
    int bits = self->encoding.code_bits;
    pack_codes(codes, bits, count, out.bytes[PLANE_CODES] + done / 8 * bits);
  }
  lower_scales(self, first_row, row_count, out);
}

static bool recognizes(const module *from) {
  const tensor *weights = module_find(from, "weight");
  return weights && weights->type->kind < COUNT_OF(types) && types[weights->type->kind].unpack;
}

static status bind(const module *from, stored_matrix *out) {
  const tensor_type *type = module_find(from, "weight")->type;
  out->format = type->name;
  out->encoding = types[type->kind].encoding;
  out->lower = lower;
  return module_take(from, "weight", 1U << type->kind, (extent){from->rows, from->columns},
                     &out->codes);
}

const weight_format gguf_block_format = {recognizes, bind};
