// Who goes next and who gives way: the scheduler's fairness. It changes no page or slot itself.
//
// Between tenants. A lone tenant may use everything. Under contention:
//   - Time for prompts goes to the tenant that has had the least (start-time fair queueing).
//   - Free slots are kept for tenants that run fewer sequences.
//   - A sequence that lacks a slot or pages preempts one of another tenant's, if that tenant would
//     still have as much afterwards. So a tenant's only running sequence is never taken this way.
//
// Within a tenant, sequences are in line by priority, then by arrival, except that:
//   - The oldest in line goes first once sixteen more urgent ones have started ahead of it.
//   - A prompt at most half as long as the first in line passes it. Those that pass may take half
//     of the tenant's time for prompts.
//   - A group is the sequences of one request, such as its `n` choices. One that holds over a
//     sixteenth of the slots goes behind other requests, and is preempted for them.
//
// A sequence that lacks pages may be passed until those that started ahead of it have as many
// tokens as the whole cache. It is then overdue, and free pages are saved up for it.
#pragma once

#include "base/map.h"
#include "worker/scheduler/sequence.h"

typedef enum { LACKS_NOTHING, LACKS_SLOT, LACKS_PAGES } shortage;

typedef struct {
  int slots;
  uint64_t cache_tokens;
  TAILQ_HEAD(, tenant_share) tenants;  // those that have a sequence, the earliest first
  map tenants_by_name;
  uint64_t arrivals;
  char *first_tenant;
  bool is_shared;           // a tenant other than the first has called
  uint64_t started_tokens;  // the lengths of all sequences that have started, summed
  double virtual_seconds;   // the time for prompts that a new tenant counts as having had
} policy;

void policy_init(policy *self, const runner_capacity *capacity);

// Once it has no sequence.
void policy_deinit(policy *self);

void policy_add(policy *self, sequence *added, const sequence_request *request);
void policy_remove(policy *self, sequence *removed);

// ---- Filling a step, once its streams have their chunks

void policy_begin_step(policy *self);

// The running or waiting sequence whose prompt comes next, or NULL. Pass it to `policy_charge` or
// `policy_pass_over` before asking again.
sequence *policy_next(policy *self, int free_slots);

// The sequence has taken a slot.
void policy_note_start(policy *self, sequence *started);

// The sequence has got a chunk of this step, which should take `seconds`.
void policy_charge(policy *self, sequence *chosen, double seconds);

// The sequence can't be in this step.
void policy_pass_over(policy *self, sequence *chosen, shortage lacking);

// Whether this is its tenant's only running sequence, while another tenant runs most of them.
bool policy_is_outnumbered(const policy *self, const sequence *running);

// ---- Preemption

// The running sequence that should make room for a waiting one, or NULL.
sequence *policy_victim_for(policy *self, const sequence *waiting, shortage lacking);

// The sequence to preempt when the running ones outgrow the pages. At least two must be running.
sequence *policy_victim_of_growth(policy *self);

// A sequence has been preempted, or has begun to yield.
void policy_note_preemption(policy *self);
