// The sample operation, and the tables that it reads.
#pragma once

#include "model/step/batch.h"

// What each slot keeps on the device from step to step.
typedef struct {
  slot_cursor *cursors;    // [slots]
  uint32_t *token_counts;  // [slots][vocabulary], for the penalties
  float *biases;           // [slots][vocabulary]
  uint32_t *masks;         // [mask rows][mask words]: bit t % 32 of word t / 32 allows token t
} slot_tables;

#define MASK_WORDS(vocabulary) (((vocabulary) + 31) / 32)

// A token's count is twice the times it was generated, plus 1 if the prompt holds it.
enum { SEEN_PROMPT = 1, SEEN_GENERATED = 2 };

// Scores or samples each row, as sampling.h says. It changes no slot: `commit` does.
typedef struct {
  int rows;
  int vocabulary;
  float logit_scale;
  float logit_cap;
  const batch_output *outputs;
  float *sums;  // [rows][vocabulary]; left undefined
  slot_tables slots;
  step_output *results;
  bool top_p_alone;  // whether `uses_top_p_alone` holds for any row, which takes more kernels
} sample_op;
