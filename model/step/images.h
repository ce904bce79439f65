// Images in a step. A vision tower encodes an image into one row for each of its tokens, in the
// runner's image cache. Those rows then take the place of the tokens' embeddings.
//
// Encoding is cut into pieces that may be spread over several steps: each of the tower's layers,
// for each chunk of the image's patches. Only one image is partly encoded at a time.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"

// Zeroed, a runner takes no images.
typedef struct {
  int token_limit;    // of one image
  int cache_rows;     // at least `token_limit`
  int token_patches;  // the patches that make one token
  int chunk_patches;  // the most in a chunk
  int layers;         // at least 1
  int32_t row_token;  // the id that an image's tokens have for per-layer embeddings and drafters

  // An image's tokens see its later ones, so one step must take all of them that remain. For that,
  // `token_limit` of a step's tokens are reserved.
  bool bidirectional;
} image_capacity;

static inline int image_reserved_tokens(const image_capacity *self) {
  return self->bidirectional ? self->token_limit : 0;
}

static inline int image_chunk_count(const image_capacity *self, int tokens) {
  return DIVIDE_UP(tokens * self->token_patches, self->chunk_patches);
}

static inline int image_piece_count(const image_capacity *self, int tokens) {
  return self->layers * image_chunk_count(self, tokens);
}

// An image of a sequence.
typedef struct {
  int first;          // the position of its first token
  int rows, columns;  // of tokens
  int cache_row;      // its first row in the image cache; read only if the step has its tokens
} step_image;

// Some pieces of an image's encoding, which run before the step's rows.
typedef struct {
  int rows, columns;
  int cache_row;
  int first_piece;
  int piece_count;
  const uint8_t *pixels;  // as `rgb_image` has them; read only with piece 0
} step_encoding;
