// A model on a backend: its weights, its KV pages, and a short queue of steps.
//
// The runner owns the pages' memory; who uses which page is the scheduler's business. One thread
// at a time calls a runner.
#pragma once

#include "model/backend.h"
#include "model/kv_plan.h"
#include "model/step.h"

typedef struct runner runner;

// Places the model's weights on the backend. Both must outlive the runner.
MUST_USE status runner_create(backend *device, model_description *model,
                              const runner_options *options, runner **out);
void runner_destroy(runner *self);

const runner_capacity *runner_get_capacity(const runner *self);

// Tells a slot the tokens so far, of which those from `generated_from` on were generated. Needed
// before a sequence with penalties first samples in a slot; its samples are then counted for it.
void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from);

// Each sets a table for the slot's samples in the steps submitted after it: what is added to some
// tokens' logits, and which tokens are allowed (bit t % 32 of word t / 32, for the vocabulary).
void runner_set_biases(runner *self, int slot, const token_bias *biases, int count);
void runner_set_mask(runner *self, int slot, const uint32_t *mask);

// Queues a step, which is not read after the call. Steps run in order, so one may read what the
// one before it writes.
void runner_submit(runner *self, const step *plan);

// Waits for the oldest step. Its outputs, in the order of its sequences, stay valid until the next
// submit. After a failure the backend is lost.
MUST_USE status runner_collect(runner *self, const step_output **outputs);

// Queues a fill of one page with NaN, which tests use to show that a free page is never read.
void runner_spoil_page(runner *self, int pool, int page);
