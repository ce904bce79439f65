// Hashes that tell checkpoints apart, wherever they are kept.
//
// A fingerprint covers the weights, the configs and the tokenizer. It is the sum of the hashes of
// fixed blocks, so several ranks can each hash a share, and any number of them get the same sum.
// Each function works on all cores.
#pragma once

#include "checkpoint/checkpoint.h"

// A sum of blocks' hashes. It starts zeroed.
typedef struct {
  uint64_t halves[2];
} digest;

digest digest_add(digest a, digest b);

// 128 bits, in hexadecimal.
typedef struct {
  char text[33];
} fingerprint;

// `whole` is the sum of every rank's share.
fingerprint fingerprint_of(digest whole);

// Hashes about 1 / `ranks` of the checkpoint: the experts and the rows that this rank loads.
digest checkpoint_hash_share(const checkpoint *self, int rank, int ranks);

// Hashes the configs, the tokenizer, the headers, every vector and a sample of every matrix, which
// is enough to tell another model, revision or quantization without reading its weights.
digest checkpoint_hash_sample(const checkpoint *self);
