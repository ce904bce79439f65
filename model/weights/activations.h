// FP8 activations. Each input of a product becomes the E4M3 nearest to input * (E4M3_GREATEST /
// peak), where `peak` is the greatest magnitude that shares its scale.
#pragma once

#include "model/weights/encoding.h"

typedef enum {
  ACTIVATIONS_UNQUANTIZED,
  ACTIVATIONS_FP8_PER_TOKEN,
  ACTIVATIONS_FP8_PER_GROUP,  // of a token's columns
} activation_kind;

enum { ACTIVATION_GROUP = 128 };
#define E4M3_GREATEST 448.0F
#define ACTIVATION_LEAST_PEAK 0x1p-100F  // the peak of inputs that are all 0

// Whether weights can be multiplied with such inputs: E4M3 whose scales cover whole groups of
// ACTIVATION_GROUP, or MXFP4 if the inputs have one scale for each token.
bool activations_suit(activation_kind kind, const encoding *weights);

// Quantizes and dequantizes one token's inputs, in place.
void activations_round(activation_kind kind, int columns, float *inputs);
