// What attention's kernels share: their arguments, and the shape of the cache.
#pragma once

#include "cuda/gpu.cuh"

constexpr int kHeadSizeLimit = 512;

struct AttentionArguments {
  const batch_token *tokens;
  const int32_t *pages;
  int pool;
  int heads;
  int kv_heads;
  int head_size;
  bf16 *queries;  // [tokens][heads][head_size]
  bf16 *cache;

  // One head's keys in the page of a token's sequence that holds `position`. Its values follow.
  __device__ bf16 *page_keys(const batch_token &token, int position, int kv_head) const {
    size_t page = pages[token.table[pool] + position / PAGE_TOKENS];
    return cache + (page * kv_heads + kv_head) * 2 * PAGE_TOKENS * head_size;
  }
};

// Normalizes and rotates the batch's queries into `queries`, and its keys and values into `cache`.
void rotate_and_store(Gpu &gpu, const attend_op &op, const AttentionArguments &shared);
