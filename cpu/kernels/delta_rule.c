// One token's step of the gated delta rule. Lanes belong to different values.
#include <string.h>

#include "cpu/kernels/lanes.h"

void FOR_LEVEL(delta_rule)(const delta_token *token, float *state, float *out) {
  int size = token->value_size;
  float change[size];
  memset(change, 0, sizeof change);
  for (int k = 0; token->corrects && k < token->key_size; k++) {
    const float *row = state + k * size, key = token->key[k];
#pragma omp simd
    for (int v = 0; v < size; v++) change[v] += key * row[v];
  }
  const float decay = token->decay;
  for (int v = 0; v < size; v++) change[v] = token->beta * (token->value[v] - decay * change[v]);
  memset(out, 0, size * sizeof *out);
  for (int k = 0; k < token->key_size; k++) {
    float *row = state + k * size, key = token->key[k], query = token->query[k];
#pragma omp simd
    for (int v = 0; v < size; v++) {
      row[v] = decay * row[v] + key * change[v];
      out[v] += query * row[v];
    }
  }
}
