// Vectors as wide as the instruction set that is being compiled for.
#pragma once

#include "cpu/kernels/kernels.h"

// A tile's TILE_SUMS vectors must fit in registers. With one input a panel has a single sum for
// each of its PANEL_VECTORS, and there must be enough of those to hide the latency of an addition.
#if defined(__AVX512F__)
#include <immintrin.h>
#define FOR_LEVEL(name) name##_avx512
#define LEVEL_NAME "AVX-512"
enum { LANES = 16, PANEL_VECTORS = 2, TILE_SUMS = 16 };
#elif defined(__AVX2__)
#include <immintrin.h>
#define FOR_LEVEL(name) name##_avx2
#define LEVEL_NAME "AVX2"
enum { LANES = 8, PANEL_VECTORS = 4, TILE_SUMS = 12 };
#else
#define FOR_LEVEL(name) name##_baseline
#define LEVEL_NAME "SSE2"
enum { LANES = 4, PANEL_VECTORS = 2, TILE_SUMS = 8 };
#endif

enum { PANEL_ROWS = PANEL_VECTORS * LANES, CACHE_LINE_WORDS = 16 };

#define VECTOR __attribute__((vector_size(4 * LANES), aligned(4), may_alias))
typedef float floats VECTOR;
typedef int32_t integers VECTOR;
typedef uint32_t words VECTOR;

// Inlined always, so that constant arguments specialize the code.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

void FOR_LEVEL(widen_panel)(const panel *weights, int first, int count, float *out);
void FOR_LEVEL(multiply_panel)(const panel *weights, const float *const *inputs, int count,
                               float *sums);
void FOR_LEVEL(attend_group)(const query_group *group);
void FOR_LEVEL(attend_latent)(const latent_group *group);
void FOR_LEVEL(delta_rule)(const delta_token *token, float *state, float *out);
bool FOR_LEVEL(finish_logits)(float *sums, int count, float scale, float cap);
double FOR_LEVEL(sum_exponentials)(const float *values, int count, float highest);

INLINE floats splat(float value) {
  return value - (floats){0};
}

INLINE floats to_floats(words values) {
  return __builtin_convertvector((integers)values, floats);
}

// `mask` is the result of a comparison.
INLINE floats choose(integers mask, floats yes, floats no) {
  return (floats)((mask & (integers)yes) | (~mask & (integers)no));
}

// Spelled out, since a compiler left to fuse would round differently from loop to loop.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}
