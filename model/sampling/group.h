// A group of threads that search a row together: a block on a GPU, one thread on the CPU. All of
// them call each COOPERATIVE function. cuda/group.cuh has the GPU's definitions.
#pragma once

#include <math.h>

#include "model/sampling/sharded.h"

#ifdef __CUDACC__
#define COOPERATIVE static inline __device__
#else
#define COOPERATIVE static inline
#endif

COOPERATIVE int group_index(void);
COOPERATIVE int group_size(void);
COOPERATIVE void group_sync(void);
COOPERATIVE candidate group_best(candidate own);  // by `better`
COOPERATIVE uint64_t group_sum(uint64_t own);
COOPERATIVE float group_sum_after(float own);  // over the threads of higher index
COOPERATIVE void group_add(uint64_t *shared, uint32_t amount);

// A loop whose turns the group of threads shares.  NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SHARE_OUT(i, count) for (int i = group_index(); (i) < (count); (i) += group_size())

COOPERATIVE candidate make_candidate(float value, int token) {
  candidate made = {value, token};
  return made;
}

COOPERATIVE candidate no_candidate(void) {
  return make_candidate(-INFINITY, INT32_MAX);
}

COOPERATIVE bool beats(candidate a, candidate b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
}

COOPERATIVE candidate better(candidate a, candidate b) {
  return beats(a, b) ? a : b;
}

#ifndef __CUDACC__
COOPERATIVE int group_index(void) {
  return 0;
}

COOPERATIVE int group_size(void) {
  return 1;
}

COOPERATIVE void group_sync(void) {}

COOPERATIVE candidate group_best(candidate own) {
  return own;
}

COOPERATIVE uint64_t group_sum(uint64_t own) {
  return own;
}

COOPERATIVE float group_sum_after(float own) {
  (void)own;
  return 0;
}

COOPERATIVE void group_add(uint64_t *shared, uint32_t amount) {
  *shared += amount;
}
#endif
