// One request and its response, as an endpoint sees them. All of it runs on the loop.
//
// An endpoint that is handed an exchange owes it exactly one ending, even if the client has gone:
// `exchange_fail`, `exchange_answer` or `exchange_end_stream`. After that the exchange is not its.
#pragma once

#include <jansson.h>

#include "rpc/call.h"
#include "text/span.h"

typedef struct exchange exchange;

// Starts a call on the client's behalf, which is cancelled if the client leaves and paused while it
// falls behind. `on_end` must call `exchange_forget` with it.
MUST_USE status exchange_call(exchange *self, call_options options, call **out);
void exchange_forget(exchange *self, const call *ended);

// Cancels the calls, and fails any more.
void exchange_cancel(exchange *self, status reason);

// The same as `exchange_call`, for a call that must be made whatever has happened.
MUST_USE status exchange_clean_up(exchange *self, call_options options);

// What follows the route's own part of the path.
const char *exchange_path_rest(const exchange *self);

// A response with an error's status, or in a stream, its last event.
void exchange_fail(exchange *self, status reason);

// `write` makes the body, off the loop.
typedef void body_writer(void *context, byte_array *body);
void exchange_answer(exchange *self, body_writer *write, void *context);

// Takes `value`. Any thread may call it.
void append_json(byte_array *out, json_t *value);

// Takes `event`. The first starts a stream of server-sent events.
void exchange_send(exchange *self, json_t *event);
void exchange_end_stream(exchange *self);
