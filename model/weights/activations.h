// Inputs of a product that are quantized to FP8. Each becomes the nearest E4M3 of
// input * (E4M3_GREATEST / peak), where `peak` is the greatest magnitude of those that share a
// scale.
#pragma once

#include "model/weights/encoding.h"

typedef enum {
  ACTIVATIONS_UNQUANTIZED,
  ACTIVATIONS_FP8_PER_TOKEN,
  ACTIVATIONS_FP8_PER_GROUP,  // of a token's columns
} activation_kind;

enum { ACTIVATION_GROUP = 128 };
#define E4M3_GREATEST 448.0F
#define ACTIVATION_LEAST_PEAK 0x1p-100F  // which inputs that are all 0 get

// Whether weights can meet FP8 inputs: E4M3 with scales for whole groups of those, or MXFP4 for
// inputs by token.
bool activations_suit(activation_kind kind, const encoding *weights);

// Replaces one token's inputs by the numbers that their quantized forms stand for.
void activations_round(activation_kind kind, int columns, float *inputs);
