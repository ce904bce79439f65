// Runs one *scene*, a function that queues operations, on the CPU backend and on the GPU, and
// compares all outputs that it passes to `rig_show`.
//
// A scene builds its weights and inputs from the rig's seed, so both sides see the same. Operands
// are rounded to BF16 on both, and outputs start as NaN.
#pragma once

#include "base/memory.h"
#include "model/backend.h"
#include "tests/backend/random_weights.h"

// An element may be off by absolute + relative * |expected|.
typedef struct {
  float absolute;
  float relative;
} tolerance;

// Half a unit in the last place of a BF16, at worst.
#define BF16_ROUNDING 0x1p-8F

typedef struct {
  float value;
  tolerance allowed;
  int output;  // which call of `rig_show` it came from
} shown_value;

typedef struct {
  backend *device;
  random_weights *made;
  model_description model;  // only lists the weights
  int output_count;
  ARRAY(shown_value) shown;
} rig;

// Loads all weights that the scene has made into the backend.
void rig_start(rig *self);

// Copies of host arrays, in the backend's memory.
void *rig_bytes(rig *self, const void *bytes, size_t size_bytes);
float *rig_random_sums(rig *self, size_t count, float spread);
operand *rig_random_operands(rig *self, size_t count);

// A step, packed into the backend's memory.
batch rig_batch(rig *self, const step *plan, const runner_capacity *capacity);

// Room for `count` sums or operands.
void *rig_output(rig *self, size_t count);

typedef enum { SUMS, OPERANDS, INTEGERS } element_kind;
void rig_show(rig *self, const void *output, element_kind kind, size_t count, tolerance allowed);

// Skips the test where there is no GPU. A NaN matches only a NaN.
void assert_twins_agree(void (*scene)(rig *self, const void *details), const void *details,
                        const char *name);

// The backend under test. There must be a GPU.
backend *gpu_backend(void);
