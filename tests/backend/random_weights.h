// Seeded weights in memory, for testing any backend. The same calls give the same weights, so two
// backends can each place a copy of their own.
#pragma once

#include "model/description.h"

// Owns all that is made from it.
typedef struct random_weights random_weights;
random_weights *random_weights_create(uint64_t seed);
void random_weights_destroy(random_weights *self);

// Zeroed memory that lives as long as `self`.
void *random_weights_hold(random_weights *self, size_t count, size_t item_bytes);

// Uniform within `spread` of `center`.
float *random_floats(random_weights *self, size_t count, float center, float spread);

// Its `placed` starts as its `values`, which suits the CPU backend.
vector *random_vector(random_weights *self, int length, float center, float spread);

// Indices of SAMPLE_ENCODINGS: the encodings that file formats lower to.
typedef enum {
  LIKE_BF16,
  LIKE_F16,
  LIKE_F32,
  LIKE_NVFP4,
  LIKE_MXFP4,
  LIKE_MXFP8,
  LIKE_FP8_ROWS,
  LIKE_FP8_BLOCKS,
  LIKE_E5M2,
  LIKE_INT8,
  LIKE_AWQ,
  LIKE_GPTQ_3,
  LIKE_MLX_2,
  LIKE_MLX_4,
  LIKE_MLX_6,
  LIKE_Q4_0,
  LIKE_Q5_1,
  LIKE_Q8_0,
  LIKE_Q2_K,
  LIKE_Q3_K,
  LIKE_Q4_K,
  LIKE_Q5_K,
  LIKE_Q6_K,
  LIKE_IQ4_NL,
  LIKE_IQ4_XS,
  SAMPLE_ENCODING_COUNT,
} sample_encoding;
extern const encoding SAMPLE_ENCODINGS[SAMPLE_ENCODING_COUNT];

typedef struct {
  int bank;  // 0 means 1
  int columns;
  struct {
    int rows;  // 0: no such part
    encoding encoding;
  } parts[MATRIX_PART_LIMIT];
  bool ordered;  // each part of each matrix gets a column order of its own
  bool biased;
  gating gate;
} matrix_recipe;

// Each row has a norm near 1, so outputs are about as large as inputs. Row scales all differ.
matrix *random_matrix(random_weights *self, const matrix_recipe *recipe);

// One row's weights as `encoding_decode_row` gives them, in the order of the inputs.
void random_matrix_row(const matrix *weights, int expert, int row, float *out);

// Lists in `model` every vector and matrix made so far.
void random_weights_list(const random_weights *self, model_description *model);
