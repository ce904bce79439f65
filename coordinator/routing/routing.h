// Decides which worker each call is on. A pure state machine: no clock, thread or socket.
//
// Events go in, and `routing_next_decision` then tells which calls have a new place.
//
// - A call goes where its first token should come soonest (placement.h).
// - When all workers are full, a call is still sent if its tenant has less than an equal share
//   (session/queue_shares.h). The worker, which sees every coordinator's calls, may yet refuse it.
// - When a worker is lost or drains, its calls go to others with the same weights, or wait.
// - A call may itself be what crashes workers. After two crashes with no new token it is a suspect.
//   One suspect at a time is put on trial: it runs alone, on a worker whose other calls are moved
//   away, until its next token. A third crash fails it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"
#include "session/prompt.h"

typedef struct routing routing;
typedef struct target target;  // a worker
typedef struct route route;    // a call

// `seed` keeps clients from making prefixes collide.
routing *routing_create(uint64_t seed);

// Once it has no worker and no call.
void routing_destroy(routing *self);

// ---- Workers

typedef struct {
  void *owner;
  uint64_t instance;  // names the worker's process; not 0
  uint64_t weights;   // a hash, not 0; after its first token a call stays on equal weights
  uint32_t context;
  uint32_t cache_tokens;
  int slots, max_queue;
  uint32_t host_cache_tokens;  // that it holds in host memory, beyond `cache_tokens`
} target_facts;

// What a worker says of itself, which includes the calls of other coordinators.
typedef struct {
  bool draining;
  int calls;
  uint32_t backlog_tokens;
  double prefill_rate;  // in tokens a second; 0: it has not measured that yet
} target_load;

// It gets calls from its first report on.
target *routing_add_worker(routing *self, const target_facts *facts);
void routing_report(routing *self, target *worker, target_load load);

// A report is late: the worker gets no new call until it is heard again.
void routing_doubt(target *worker);

// Unless it has crashed, its calls are left to end by themselves.
void routing_remove_worker(routing *self, target *worker, bool crashed);

// The ratio of calls to slots, over the workers that are not draining. Infinite if there is none.
double routing_pressure(const routing *self);

// ---- Calls

typedef struct {
  void *owner;
  const char *tenant;  // must outlive the route
  uint64_t group_id;
  scoped_prompt prompt;  // not kept
  size_t max_tokens;
  uint64_t last_instance;  // where its session was last, or 0
  size_t session_tokens;   // how many of its tokens that worker saw
} route_request;

// Fails with RESOURCE_EXHAUSTED if the workers are full, and with UNAVAILABLE if there is none.
MUST_USE status routing_admit(routing *self, const route_request *request, route **out);

// Corrects the guess at how much of the prompt its worker had cached. Call it before the first
// `routing_progress` on each worker.
void routing_correct(routing *self, route *call, size_t cached_tokens);

// Its worker has given it this many new tokens.
void routing_progress(routing *self, route *call, size_t token_count);

typedef enum {
  SETBACK_CRASH,    // its worker, or the link, broke
  SETBACK_REFUSAL,  // its worker did not take it
  SETBACK_DROP,     // its worker gave up on this coordinator
} setback;

// It is no longer running where it was sent.
void routing_interrupt(routing *self, route *call, setback cause);

// For every call that was admitted, however it ends.
void routing_finish(routing *self, route *call);

typedef enum {
  DECISION_RUN,      // on `worker`, and no longer where it was
  DECISION_WAIT,     // nowhere, until another decision
  DECISION_REFUSE,   // no worker has taken it
  DECISION_CONVICT,  // it has crashed three workers, and must fail
} decision_kind;

typedef struct {
  decision_kind kind;
  void *call, *worker;  // their owners
} routing_decision;

// To be called after each event, until it returns false.
bool routing_next_decision(routing *self, routing_decision *out);

int routing_waiting_count(const routing *self);
