// How a token is drawn from logits, in this order:
//
//  1. Penalties. A token of the prompt or the output has its logit divided by `repetition_penalty`
//     if positive, else multiplied. One generated c > 0 times then loses
//     `presence_penalty` + c * `frequency_penalty`. Then a token's bias is added, and one that
//     the mask leaves out is dropped.
//  2. With a temperature of 0 the highest logit wins. Otherwise logits are divided by it.
//  3. `top_k` keeps the k highest, `top_p` the fewest of those that hold that share of their
//     probability, and `min_p` those at least that share as likely as the best. Equal logits are
//     kept or dropped together.
//  4. The highest of logit + temperature * Gumbel noise wins, with the logit of step 1. The
//     noise is a pure function of the seed, the new token's position and the candidate's id, so a
//     stream draws the same on any worker, and with or without drafts.
//
// Ties go to the lowest id.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  uint64_t seed;
  float temperature;
  int32_t top_k;             // 0: off
  float top_p;               // 1: off
  float min_p;               // 0: off
  float repetition_penalty;  // 1: off
  float presence_penalty;
  float frequency_penalty;
} sampling;

static inline bool sampling_has_penalties(const sampling *rules) {
  return rules->repetition_penalty != 1 || rules->presence_penalty != 0 ||
         rules->frequency_penalty != 0;
}
