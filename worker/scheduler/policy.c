#include "worker/scheduler/policy.h"

#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

enum { LARGE_GROUP_DIVISOR = 16, OVERTAKE_LIMIT = 16 };

// Short prompts that pass the first in line are paid for with credit, which the tenant earns while
// the first in line runs. This is the most that it can save up: about one long step.
static const double MOST_CREDIT_SECONDS = 0.1;

// The credit that it costs to start ahead of a waiting prompt, however little there is to compute.
// So only a few dozen prompts can take a slot before it.
static const double SLOT_TOLL_SECONDS = 0.003;

// The sequences of one request.
struct request_group {
  uint64_t id;
  int members;
  int running;
};

struct tenant_share {
  char *name;
  TAILQ_ENTRY(tenant_share) link;
  TAILQ_HEAD(, sequence) members;
  map groups;

  double prompt_seconds;  // its virtual time: what its prompts have had so far
  double credit_seconds;  // for prompts that pass the first in line
  int wanted_tokens;      // the length of its latest sequence to lack pages, until one starts
  sequence *blocked;      // the earliest to lack pages while first in line, until it starts
  uint64_t blocked_at;    // `started_tokens` when it became so
  int overtakes;          // starts ahead of the oldest in line, since the last promotion

  // Counted for the step being filled. Sequences that yield count as gone.
  int running, waiting;
  int64_t running_tokens;
  ARRAY(sequence *) prompts;  // those that could have a chunk, the oldest first
  bool closed;                // no more of its sequences may start in this step
  sequence *stuck;            // the first in line, if it lacks pages
  sequence *first;            // the first in line, as of the latest choice
  bool chose_passer;          // that choice passed it, and is paid for with credit
};

void policy_init(policy *self, const runner_capacity *capacity) {
  *self = (policy){.slots = capacity->slots, .cache_tokens = kv_cache_tokens(capacity)};
  TAILQ_INIT(&self->tenants);
}

void policy_deinit(policy *self) {
  map_deinit(&self->tenants_by_name);
  free(self->first_tenant);
}

// ---- Members

static tenant_share *tenant_named(policy *self, const char *name) {
  tenant_share *tenant = map_get(&self->tenants_by_name, name, strlen(name));
  if (tenant) return tenant;
  if (!self->first_tenant) self->first_tenant = duplicate(name, strlen(name));
  self->is_shared |= strcmp(name, self->first_tenant) != 0;
  tenant = NEW(tenant_share);
  tenant->name = duplicate(name, strlen(name));
  tenant->prompt_seconds = self->virtual_seconds;
  tenant->credit_seconds = MOST_CREDIT_SECONDS;
  TAILQ_INIT(&tenant->members);
  TAILQ_INSERT_TAIL(&self->tenants, tenant, link);
  map_put(&self->tenants_by_name, tenant->name, strlen(name), tenant);
  return tenant;
}

// The time that the tenant had beyond its share advances the virtual clock. Otherwise tenants that
// come and go would each start afresh, ahead of one that stays.
static void remove_tenant(policy *self, tenant_share *tenant) {
  map_remove(&self->tenants_by_name, tenant->name, strlen(tenant->name));
  TAILQ_REMOVE(&self->tenants, tenant, link);
  int rivals = 0;
  const tenant_share *other;
  TAILQ_FOREACH(other, &self->tenants, link) rivals += other->prompts.count > 0;
  self->virtual_seconds += MAX(tenant->prompt_seconds - self->virtual_seconds, 0) / MAX(rivals, 1);
  map_deinit(&tenant->groups);
  free(tenant->prompts.items);
  free(tenant->name);
  free(tenant);
}

void policy_add(policy *self, sequence *added, const sequence_request *request) {
  tenant_share *tenant = added->tenant = tenant_named(self, request->tenant);
  TAILQ_INSERT_TAIL(&tenant->members, added, tenant_link);
  added->priority = request->priority;
  added->arrival = self->arrivals++;
  request_group *group = map_get(&tenant->groups, &request->group_id, sizeof request->group_id);
  if (!group) {
    group = NEW(request_group);
    group->id = request->group_id;
    if (group->id) map_put(&tenant->groups, &group->id, sizeof group->id, group);
  }
  group->members++;
  added->group = group;
}

