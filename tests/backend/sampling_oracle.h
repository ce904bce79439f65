// What model/sampling/sampling.h says, in double precision and by sorting.
#pragma once

#include "model/sampling/sampling.h"

typedef struct {
  int token;
  double share;
} token_chance;

// Every token with its probability, the likeliest first. The temperature is above 0. Free it.
token_chance *exact_chances(const float *logits, const uint32_t *token_counts, int vocabulary,
                            const sampling *rules);

// The token that a seed draws at a position.
int exact_draw(const token_chance *chances, int vocabulary, uint64_t seed, int position);

double exact_logprob(const double *logits, int vocabulary, int token);

// Fails unless `counts`, of each token's draws, could well have come from `chances`.
void assert_drawn_from(const token_chance *chances, const int *counts, int vocabulary, int draws);
