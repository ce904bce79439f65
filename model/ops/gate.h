// Activations, as between an MLP's two products. Both backends compile them.
#pragma once

#include <math.h>

#include "model/ops/formula.h"
#include "model/weights/weights.h"

FORMULA float sigmoid_of(float x) {
  return 1 / (1 + expf(-x));
}

FORMULA float squared_relu(float x) {
  return x < 0 ? 0 : x * x;  // The comparison lets a NaN through.
}

// Every kind is gate * sigmoid(slope * gate) * up, so one path serves them all.
FORMULA float apply_gate(gating how, float gate, float up) {
  bool gelu = how.kind == GATE_GELU_TANH, clamped = how.kind == GATE_CLAMPED;
  float limit = clamped ? how.limit : INFINITY;
  gate = gate > limit ? limit : gate;  // The comparisons let a NaN through, which fminf would hide.
  up = (fabsf(up) > limit ? copysignf(limit, up) : up) + (clamped ? 1.0F : 0.0F);
  float steepness = gelu ? 1.5957691216F : clamped ? 1.702F : 1;
  float slope = steepness * (1 + (gelu ? 0.044715F : 0) * gate * gate);
#ifdef __CUDA_ARCH__  // Fast math is enough on a GPU, which rounds the result to BF16.
  return __fdividef(gate, 1 + __expf(-slope * gate)) * up;
#else
  return gate / (1 + expf(-slope * gate)) * up;
#endif
}