void policy_remove(policy *self, sequence *removed) {
  tenant_share *tenant = removed->tenant;
  request_group *group = removed->group;
  if (--group->members == 0) {
    map_remove(&tenant->groups, &group->id, sizeof group->id);
    free(group);
  }
  if (tenant->blocked == removed) tenant->blocked = NULL;
  TAILQ_REMOVE(&tenant->members, removed, tenant_link);
  if (TAILQ_EMPTY(&tenant->members)) remove_tenant(self, tenant);
}

// ---- Counts

static bool is_waiting(const sequence *seq) {
  return seq->slot == NO_SLOT;
}

static bool counts_as_running(const sequence *seq) {
  return !is_waiting(seq) && seq->owner && !seq->yielding;
}

static void count_running(const sequence *seq) {
  seq->tenant->running++;
  seq->tenant->running_tokens += seq->length;
  seq->group->running++;
}

static void count_tenant(tenant_share *tenant) {
  tenant->running = tenant->waiting = 0;
  tenant->running_tokens = 0;
  tenant->prompts.count = 0;
  sequence *each;
  TAILQ_FOREACH(each, &tenant->members, tenant_link) each->group->running = 0;
  TAILQ_FOREACH(each, &tenant->members, tenant_link) {
    if (counts_as_running(each)) count_running(each);
    bool may_start = is_waiting(each) && sequence_may_start(each);
    tenant->waiting += may_start;
    if (may_start || (!is_waiting(each) && sequence_prompt_tokens_ready(each))) {
      ARRAY_PUSH(&tenant->prompts, each);
    }
  }
  if (tenant->blocked && !sequence_may_start(tenant->blocked)) tenant->blocked = NULL;
  if (!tenant->waiting) tenant->wanted_tokens = 0;
}

static void count_all(policy *self) {
  tenant_share *each;
  TAILQ_FOREACH(each, &self->tenants, link) count_tenant(each);
}

static bool is_overdue(const policy *self, const tenant_share *tenant) {
  return tenant->blocked && self->started_tokens - tenant->blocked_at > self->cache_tokens;
}

// An overdue sequence keeps other tenants from starting any only if its own tenant has none
// running.
void policy_begin_step(policy *self) {
  count_all(self);
  tenant_share *each, *starved = NULL;
  TAILQ_FOREACH(each, &self->tenants, link) {
    if (each->running || !is_overdue(self, each)) continue;
    if (!starved || each->blocked->arrival < starved->blocked->arrival) starved = each;
  }
  TAILQ_FOREACH(each, &self->tenants, link) {
    each->closed = starved && each != starved;
    each->stuck = NULL;
  }
}

void policy_note_preemption(policy *self) {
  count_all(self);
}

// ---- The line within a tenant

// Lower is sooner.
static int64_t urgency(const sequence *seq) {
  return seq->is_promoted ? INT64_MIN : seq->priority;
}

// Lower is sooner. For a waiting member of a large group it is the slots that the group holds, and
// otherwise 0.
static int group_rank(const policy *self, const sequence *seq) {
  bool is_large = seq->group->running > self->slots / LARGE_GROUP_DIVISOR;
  return is_large && is_waiting(seq) ? seq->group->running : 0;
}

static bool stands_before(const policy *self, const sequence *a, const sequence *b) {
  if (urgency(a) != urgency(b)) return urgency(a) < urgency(b);
  int a_rank = group_rank(self, a), b_rank = group_rank(self, b);
  return a_rank != b_rank ? a_rank < b_rank : a->arrival < b->arrival;
}

// For a waiting sequence, `queued` is a guess at what it will find in the cache.
static int tokens_left(const sequence *seq) {
  return seq->length - seq->queued;
}

// Prompts of like length keep their order, so that the later can use the earlier's pages.
static bool may_pass(const policy *self, const sequence *seq, const sequence *head) {
  return seq->priority <= head->priority && 2 * tokens_left(seq) <= tokens_left(head) &&
         (!is_waiting(head) || group_rank(self, seq) <= group_rank(self, head));
}

static bool passes_before(const policy *self, const sequence *a, const sequence *b) {
  int a_rank = group_rank(self, a), b_rank = group_rank(self, b);
  return a_rank != b_rank ? a_rank < b_rank : tokens_left(a) < tokens_left(b);
}

static bool has_had_turn(const sequence *seq) {
  return !is_waiting(seq) && (seq->chunk || seq->passed_over);
}

