#include "session/prompt.h"

#include <openssl/sha.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

// Each string ends with its NUL, so no two sets of parts give the same bytes.
sha256 prompt_scope(const scope_parts *parts) {
  const char *strings[] = {parts->weights, parts->cache_type, parts->tenant};
  ARRAY(char) joined = {0};
  for (size_t i = 0; i < COUNT_OF(strings); i++) {
    ARRAY_APPEND(&joined, strings[i], strlen(strings[i]) + 1);
  }
  ARRAY_APPEND(&joined, parts->salt, parts->salt_bytes);
  sha256 scope;
  SHA256((const uint8_t *)joined.items, joined.count, scope.bytes);
  free(joined.items);
  return scope;
}

const prompt_media *prompt_media_from(const scoped_prompt *self, int from, int to, int *count) {
  int first = 0;
  while (first < self->media_count && self->media[first].first < from) first++;
  int end = first;
  while (end < self->media_count && self->media[end].first < to) end++;
  *count = end - first;
  return *count ? &self->media[first] : NULL;
}

int prompt_common_length(const scoped_prompt *a, const scoped_prompt *b) {
  if (memcmp(&a->scope, &b->scope, sizeof a->scope) != 0) return 0;
  int equal_media = 0, limit = MIN(a->length, b->length);
  while (equal_media < MIN(a->media_count, b->media_count) &&
         memcmp(&a->media[equal_media], &b->media[equal_media], sizeof *a->media) == 0) {
    equal_media++;
  }
  if (equal_media < a->media_count) limit = MIN(limit, a->media[equal_media].first);
  if (equal_media < b->media_count) limit = MIN(limit, b->media[equal_media].first);
  int common = 0;
  while (common < limit && a->tokens[common] == b->tokens[common]) common++;
  return common;
}
