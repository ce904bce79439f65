// One request and its response, as a route sees them. All of it runs on the loop, unless marked.
//
// A route must end each exchange exactly once, even if the client has gone, with `exchange_fail`,
// `exchange_answer` or `exchange_end_stream`. It may not use the exchange after that.
#pragma once

#include "rpc/call.h"
#include "text/span.h"

typedef struct exchange exchange;

typedef struct {
  const char *verb, *path;  // a path that ends in a slash matches as a prefix
  const char *api;          // its label in metrics and logs
  // Off the loop: turns the body into a task. `start` follows, even after a fault.
  void *(*read)(const void *detail, span body, status *fault);
  void (*start)(void *task, exchange *client, const status *fault);
  void (*write_error)(byte_array *out, const status *reason);
  const void *detail;  // the route's own
} http_route;

// The status of a response that fails for this reason.
int http_status_of(status_code code);

loop *exchange_loop(const exchange *self);

// What follows the route's own part of the path.
const char *exchange_path_rest(const exchange *self);

size_t exchange_body_bytes(const exchange *self);

// Stops charging the request for image files of this size in its body, as the session layer limits
// their memory. Fails if the rest of the body is too long.
MUST_USE status exchange_discount_images(exchange *self, size_t size_bytes);

// For the metrics.
void exchange_set_model(exchange *self, byte_string name);

// ---- Work on the client's behalf

// Starts a call, which is cancelled if the client leaves and paused while it falls behind. `on_end`
// must call `exchange_forget` with it.
MUST_USE status exchange_call(exchange *self, call_options options, call **out);
void exchange_forget(exchange *self, const call *ended);

// Cancels the calls, and fails any more.
void exchange_cancel(exchange *self, status reason);

// Runs `work` on a thread pool, and then `done` on the loop. `size_bytes` is the size of its input,
// which decides whether it counts as a quick or a slow task.
void exchange_offload(exchange *self, size_t size_bytes, loop_task *work, loop_task *done,
                      void *context);

// Charges memory to the request until it ends. Past a limit, the exchange is cancelled.
void exchange_charge(exchange *self, size_t size_bytes);

// ---- The response. Each function empties the `byte_array` that it is given.

// Before a stream has begun.
void exchange_fail(exchange *self, status reason);
void exchange_answer(exchange *self, byte_array *body);

// The first call that has any bytes begins a stream of server-sent events.
void exchange_send(exchange *self, byte_array *events);
bool exchange_is_streaming(const exchange *self);

// `result` is for the metrics: the events have told the client.
void exchange_end_stream(exchange *self, status_code result);
