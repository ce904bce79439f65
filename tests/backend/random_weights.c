#include "tests/backend/random_weights.h"

#include <math.h>

#include "base/memory.h"
#include "tests/support/check.h"

const encoding SAMPLE_ENCODINGS[SAMPLE_ENCODING_COUNT] = {
    [LIKE_BF16] = {NUMBER_BF16, 16, .group = 0},
    [LIKE_F16] = {NUMBER_F16, 16, .group = 0},
    [LIKE_F32] = {NUMBER_F32, 32, .group = 0},
    [LIKE_NVFP4] = {NUMBER_E2M1, 4, NUMBER_E4M3, .group = 16},
    [LIKE_MXFP4] = {NUMBER_E2M1, 4, NUMBER_E8M0, .group = 32},
    [LIKE_MXFP8] = {NUMBER_E4M3, 8, NUMBER_E8M0, .group = 32},
    [LIKE_FP8_ROWS] = {NUMBER_E4M3, 8, .group = 0},
    [LIKE_FP8_BLOCKS] = {NUMBER_E4M3, 8, NUMBER_F32, .group = 128},
    [LIKE_E5M2] = {NUMBER_E5M2, 8, .group = 0},
    [LIKE_INT8] = {NUMBER_UNSIGNED, 8, .zero = 128},
    [LIKE_AWQ] = {NUMBER_UNSIGNED, 4, NUMBER_F16, 128, .has_zeros = true},
    [LIKE_GPTQ_3] = {NUMBER_UNSIGNED, 3, NUMBER_F16, 32, .has_zeros = true},
    [LIKE_MLX_2] = {NUMBER_UNSIGNED, 2, NUMBER_BF16, 64, .has_offsets = true},
    [LIKE_MLX_4] = {NUMBER_UNSIGNED, 4, NUMBER_BF16, 64, .has_offsets = true},
    [LIKE_MLX_6] = {NUMBER_UNSIGNED, 6, NUMBER_BF16, 64, .has_offsets = true},
    [LIKE_Q4_0] = {NUMBER_UNSIGNED, 4, NUMBER_F16, 32, .zero = 8},
    [LIKE_Q5_1] = {NUMBER_UNSIGNED, 5, NUMBER_F16, 32, .has_offsets = true},
    [LIKE_Q8_0] = {NUMBER_UNSIGNED, 8, NUMBER_F16, 32, .zero = 128},
    [LIKE_Q2_K] = {NUMBER_UNSIGNED, 2, NUMBER_UINT4, 16, .has_offsets = true},
    [LIKE_Q3_K] = {NUMBER_UNSIGNED, 3, NUMBER_INT8, 16, .zero = 4},
    [LIKE_Q4_K] = {NUMBER_UNSIGNED, 4, NUMBER_INT8, 32, .has_offsets = true},
    [LIKE_Q5_K] = {NUMBER_UNSIGNED, 5, NUMBER_INT8, 32, .has_offsets = true},
    [LIKE_Q6_K] = {NUMBER_UNSIGNED, 6, NUMBER_INT8, 16, .zero = 32},
    [LIKE_IQ4_NL] = {NUMBER_IQ4, 4, NUMBER_F16, .group = 32},
    [LIKE_IQ4_XS] = {NUMBER_IQ4, 4, NUMBER_INT8, .group = 32},
};

struct random_weights {
  uint64_t seed;
  ARRAY(void *) held;
  ARRAY(vector *) vectors;
  ARRAY(matrix *) matrices;
};

random_weights *random_weights_create(uint64_t seed) {
  random_weights *self = NEW(random_weights);
  self->seed = seed;
  return self;
}

void random_weights_destroy(random_weights *self) {
  for (size_t i = 0; i < self->held.count; i++) free(self->held.items[i]);
  free(self->held.items);
  free(self->vectors.items);
  free(self->matrices.items);
  free(self);
}

