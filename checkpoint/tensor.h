// A named array in a mapped file, of any type that safetensors or GGUF can hold.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

typedef enum {
  TENSOR_OTHER,  // a valid type that no weight format uses
  TENSOR_U8,
  TENSOR_I8,
  TENSOR_U32,
  TENSOR_I32,
  TENSOR_E4M3,
  TENSOR_E5M2,
  TENSOR_E8M0,
  TENSOR_BF16,
  TENSOR_F16,
  TENSOR_F32,
  TENSOR_Q4_0,
  TENSOR_Q4_1,
  TENSOR_Q5_0,
  TENSOR_Q5_1,
  TENSOR_Q8_0,
  TENSOR_Q2_K,
  TENSOR_Q3_K,
  TENSOR_Q4_K,
  TENSOR_Q5_K,
  TENSOR_Q6_K,
  TENSOR_IQ4_NL,
  TENSOR_IQ4_XS,
  TENSOR_MXFP4,
} tensor_kind;

// Values are stored in blocks along the last axis. A plain number is a block of one.
typedef struct {
  const char *name;
  tensor_kind kind;
  int block_values;
  int block_bytes;
} tensor_type;

enum { RANK_LIMIT = 8 };

typedef struct {
  int rank;
  int64_t sizes[RANK_LIMIT];  // slowest first
} tensor_shape;

typedef struct {
  char *key;         // Hugging Face's name for it
  char *name;        // its file's name for it
  const char *file;  // the file's path
  const tensor_type *type;
  tensor_shape shape;
  const uint8_t *bytes;  // at any alignment
  size_t size_bytes;

  // 0, or the head size if each head's rows are interleaved, as llama.cpp stores Q and K: row j of
  // the first half of a Hugging Face head is row 2j here, and row j of its second half is row 2j +
  // 1.
  int paired_head_size;
} tensor;

// The bytes that a tensor's type and shape call for. Fails on a size that is negative or absurd.
MUST_USE status tensor_measure(const tensor *self, size_t *size_bytes);

// Puts the file's path and the tensor's name before a failure's message.
MUST_USE status tensor_context(const tensor *self, status result);

// Such as "[128, 2816]".
typedef struct {
  char text[RANK_LIMIT * 22 + 3];
} shape_name;
shape_name shape_describe(const tensor_shape *shape);
