// The second tier of the prefix cache: it saves pages in host memory before the device evicts
// them, and brings them back. Pure: it only lists the copies, for the runner to carry out.
//
// A page is saved shortly before it would be evicted. So the tier holds mostly what the device
// doesn't, and a page is seldom reused before its copy has ended.
//
// A copy does not pin its page, so the tier has no effect on how many sequences fit. Instead, each
// device page and each host block records the last batches of copies that touch it, and its next
// user waits for those: a later batch through `copy_batch.after`, and a step through `step.awaits`.
// So a copy may end at any time, and its sequence may be cancelled or preempted meanwhile.
#pragma once

#include "base/memory.h"
#include "model/state/kv_plan.h"
#include "worker/cache/host_pool.h"

typedef struct host_tier host_tier;

// What the tier keeps for one sequence.
typedef struct {
  host_account *account;
  copy_marks awaits;  // the copies that its steps must wait for
} tier_user;

// Both arguments must outlive it. With no blocks in `capacity`, it saves nothing.
host_tier *host_tier_create(const runner_capacity *capacity, page_pool *const *pools);
void host_tier_destroy(host_tier *self);

tier_user host_tier_user(host_tier *self, const char *tenant);

// Whether host memory has this page.
bool host_tier_has(const host_tier *self, int pool, const page_key *key);

// As `page_pool_take`, but first saves what the page holds.
int32_t host_tier_take(host_tier *self, int pool, tier_user *user);

// Marks a page as worth saving when it is evicted. It then counts toward the user's tenant.
void host_tier_want(host_tier *self, int pool, int32_t page, const tier_user *user);

typedef struct {
  int pool;
  page_key key;
  int32_t *page;  // gets the result
} page_request;
typedef ARRAY(page_request) page_requests;

// Retains each page on the device, and lists a copy for those that are only in host memory. Returns
// how many those were. Each page must be in one of the tiers, and the pools must have room.
int host_tier_fetch(host_tier *self, const page_requests *requests, tier_user *user);

// Whether the user's copies are known to have ended.
bool host_tier_is_ready(const host_tier *self, const tier_user *user);

void host_tier_note_progress(host_tier *self, const copy_progress *progress, double now);

// Returns the number of batches listed since the last call, and points `out` to them, in order.
// They are valid until the next call of any function here.
int host_tier_take_copies(host_tier *self, const copy_batch **out);

typedef struct {
  host_pool_stats pool;
  uint64_t copied_bytes[DIRECTION_COUNT];  // by rank 0
} host_tier_stats;

host_tier_stats host_tier_get_stats(const host_tier *self);
