// Scalar formulas that both backends compile, so that each is written once.
#pragma once

#include <math.h>
#include <stdint.h>

#include "model/backend.h"

#ifdef __CUDACC__
#define FORMULA static inline __host__ __device__
#else
#define FORMULA static inline
#endif

// Every kind is gate * sigmoid(slope * gate) * up, so one path serves them all.
FORMULA float apply_gate(gating how, float gate, float up) {
  bool gelu = how.kind == GATE_GELU_TANH, clamped = how.kind == GATE_CLAMPED;
  float limit = clamped ? how.limit : INFINITY;
  gate = gate > limit ? limit : gate;  // The comparisons let a NaN through, which fminf would hide.
  up = (fabsf(up) > limit ? copysignf(limit, up) : up) + (clamped ? 1.0F : 0.0F);
  float steepness = gelu ? 1.5957691216F : clamped ? 1.702F : 1;
  float slope = steepness * (1 + (gelu ? 0.044715F : 0) * gate * gate);
#ifdef __CUDA_ARCH__  // The result is rounded to 16 bits there.
  return __fdividef(gate, 1 + __expf(-slope * gate)) * up;
#else
  return gate / (1 + expf(-slope * gate)) * up;
#endif
}

// An expert's place in banks that hold these experts.
FORMULA int held_expert(index_range held, int expert) {
  int place = expert - held.first;
  return !held.count || (place >= 0 && place < held.count) ? place : NO_EXPERT;
}

// A non-finite sum stays non-finite.
FORMULA float finish_logit(float sum, float scale, float cap) {
  return cap > 0 && fabsf(sum) < INFINITY ? cap * tanhf(sum * scale / cap) : sum * scale;
}

// A token's count is twice the times it was generated, plus 1 if the prompt holds it.
enum { SEEN_PROMPT = 1, SEEN_GENERATED = 2 };

FORMULA float penalize(const sampling *rules, float logit, uint32_t seen) {
  if (!seen) return logit;
  logit = logit > 0 ? logit / rules->repetition_penalty : logit * rules->repetition_penalty;
  uint32_t generated = seen / SEEN_GENERATED;
  if (!generated) return logit;
  return logit - rules->presence_penalty - (float)generated * rules->frequency_penalty;
}

// Step 1 of sampling.h. A dropped token's logit is -infinity.
FORMULA float adjust_logit(const sample_op *op, const batch_output *output, float logit,
                           int token) {
  size_t at = (size_t)output->slot * op->vocabulary + token;
  size_t word = (size_t)output->slot * MASK_WORDS(op->vocabulary) + token / 32;
  if (output->adjustments & ADJUST_PENALTIES) {
    logit = penalize(&output->sampling, logit, op->slots.token_counts[at]);
  }
  if (output->adjustments & ADJUST_BIASES) logit += op->slots.biases[at];
  bool dropped = output->adjustments & ADJUST_MASK && !(op->slots.masks[word] >> token % 32 & 1);
  return dropped ? -INFINITY : logit;
}

// Keeps a sample, or TOKEN_FAILED, in its slot.
FORMULA void keep_sample(const sample_op *op, const batch_output *output, int token) {
  op->slots.last_sampled[output->slot] = token == TOKEN_FAILED ? 0 : token;
  if (token != TOKEN_FAILED && output->adjustments & ADJUST_PENALTIES) {
    op->slots.token_counts[(size_t)output->slot * op->vocabulary + token] += SEEN_GENERATED;
  }
}

FORMULA uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31);
}

// 32 random bits for one candidate at one position.
FORMULA uint32_t noise_bits(uint64_t seed, int32_t position, int32_t token) {
  uint64_t counter = (uint64_t)(uint32_t)position << 32 | (uint32_t)token;
  return (uint32_t)(scramble(scramble(seed) + (counter + 1) * 0x9e3779b97f4a7c15U) >> 32);
}

// Standard Gumbel noise, finite for all bits. Winners come from `tail` near 0, where a float is
// finest; near 1 it would round to 1, so it is held below.
FORMULA float gumbel_noise(uint32_t bits) {
  float tail = fminf(((float)bits + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-tail));
}
