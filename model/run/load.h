// Fits a model into a backend's memory, in this order: weights, the working memory of all passes,
// and then the pools, which take what is left. A step allocates nothing. The weights are read
// last, while the kernels load.
//
// Whatever the options leave open is chosen from the memory that the weights leave: the head's
// 8-bit copy, the vision tower, the slots, and the size of a step. So a small card gives up some
// speed for a longer context.
#pragma once

#include "model/backend.h"
#include "model/head/head.h"
#include "model/parallel/rank_comm.h"
#include "model/run/program.h"
#include "model/run/runner.h"
#include "model/tower/encoder.h"

// The host's side of one step under way.
typedef struct {
  uint8_t *arrays;
  step_output *outputs;
  const step_output *refined;  // NULL, or the extra output of a step that refines
} queue_entry;

typedef struct {
  backend *device;
  runner_capacity capacity;
  program program;
  head *head;
  image_encoder *encoder;  // NULL: it takes no images
  uint8_t *batch_arrays;   // on the device
  queue_entry queue[EVENT_LIMIT];

  // Among several ranks.
  model_description *share;
  rank_comm others;
  collective_time collective_time;
} loaded_model;

// `self` starts zeroed, and needs `loaded_model_deinit` even after a failure.
MUST_USE status load_model(loaded_model *self, backend *device, model_description *model,
                           const runner_parts *parts, const runner_options *options);
void loaded_model_deinit(loaded_model *self);

// The most results of one step.
static inline size_t result_limit(const runner_capacity *capacity) {
  return (size_t)capacity->step_tokens * (DECODE_ROW_LIMIT + TOP_LIMIT) + 1;
}