static bool is_candidate(const policy *self, const sequence *seq, bool may_start) {
  if (!is_waiting(seq)) return !has_had_turn(seq);
  return may_start && (seq == seq->tenant->blocked || !is_overdue(self, seq->tenant));
}

// `head` is the first in line of those that may be chosen, `passer` the shortest that may pass it,
// and `started` the first that already has a slot.
static sequence *next_of_tenant(const policy *self, tenant_share *tenant, bool may_start) {
  sequence *head = NULL, *passer = NULL, *started = NULL;
  tenant->first = NULL;
  for (size_t i = 0; i < tenant->prompts.count; i++) {
    sequence *each = tenant->prompts.items[i];
    if (has_had_turn(each)) continue;
    if (!tenant->first || stands_before(self, each, tenant->first)) tenant->first = each;
    if (!is_candidate(self, each, may_start)) continue;
    if (!head || stands_before(self, each, head)) head = each;
    if (!is_waiting(each) && (!started || stands_before(self, each, started))) started = each;
  }
  bool is_stuck = head && head == tenant->stuck;
  for (size_t i = 0; head && i < tenant->prompts.count; i++) {
    sequence *each = tenant->prompts.items[i];
    if (!is_candidate(self, each, may_start) || !may_pass(self, each, head)) continue;
    if (!passer || passes_before(self, each, passer)) passer = each;
  }
  tenant->chose_passer = passer && !is_stuck && tenant->credit_seconds > 0;
  if (is_stuck) return passer ? passer : started;
  return tenant->chose_passer ? passer : head;
}

// ---- Turns among tenants

// Whether `tenant` could give up `tokens` running tokens, and still have as many as `other` would
// with `other_wants` more.
static bool could_spare(const tenant_share *tenant, int tokens, const tenant_share *other,
                        int other_wants) {
  return tenant->running_tokens - tokens >= other->running_tokens + other_wants;
}

// A tenant may not take slots or pages that a tenant with less is waiting for. With no slot free it
// may still try, since it could preempt.
static bool may_start_one(const policy *self, const tenant_share *tenant, int free_slots) {
  if (tenant->closed || !tenant->waiting) return false;
  int kept_slots = 0;
  const tenant_share *other;
  TAILQ_FOREACH(other, &self->tenants, link) {
    if (other->wanted_tokens && could_spare(tenant, 0, other, other->wanted_tokens)) return false;
    if (!other->closed) kept_slots += MIN(other->waiting, MAX(tenant->running - other->running, 0));
  }
  return free_slots == 0 || free_slots > kept_slots;
}

sequence *policy_next(policy *self, int free_slots) {
  sequence *best = NULL;
  tenant_share *each;
  TAILQ_FOREACH(each, &self->tenants, link) {
    if (best && each->prompt_seconds >= best->tenant->prompt_seconds) continue;
    sequence *next = next_of_tenant(self, each, may_start_one(self, each, free_slots));
    if (next) best = next;
  }
  return best;
}

// Promotes the oldest in line once it has been overtaken too often. Only one is promoted at a time,
// so that a backlog of low priority never gets ahead of all that is urgent.
static void note_overtaking(tenant_share *tenant, const sequence *started) {
  sequence *oldest = tenant->prompts.items[0];
  if (urgency(started) >= urgency(oldest) || ++tenant->overtakes < OVERTAKE_LIMIT) return;
  oldest->is_promoted = true;
  tenant->overtakes = 0;
}

void policy_note_start(policy *self, sequence *started) {
  tenant_share *tenant = started->tenant;
  note_overtaking(tenant, started);
  count_running(started);
  tenant->waiting--;
  tenant->wanted_tokens = 0;
  if (tenant->blocked == started) tenant->blocked = NULL;
  self->started_tokens += started->length;
  if (tenant->chose_passer && is_waiting(tenant->first)) {
    tenant->credit_seconds -= SLOT_TOLL_SECONDS;
  }
}

// A tenant that has had no prompts for a while catches up with the virtual clock after one chunk,
// so it can't save up time.
void policy_charge(policy *self, sequence *chosen, double seconds) {
  tenant_share *tenant = chosen->tenant;
  self->virtual_seconds = MAX(self->virtual_seconds, tenant->prompt_seconds);
  tenant->prompt_seconds = MAX(tenant->prompt_seconds + seconds, self->virtual_seconds);
  if (tenant->chose_passer) tenant->credit_seconds -= seconds;
  if (chosen == tenant->first) tenant->credit_seconds += seconds;
  tenant->credit_seconds = MIN(tenant->credit_seconds, MOST_CREDIT_SECONDS);
}

