#include "model/weights/activations.h"

#include <math.h>

#include "base/numbers.h"

bool activations_suit(activation_kind kind, const encoding *weights) {
  if (kind == ACTIVATIONS_UNQUANTIZED) return false;
  if (weights->code == NUMBER_E4M3) return weights->group % ACTIVATION_GROUP == 0;
  return weights->code == NUMBER_E2M1 && weights->scale == NUMBER_E8M0 &&
         kind == ACTIVATIONS_FP8_PER_TOKEN;
}

static float peak_of(const float *inputs, int count) {
  float peak = ACTIVATION_LEAST_PEAK;
  for (int i = 0; i < count; i++) peak = fmaxf(peak, fabsf(inputs[i]));
  return peak;
}

void activations_round(activation_kind kind, int columns, float *inputs) {
  float peak = peak_of(inputs, columns);
  for (int first = 0; first < columns; first += ACTIVATION_GROUP) {
    int count = MIN(ACTIVATION_GROUP, columns - first);
    float *group = inputs + first;
    if (kind == ACTIVATIONS_FP8_PER_GROUP) peak = peak_of(group, count);
    uint8_t codes[ACTIVATION_GROUP];
    for (int i = 0; i < count; i++) group[i] *= E4M3_GREATEST / peak;
    encoding_to_e4m3(group, 1, count, codes);
    encoding_widen(NUMBER_E4M3, codes, count, group);
    for (int i = 0; i < count; i++) group[i] *= peak / E4M3_GREATEST;
  }
}
