#include "checkpoint/fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "base/numbers.h"

enum { BLOCK_BYTES = 256 << 10, SAMPLE_BYTES = 128, BLOCKS_PER_SAMPLE = 16 };

// Part of a tensor, or of what a file has before its tensors.
typedef struct {
  const uint8_t *bytes;
  size_t size_bytes;
  const tensor *from;  // NULL outside tensors
  size_t index;        // among the blocks of that tensor or file
  size_t count;        // of those blocks
} block;

typedef ARRAY(block) block_list;

static void add_blocks(block_list *list, const uint8_t *bytes, size_t size_bytes,
                       const tensor *from) {
  size_t count = DIVIDE_UP(size_bytes, BLOCK_BYTES);
  for (size_t i = 0, at = 0; i < count; i++, at += BLOCK_BYTES) {
    ARRAY_PUSH(list, (block){bytes + at, MIN(BLOCK_BYTES, size_bytes - at), from, i, count});
  }
}

static size_t bytes_before_tensors(const checkpoint *self, const mapped_file *file) {
  size_t least = file->size_bytes;
  for (size_t i = 0; i < self->tensors.count; i++) {
    least = MIN(least, (uintptr_t)self->tensors.items[i].bytes - (uintptr_t)file->bytes);
  }
  return least;
}

static block_list list_blocks(const checkpoint *self) {
  block_list list = {0};
  for (size_t i = 0; i < self->files.count; i++) {
    const mapped_file *file = &self->files.items[i];
    add_blocks(&list, file->bytes, bytes_before_tensors(self, file), NULL);
  }
  for (size_t i = 0; i < self->tensors.count; i++) {
    const tensor *next = &self->tensors.items[i];
    add_blocks(&list, next->bytes, next->size_bytes, next);
  }
  return list;
}

// Frees the list. Empty blocks are left out, and the others are seeded with their place in it.
static digest hash_blocks(block_list list) {
  uint64_t high = 0, low = 0;
#pragma omp parallel for schedule(dynamic, 16) reduction(+ : high, low)
  for (size_t i = 0; i < list.count; i++) {
    if (!list.items[i].size_bytes) continue;
    XXH128_hash_t hash = XXH3_128bits_withSeed(list.items[i].bytes, list.items[i].size_bytes, i);
    high += hash.high64;
    low += hash.low64;
  }
  free(list.items);
  return (digest){{high, low}};
}

// The N of a tensor with "experts.N." in its name, or -1.
static int expert_of(const tensor *from) {
  static const char mark[] = "experts.";
  const char *at = from ? strstr(from->key, mark) : NULL;
  if (!at) return -1;
  char *end;
  unsigned long number = strtoul(at + strlen(mark), &end, 10);
  return *end == '.' && number < INT32_MAX ? (int)number : -1;
}

static size_t count_experts(const checkpoint *self) {
  int last = -1;
  for (size_t i = 0; i < self->tensors.count; i++) {
    last = MAX(last, expert_of(&self->tensors.items[i]));
  }
  return last + 1;
}

// Ranks take runs of experts and of rows in this way too (model/parallel/shard.h).
static bool falls_to(size_t index, size_t count, int rank, int ranks) {
  return count * rank / ranks <= index && index < count * (rank + 1) / ranks;
}

digest checkpoint_hash_share(const checkpoint *self, int rank, int ranks) {
  size_t experts = count_experts(self);
  block_list list = list_blocks(self);
  for (size_t i = 0; i < list.count; i++) {
    block *next = &list.items[i];
    int expert = expert_of(next->from);
    bool own = expert < 0 ? falls_to(next->index, next->count, rank, ranks)
                          : falls_to(expert, experts, rank, ranks);
    if (!own) next->size_bytes = 0;
  }
  return hash_blocks(list);
}

static void advise(const checkpoint *self, int advice) {
  for (size_t i = 0; i < self->files.count; i++) {
    madvise((void *)self->files.items[i].bytes, self->files.items[i].size_bytes, advice);
  }
}

digest checkpoint_hash_sample(const checkpoint *self) {
  block_list list = list_blocks(self);
  for (size_t i = 0; i < list.count; i++) {
    block *next = &list.items[i];
    if (!next->from || next->from->shape.rank < 2) continue;
    bool sampled = (next->count - 1 - next->index) % BLOCKS_PER_SAMPLE == 0;
    next->size_bytes = sampled ? MIN(next->size_bytes, SAMPLE_BYTES) : 0;
  }
  advise(self, MADV_RANDOM);  // Reading ahead of each sample would fetch much of the checkpoint.
  digest sum = hash_blocks(list);
  advise(self, MADV_NORMAL);
  return sum;
}

digest digest_add(digest a, digest b) {
  return (digest){{a.halves[0] + b.halves[0], a.halves[1] + b.halves[1]}};
}

fingerprint fingerprint_of(digest whole) {
  fingerprint result;
  snprintf(result.text, sizeof result.text, "%016" PRIx64 "%016" PRIx64, whole.halves[0],
           whole.halves[1]);
  return result;
}
