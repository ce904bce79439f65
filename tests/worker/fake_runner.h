// A runner without a model, which fails the test when a step breaks the rules of paging.
//
// Where a model would store a token's keys and values, it stores a digest of the tenant and all the
// tokens up to that one. Each page that a step reads must hold the digests of its own sequence, and
// outputs are made from the digest, so the right ones can be worked out with no scheduler.
#pragma once

#include "worker/scheduler/scheduler.h"

enum { FAKE_VOCABULARY = 64, FAKE_END_TOKEN = 0, FAKE_POISON = FAKE_VOCABULARY, FAKE_DEPTH = 3 };

typedef struct fake_runner fake_runner;

// What the runner asks of its test. A request is known by its seed.
typedef struct {
  uint64_t (*prefix_digest)(uint64_t seed, int length);  // of its first `length` tokens
  int32_t (*draft)(uint64_t seed, int position);
  void (*check_sample)(const step_sequence *rows, int index, int position);  // a committed one
} fake_hooks;

fake_runner *fake_runner_create(const runner_capacity *capacity, fake_hooks hooks);
void fake_runner_destroy(fake_runner *self);

void fake_runner_set_mask_count(fake_runner *self, int slot, int count);

// A step samples as late as it may: when it is collected, or the next is submitted.
void fake_runner_submit(fake_runner *self, const step_plan *plan);
const step_output *fake_runner_collect(fake_runner *self);

// A batch of copies waits in its queue until a step awaits it, or until `fake_runner_end_copy` ends
// it. That ends the first batch of one direction, and returns false if there is none or it can't
// begin yet.
void fake_runner_copy(fake_runner *self, const copy_batch *copies);
bool fake_runner_end_copy(fake_runner *self, copy_direction direction);
copy_marks fake_runner_ended_copies(const fake_runner *self);

// The digest after one more token. It is 0, and all outputs fail, from FAKE_POISON on.
uint64_t fake_digest(uint64_t before, int32_t token);

// `generated` counts the tokens so far under penalties, and is 0 without.
step_output fake_sample(uint64_t digest, uint64_t seed, int generated);
step_output fake_score(uint64_t digest, int32_t target);
