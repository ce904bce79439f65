// An engine that does nothing by itself: the test takes its calls and answers them, and so plays
// the engine's thread.
#pragma once

#include "rpc/inference.h"

typedef struct fake_engine fake_engine;

// On a loop of its own, which `fake_engine_destroy` ends too.
fake_engine *fake_engine_create(void);
void fake_engine_destroy(fake_engine *self);

service *fake_engine_service(fake_engine *self);

// The next call is refused with RESOURCE_EXHAUSTED.
void fake_engine_refuse_next(fake_engine *self);

// Waits for the next call, which the test must finish.
call *fake_engine_take(fake_engine *self);

// Each waits until `changed` has brought the call to that state.
void fake_engine_await_room(fake_engine *self, call *taken);
void fake_engine_finish_cancelled(fake_engine *self, call *taken);

// A list of tokens, as two arguments.
#define IDS(...) (const int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t)

// Every reply says that this many tokens were cached.
enum { FAKE_CACHED_TOKENS = 1 };

// Sends one Decode reply, in which token t has the log-probability -t.
void fake_send(call *taken, const int32_t *ids, size_t count);

// Sends a last one, with FINISH_REASON_LENGTH, and finishes the call.
void fake_send_last(call *taken, const int32_t *ids, size_t count);
