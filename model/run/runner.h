// A model on a backend: its weights, its KV pages, and a short queue of steps.
//
// The runner owns the pages' memory; who uses which page is the scheduler's business. One thread
// at a time calls a runner.
#pragma once

#include "collectives/collectives.h"
#include "model/backend.h"
#include "model/description.h"
#include "model/state/kv_plan.h"
#include "model/step/step.h"

typedef struct runner runner;

// Places the model's weights on the backend. Both must outlive the runner.
MUST_USE status runner_create(backend *device, model_description *model,
                              const runner_options *options, runner **out);

// Each is optional, and must outlive the runner.
typedef struct {
  collectives *peers;  // makes it one rank of several; if they fail, so does the backend
  struct drafter *drafter;
  struct vision_tower *tower;  // left out, with a warning, where memory is short
} runner_parts;
MUST_USE status runner_create_with(backend *device, model_description *model,
                                   const runner_parts *parts, const runner_options *options,
                                   runner **out);
void runner_destroy(runner *self);

const runner_capacity *runner_get_capacity(const runner *self);

// Tells a slot the tokens so far, of which those from `generated_from` on were generated. Needed
// before a sequence with penalties first samples in a slot; its samples are then counted for it.
void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from);

// Sets the slot's logit biases, for the steps that are submitted after this call.
void runner_set_biases(runner *self, int slot, const token_bias *biases, int count);

// Sets the slot's grammar mask: bit t % 32 of word t / 32 allows token t. A step with a masked
// sample runs its layers at once, but samples only when it is collected or the next is submitted,
// with the masks set by then. So a mask can be computed from the previous step's token while this
// step's layers run.
void runner_set_mask(runner *self, int slot, const uint32_t *mask);

// The same with a mask for each of the first `count` decode rows, end to end. Later rows are
// rejected, so with a `count` of 0 a decode step leaves the sequence where it was.
void runner_set_masks(runner *self, int slot, const uint32_t *masks, int count);

// Queues a step, which is not read after the call. Steps run in order, so one may read what the
// one before it writes.
void runner_submit(runner *self, const step *plan);

// Waits for the oldest step. Its outputs, in the order of its sequences, stay valid until the next
// submit. After a failure the backend is lost.
MUST_USE status runner_collect(runner *self, const step_output **outputs);

// Queues a fill of one page with NaN, which tests use to show that a free page is never read.
void runner_spoil_page(runner *self, int pool, int page);

// ---- The host tier

// Lets it keep pages in up to this much host memory, which is taken as they come. At most once,
// before any step; among several ranks, on each before `runner_narrow`.
MUST_USE status runner_open_host_tier(runner *self, size_t size_bytes);

// Queues copies, which run beside the steps. No step that is not yet collected may write their
// pages, or read those that they fill. A later step that does must have them in its `awaits`. A
// failure is reported by `runner_collect`.
void runner_copy_pages(runner *self, const copy_batch *copies);

// This rank's progress. Other ranks may be behind, which is safe, as each awaits its own copies.
copy_progress runner_get_copy_progress(const runner *self);

// A listener is called on another thread whenever a batch has ended, and must not call the runner.
// Once it has been replaced, by NULL or another, it is not called again.
typedef void copy_listener(void *context);
void runner_set_copy_listener(runner *self, copy_listener *listener, void *context);

// ---- One model on several ranks
//
// Each rank has a runner for its share. Rank 0's is used as any other, and passes on what it is
// told as commands, which the others execute. Every rank gets the same outputs.

// The collectives of one stream's greedy step without drafts, run back to back with no other work.
typedef struct {
  int calls;  // 0: they were not timed
  double seconds;
} collective_time;
collective_time runner_get_collective_time(const runner *self);

// Lowers the capacity to what another rank has too.
void runner_narrow(runner *self, const runner_capacity *other);

typedef struct {
  enum command_kind {
    COMMAND_HISTORY,
    COMMAND_BIASES,
    COMMAND_MASKS,
    COMMAND_COPY,
    COMMAND_ENCODE,
    COMMAND_STEP,
    COMMAND_OUTPUTS
  } kind;
  int slot;
  int generated_from;
  batch work;
  int draft_count;
  copy_marks awaits;  // of a step or of copies
  copy_direction direction;
  host_layout host;
  uint64_t collected;    // for copies: the steps that must be collected first
  step_encoding pieces;  // whose pixels are the data
  int chunk_patches;
  size_t data_bytes;
} runner_command;

// A relay is given each command before the runner acts on it.
typedef void runner_relay(void *context, const runner_command *command, const void *data);
void runner_set_relay(runner *self, runner_relay *relay, void *context);

// Carries out a command. A COMMAND_STEP submits a step, which the caller must then collect.
void runner_execute(runner *self, const runner_command *command, const void *data);

// Whether the newest step needs a further command before it can be collected.
bool runner_awaits_command(const runner *self);

// For detecting a stuck rank; any thread may ask. While steps are uncollected, a healthy rank
// changes one of these at least once in each layer, or in each step if that is short.
typedef struct {
  uint64_t submitted;
  uint64_t collected;
  uint8_t pulse;
} runner_progress;
runner_progress runner_get_progress(const runner *self);
