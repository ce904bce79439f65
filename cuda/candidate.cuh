// A value and a token packed into one integer, so that max() is an argmax whose ties go to the
// lowest token.
#pragma once

#include "cuda/ptx.cuh"

using Candidate = unsigned long long;

__device__ inline Candidate to_candidate(float value, int token) {
  return Candidate{sort_key(value)} << 32 | ~uint32_t(token);
}

__device__ inline float value_of(Candidate which) {
  return from_sort_key(which >> 32);
}

__device__ inline int token_of(Candidate which) {
  return ~uint32_t(which);
}

__device__ inline Candidate warp_best(Candidate own) {
  uint32_t key = __reduce_max_sync(kAllLanes, uint32_t(own >> 32));
  return Candidate{key} << 32 | __reduce_max_sync(kAllLanes, own >> 32 == key ? uint32_t(own) : 0);
}