// In each step, a tenant may try one shorter sequence after one that lacks pages.
void policy_pass_over(policy *self, sequence *chosen, shortage lacking) {
  tenant_share *tenant = chosen->tenant;
  if (!is_waiting(chosen)) {
    chosen->passed_over = true;
    return;
  }
  tenant->closed = lacking == LACKS_SLOT || tenant->chose_passer || tenant->stuck;
  if (lacking == LACKS_SLOT) return;
  tenant->stuck = chosen;
  tenant->wanted_tokens = chosen->length;
  if (tenant->blocked || chosen != tenant->first) return;
  tenant->blocked = chosen;
  tenant->blocked_at = self->started_tokens;
}

bool policy_is_outnumbered(const policy *self, const sequence *running) {
  int all = 0, most = 0;
  const tenant_share *each;
  TAILQ_FOREACH(each, &self->tenants, link) all += each->running, most = MAX(most, each->running);
  return running->tenant->running == 1 && most > 1 && 2 * most > all;
}

// ---- Preemption

// Whether `a` is a better victim than `b`.
static bool yields_before(const sequence *a, const sequence *b, shortage lacking) {
  const tenant_share *of_a = a->tenant, *of_b = b->tenant;
  int64_t lead = lacking == LACKS_SLOT ? of_a->running - of_b->running
                                       : of_a->running_tokens - of_b->running_tokens;
  if (lead) return lead > 0;
  if (of_a == of_b && urgency(a) != urgency(b)) return urgency(a) > urgency(b);
  if (a->group->running != b->group->running) return a->group->running > b->group->running;
  return a->arrival > b->arrival;
}

// Whether `victim` may be preempted for `waiting`. Its tenant or group never ends up with less than
// the other, so it can't preempt in return.
static bool owes_room(const policy *self, const sequence *victim, const sequence *waiting,
                      shortage lacking) {
  const tenant_share *tenant = victim->tenant;
  if (tenant == waiting->tenant) {
    int least_kept = MAX(self->slots / LARGE_GROUP_DIVISOR, waiting->group->running);
    return urgency(victim) >= urgency(waiting) && victim->group->running > least_kept + 1;
  }
  return lacking == LACKS_SLOT
             ? tenant->running > waiting->tenant->running + 1
             : could_spare(tenant, victim->length, waiting->tenant, waiting->length);
}

sequence *policy_victim_for(policy *self, const sequence *waiting, shortage lacking) {
  sequence *victim = NULL, *each;
  tenant_share *tenant;
  TAILQ_FOREACH(tenant, &self->tenants, link) {
    TAILQ_FOREACH(each, &tenant->members, tenant_link) {
      if (!counts_as_running(each) || !owes_room(self, each, waiting, lacking)) continue;
      if (!victim || yields_before(each, victim, lacking)) victim = each;
    }
  }
  return victim;
}

// One sequence must always be left to finish: the most urgent of the tenant that has the oldest.
static const sequence *find_protected(const policy *self) {
  const sequence *oldest = NULL, *chosen = NULL, *each;
  const tenant_share *tenant;
  TAILQ_FOREACH(tenant, &self->tenants, link) {
    const sequence *most_urgent = NULL;
    TAILQ_FOREACH(each, &tenant->members, tenant_link) {
      if (!counts_as_running(each)) continue;
      if (!most_urgent || urgency(each) < urgency(most_urgent)) most_urgent = each;
      if (!oldest || each->arrival < oldest->arrival) oldest = each;
    }
    if (oldest && oldest->tenant == tenant) chosen = most_urgent;
  }
  return chosen;
}

sequence *policy_victim_of_growth(policy *self) {
  count_all(self);
  const sequence *protected = find_protected(self);
  sequence *victim = NULL, *each;
  tenant_share *tenant;
  TAILQ_FOREACH(tenant, &self->tenants, link) {
    TAILQ_FOREACH(each, &tenant->members, tenant_link) {
      if (!counts_as_running(each) || each == protected) continue;
      if (!victim || yields_before(each, victim, LACKS_PAGES)) victim = each;
    }
  }
  return victim;
}
