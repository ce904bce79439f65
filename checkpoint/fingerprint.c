// The fingerprint is the hash of the hashes of every file's chunks, in the order of opening.

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/numbers.h"
#include "checkpoint/checkpoint.h"

enum { CHUNK_BYTES = 8 << 20 };

typedef struct {
  const uint8_t *bytes;
  size_t size_bytes;
} chunk;

fingerprint checkpoint_fingerprint(const checkpoint *self) {
  ARRAY(chunk) chunks = {0};
  for (size_t i = 0; i < self->files.count; i++) {
    const mapped_file *file = &self->files.items[i];
    for (size_t at = 0; at < file->size_bytes; at += CHUNK_BYTES) {
      ARRAY_PUSH(&chunks, (chunk){file->bytes + at, MIN(CHUNK_BYTES, file->size_bytes - at)});
    }
  }
  XXH128_hash_t *hashes = NEW_ARRAY(XXH128_hash_t, chunks.count);
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < chunks.count; i++) {
    hashes[i] = XXH3_128bits(chunks.items[i].bytes, chunks.items[i].size_bytes);
  }
  XXH128_hash_t whole = XXH3_128bits(hashes, chunks.count * sizeof *hashes);
  free(hashes);
  free(chunks.items);

  fingerprint result;
  snprintf(result.text, sizeof result.text, "%016" PRIx64 "%016" PRIx64, whole.high64, whole.low64);
  return result;
}
