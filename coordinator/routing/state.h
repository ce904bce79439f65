// The state of routing.h, which routing.c changes and placement.c reads.
#pragma once

#include <sys/queue.h>

#include "base/memory.h"
#include "coordinator/routing/prefix_index.h"
#include "coordinator/routing/routing.h"
#include "session/queue_shares.h"

typedef TAILQ_HEAD(route_list, route) route_list;

enum { CRASHES_TO_SUSPECT = 2, CRASHES_TO_CONVICT = 3 };

struct route {
  void *owner;
  const char *tenant;
  uint64_t group_id;
  size_t length, final_length;
  uint64_t last_instance;
  size_t session_tokens;
  uint64_t offered_weights;  // of the worker that it was last sent to
  uint64_t weights;          // 0 until its first token
  int crashes;               // since its last token

  target *worker;  // whose `routes` it is in, or NULL
  size_t backlog_tokens;
  bool waiting;
  TAILQ_ENTRY(route) link;

  bool has_decision;
  decision_kind decision;
  TAILQ_ENTRY(route) decision_link;
  prefix_hashes prefixes;
};

struct target {
  target_facts facts;
  bool draining;
  int doubts;                  // reports that must come before it gets calls again
  int own_calls, other_calls;  // from this coordinator, and from others
  size_t own_backlog_tokens, other_backlog_tokens;
  double recent_tokens;  // computed; they fade with each report
  double prefill_rate;
  double speed;            // as a multiple of the mean of all workers
  prefix_index cached;     // on the GPU or in host memory
  prefix_index on_device;  // used only if it has a host tier
  route_list routes;
};

struct routing {
  uint64_t seed;
  ARRAY(target *) workers;
  long call_count;  // of all workers
  double capacity;  // the sum of their `target_capacity`
  double rate_sum;  // of those that have a `prefill_rate`
  int rate_count;
  double recent_tokens;
  size_t turn;  // where the next search starts, so that ties go round
  route_list waiting;
  int waiting_count;
  queue_shares shares;
  route *on_trial;
  route_list decisions;
};

static inline int target_calls(const target *worker) {
  return worker->own_calls + worker->other_calls;
}

// Its share of the load goes by this.
static inline double target_capacity(const target *worker) {
  return worker->facts.slots * worker->speed;
}

// About how many of a call's tokens it would load from host memory.
static inline size_t target_host_tokens(const target *worker, const route *call) {
  if (!worker->facts.host_cache_tokens) return 0;
  size_t cached = prefix_index_match(&worker->cached, &call->prefixes, 0);
  size_t on_device = prefix_index_match(&worker->on_device, &call->prefixes, 0);
  return cached > on_device ? cached - on_device : 0;
}

// How many more calls it would take.
static inline int target_room(const target *worker) {
  return worker->facts.slots + worker->facts.max_queue - target_calls(worker);
}