void *random_weights_hold(random_weights *self, size_t count, size_t item_bytes) {
  void *memory = allocate(count, item_bytes);
  ARRAY_PUSH(&self->held, memory);
  return memory;
}

float *random_floats(random_weights *self, size_t count, float center, float spread) {
  float *values = random_weights_hold(self, count, sizeof(float));
  for (size_t i = 0; i < count; i++) values[i] = center + spread * random_float(&self->seed);
  return values;
}

vector *random_vector(random_weights *self, int length, float center, float spread) {
  vector *made = random_weights_hold(self, 1, sizeof(vector));
  float *values = random_floats(self, length, center, spread);
  *made = (vector){length, values, values};
  ARRAY_PUSH(&self->vectors, made);
  return made;
}

// Any finite pattern of a one-byte type, subnormal ones included. E8M0 stays near 1.
static uint8_t random_byte(uint64_t *seed, number_type type) {
  uint8_t byte = (uint8_t)random_bits(seed);
  if (type == NUMBER_E4M3 && (byte & 0x7f) == 0x7f) return byte - 1;
  if (type == NUMBER_E5M2 && (byte & 0x7c) == 0x7c) return byte - 4;
  return type == NUMBER_E8M0 ? 125 + byte % 5 : byte;
}

// Floats of 16 or 32 bits are uniform within `spread` of `center`.
static void fill_numbers(uint64_t *seed, number_type type, float center, float spread,
                         uint8_t *bytes, size_t size_bytes) {
  size_t width = type == NUMBER_F32 ? 4 : type == NUMBER_F16 || type == NUMBER_BF16 ? 2 : 1;
  for (size_t at = 0; at < size_bytes; at += width) {
    if (width == 1) {
      bytes[at] = random_byte(seed, type);
      continue;
    }
    float value = center + spread * random_float(seed);
    if (type == NUMBER_F16) {
      memcpy(bytes + at, &(_Float16){(_Float16)value}, width);
    } else {
      memcpy(bytes + at, (uint8_t *)&value + sizeof value - width, width);
    }
  }
}

static void fill_groups(uint64_t *seed, const encoding *scheme, int columns, planes row) {
  size_t sizes[PLANE_COUNT];
  for (plane p = 0; p < PLANE_COUNT; p++) sizes[p] = encoding_plane_bytes(scheme, p, columns);
  float middle = ldexpf(1, scheme->code_bits - 1);
  fill_numbers(seed, scheme->code, 0, sqrtf(3.0F / columns), row.bytes[PLANE_CODES],
               sizes[PLANE_CODES]);
  fill_numbers(seed, scheme->scale, 1, 0.5F, row.bytes[PLANE_SCALES], sizes[PLANE_SCALES]);
  fill_numbers(seed, scheme->scale, -middle, middle / 2, row.bytes[PLANE_OFFSETS],
               sizes[PLANE_OFFSETS]);
  fill_numbers(seed, NUMBER_F16, 1, 0.5F, row.bytes[PLANE_SUPER_SCALES], sizes[PLANE_SUPER_SCALES]);
  for (size_t i = 0; i < sizes[PLANE_ZEROS]; i++) {
    row.bytes[PLANE_ZEROS][i] = random_below(seed, 1 << scheme->code_bits);
  }
}

static void fill_row_scale(uint64_t *seed, const encoding *scheme, int columns, planes row) {
  if (!encoding_plane_bytes(scheme, PLANE_ROW_SCALES, columns)) return;
  float scale = 1, squares = 1e-6F, weights[columns];
  memcpy(row.bytes[PLANE_ROW_SCALES], &scale, sizeof scale);
  encoding_decode_row(scheme, columns, row, weights);
  for (int k = 0; k < columns; k++) squares += weights[k] * weights[k];
  scale = (1 + random_float(seed) / 4) / sqrtf(squares);
  memcpy(row.bytes[PLANE_ROW_SCALES], &scale, sizeof scale);
}

typedef struct {
  int columns;
  planes all;  // of every matrix, one after another
} part_source;

