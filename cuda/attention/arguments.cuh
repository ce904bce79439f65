// What attention's kernels share: their arguments, and the shapes that they are compiled for.
#pragma once

#include <cuda_fp8.h>

#include "cuda/plan/planner.cuh"

constexpr int kHeadSizeLimit = 512;

using fp8 = __nv_fp8_e4m3;

struct AttentionArguments {
  const batch_token *tokens;
  const int32_t *pages;
  int pool;
  int heads;
  int kv_heads;
  int stored_heads;  // `kv_heads`, or 0 where another block has stored the keys and values
  int group;         // query heads for each KV head
  int head_size;
  int window;       // INT32_MAX: none
  bool sees_block;  // each row of a query block sees the keys that its last row does
  bool sees_ahead;  // each token also sees its `keys_ahead`
  const float *sinks;
  void *cache;
  bool fp8_cache;
  bf16 *output;

  const float *qkv;
  int qkv_width;
  const float *query_norm;
  const float *key_norm;
  const float *frequencies;
  int rope_pairs;
  rope_axes axes;
  float rope_scale;
  float growth;
  int growth_period;
  float query_scale;   // makes scores come out in units of ln 2
  float column_share;  // 1 / head_size
  float epsilon;
  bool value_from_key;
  bool value_norm;

  __device__ const int32_t *table_of(const batch_token &token) const {
    return pages + token.table[pool];
  }

  __device__ int keys_ahead(const batch_token &token) const {
    return sees_ahead ? token.keys_ahead : 0;
  }

  __device__ int page_at(const batch_token &token, int position) const {
    return __ldg(table_of(token) + position / PAGE_TOKENS);
  }

  // The cache is an array of *halves*. A half is one KV head's keys, or its values, in one page.
  __device__ int half_of(int page, int kv_head, bool values) const {
    return (page * kv_heads + kv_head) * 2 + values;
  }

  template <class Item>
  __device__ Item *cached(int half, int slot = 0) const {
    return static_cast<Item *>(cache) + (ptrdiff_t{half} * PAGE_TOKENS + slot) * head_size;
  }
};

// Calls `visit` with the head size that kernels pad to, and the type of the cache's numbers.
template <int kSize = 64, class Visit>
void with_cache_shape(const AttentionArguments &in, Visit visit) {
  if constexpr (kSize < kHeadSizeLimit) {
    if (in.head_size > kSize) return with_cache_shape<2 * kSize>(in, visit);
  }
  if (in.fp8_cache) return visit.template operator()<kSize, fp8>();
  visit.template operator()<kSize, bf16>();
}

// Room for the partial results of split-KV decode attention.
uint4 *decode_buffer(Planner &planner, const AttentionArguments &in);

// All of attention for the batch's first `count` tokens, which are sequences of one token.
void attend_decode(Planner &planner, const AttentionArguments &common, int count, uint4 *partials);
