// A prompt as caches see it: tokens, the media behind some of them, and a scope.
//
// Two prompts may share the state of a prefix only if all three are equal up to its end. Equal
// tokens are not enough, since every image has the same placeholder tokens.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
  uint8_t bytes[32];
} sha256;

// The placeholder tokens of one image or the like. It has no padding, so it can be hashed whole.
typedef struct {
  int32_t first, count;
  sha256 content;
  int32_t rows, columns;  // whose product is `count`
} prompt_media;

// Borrows its arrays.
typedef struct {
  sha256 scope;
  const int32_t *tokens;
  int length;
  const prompt_media *media;  // in order, with no overlap
  int media_count;
} scoped_prompt;

// What a scope is hashed from: all else that must be equal for state to be shared.
typedef struct {
  const char *weights;  // their fingerprint
  const char *cache_type;
  const char *tenant;
  const void *salt;
  size_t salt_bytes;
} scope_parts;

sha256 prompt_scope(const scope_parts *parts);

// The media that start at positions `from` to `to` - 1, of which there are `*count`. A chained
// prefix hash includes them with those tokens, so every later hash depends on them too.
const prompt_media *prompt_media_from(const scoped_prompt *self, int from, int to, int *count);

// The length of the longest prefix whose state the two may share.
int prompt_common_length(const scoped_prompt *a, const scoped_prompt *b);