static planes rows_from(const matrix_part *part, int expert, int row) {
  const part_source *source = part->source;
  return encoding_skip_rows(&part->encoding, source->columns, source->all,
                            (size_t)expert * part->rows + row);
}

static status read_rows(const matrix_part *part, int expert, int first_row, int row_count,
                        planes out) {
  const part_source *source = part->source;
  index_range window = part->window.count ? part->window : (index_range){0, source->columns};
  for (plane which = 0; which < PLANE_COUNT; which++) {
    size_t row_bytes = encoding_plane_bytes(&part->encoding, which, window.count);
    size_t skipped = encoding_plane_bytes(&part->encoding, which, window.first);
    if (which == PLANE_ROW_SCALES) skipped = 0;
    for (int i = 0; row_bytes && i < row_count; i++) {
      planes from = rows_from(part, expert, first_row + i);
      memcpy(out.bytes[which] + i * row_bytes, from.bytes[which] + skipped, row_bytes);
    }
  }
  return ok();
}

static int32_t *random_orders(random_weights *self, int bank, int columns) {
  int32_t *orders = random_weights_hold(self, (size_t)bank * columns, sizeof(int32_t));
  for (int32_t *order = orders; order < orders + (size_t)bank * columns; order += columns) {
    for (int k = 0; k < columns; k++) {
      int other = random_below(&self->seed, k + 1);
      order[k] = order[other];
      order[other] = k;
    }
  }
  return orders;
}

static matrix_part random_part(random_weights *self, const matrix *whole, encoding scheme,
                               int rows) {
  int columns = whole->columns;
  size_t all_rows = (size_t)whole->bank * rows;
  uint8_t *bytes = random_weights_hold(self, encoding_layout_bytes(&scheme, columns, all_rows), 1);
  part_source *source = random_weights_hold(self, 1, sizeof *source);
  *source = (part_source){columns, encoding_lay_out(&scheme, columns, all_rows, bytes)};
  for (size_t i = 0; i < all_rows; i++) {
    planes row = encoding_skip_rows(&scheme, columns, source->all, i);
    fill_groups(&self->seed, &scheme, columns, row);
    fill_row_scale(&self->seed, &scheme, columns, row);
  }
  return (matrix_part){.encoding = scheme, .rows = rows, .read = read_rows, .source = source};
}

matrix *random_matrix(random_weights *self, const matrix_recipe *recipe) {
  matrix *made = random_weights_hold(self, 1, sizeof(matrix));
  *made = (matrix){
      .name = "random",
      .bank = recipe->bank ? recipe->bank : 1,
      .columns = recipe->columns,
      .gate = recipe->gate,
  };
  for (int i = 0; i < MATRIX_PART_LIMIT && recipe->parts[i].rows; i++) {
    made->parts[i] = random_part(self, made, recipe->parts[i].encoding, recipe->parts[i].rows);
    if (recipe->ordered) made->parts[i].order = random_orders(self, made->bank, made->columns);
    made->rows += recipe->parts[i].rows;
    made->part_count++;
  }
  if (recipe->biased) made->bias = random_floats(self, (size_t)made->bank * made->rows, 0, 0.5F);
  ARRAY_PUSH(&self->matrices, made);
  return made;
}

void random_matrix_row(const matrix *weights, int expert, int row, float *out) {
  const matrix_part *part = weights->parts;
  while (row >= part->rows) row -= part++->rows;
  size_t columns = weights->columns;
  float encoded_order[columns];
  encoding_decode_row(&part->encoding, weights->columns, rows_from(part, expert, row),
                      encoded_order);
  for (size_t k = 0; k < columns; k++) {
    out[part->order ? (size_t)part->order[expert * columns + k] : k] = encoded_order[k];
  }
}

void random_weights_list(const random_weights *self, model_description *model) {
  model->vectors = self->vectors.items;
  model->vector_count = (int)self->vectors.count;
  model->matrices = self->matrices.items;
  model->matrix_count = (int)self->matrices.count;
}
