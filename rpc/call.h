// An asynchronous call in this process: one request, any number of replies, then one status.
//
//     caller                         service
//     call_start    -- request -->   start
//     on_reply      <-- replies --   call_reply
//     on_end        <-- status ---   call_finish
//     call_cancel, call_pause  -->   changed, call_cancelled, call_backed_up
//
// A layer is a service that calls another, like middleware. Its inner call names the outer one as
// its parent, and so inherits cancellation, the deadline, back-pressure and the origin.
//
// Everything runs on the service's event loop (base/loop.h), except where marked. `on_reply` and
// `on_end` are never called from within a function of this header. Messages are copied, so a sender
// may build them on its stack.
#pragma once

#include "base/loop.h"
#include "base/status.h"
#include "rpc/message.h"
#include "rpc/origin.h"

typedef struct call call;
typedef struct service service;

typedef enum {
  METHOD_UNARY,     // one reply
  METHOD_STREAM,    // many replies
  METHOD_DIALOGUE,  // a stream of requests on the wire, of which each is a unary call here
} method_kind;

typedef struct {
  const char *path;  // "/package.Service/Method"
  method_kind kind;
  const ProtobufCMessageDescriptor *request_type, *reply_type;
  // A call queues at most one reply for its caller. If the next comes before that is delivered,
  // this merges it in. Without `merge`, the next replaces it. Both messages come from
  // `message_copy`.
  void (*merge)(message *waiting, message *next);
  // A gRPC client reads the replies on gRPC's thread, with no back-pressure, so all that come while
  // the loop is busy are merged into one. The sender must then limit how much it sends.
  bool read_eagerly;
} method;

// The first member of whatever answers calls.
struct service {
  loop *loop;
  // Returns a failure to refuse the call. A service that accepts it must call `call_finish` exactly
  // once, even if the call is cancelled.
  status (*start)(service *self, call *incoming);
  // Optional: an unfinished call was cancelled, or is no longer backed up.
  void (*changed)(service *self, call *incoming);
};

// ---- The caller's side. The call is valid until `on_end` returns.

typedef struct {
  const method *method;
  const message *request;
  call *parent;     // optional: a call that the caller is answering, and finishes after this one
  double deadline;  // on `clock_seconds`; 0: none, or the parent's
  void (*on_reply)(void *context, message *reply);  // to keep the reply, use `message_take`
  void (*on_end)(void *context, const status *result);
  void *context;
  const call_origin *origin;  // copied; NULL: the parent's, or none
  bool takes_request;         // the call owns the request, without a copy, even after a refusal
} call_options;

// After a refusal no callback runs. `out` may be NULL.
MUST_USE status call_start(service *callee, const call_options *options, call **out);

// Drops any queued reply, and ends the call with `reason`, which may be OK. The caller's `on_end`
// does not wait for the service to finish.
void call_cancel(call *self, status reason);

// While a call is paused, its replies wait, and are merged.
void call_pause(call *self, bool paused);

// From a thread other than the loop: makes a call and waits for its end. `on_reply` runs on the
// loop, and `on_end` is not used.
MUST_USE status call_and_wait(service *callee, const call_options *options);

// ---- The service's side: from any thread, without blocking, until `call_finish`.

const method *call_method(const call *self);
const message *call_request(const call *self);
double call_deadline(const call *self);
const call_origin *call_get_origin(const call *self);

// Whether the caller has left or the deadline has passed. The service should finish soon.
bool call_cancelled(const call *self);

// The reason for which it was cancelled.
status_code call_cancel_code(const call *self);

// Back-pressure: whether the caller is so far behind that the service should wait for `changed`.
bool call_backed_up(const call *self);

void call_reply(call *self, const message *reply);

// `changed` may still be running, so a service calls `loop_settle` before it frees itself.
void call_finish(call *self, status result);

// Replies, and finishes with OK.
void call_answer(call *self, const message *reply);

// ---- For a service's own use, on the loop.

// A pointer that `changed` can find again.
void call_set_state(call *self, void *state);
void *call_state(const call *self);

// Which worker has a session's KV pages. In a coordinator, the session layer sets it for the
// router, and the router updates it for the next call.
typedef struct {
  uint64_t worker;  // 0: unknown
  size_t cached_tokens;
} call_affinity;

// It starts zeroed. Until a call ends, it shares its parent's.
call_affinity *call_get_affinity(call *self);

// Hands a call, unchanged, to another service. For use as the result of `start`.
MUST_USE status call_forward(call *self, service *callee);
