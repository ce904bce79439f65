// What the client commands share: their calls, and their JSON output.
#pragma once

#include <jansson.h>

#include "cli/settings.h"
#include "rpc/inference.h"

// Makes a call and waits for its one reply, which the caller frees.
MUST_USE status call_unary(service *callee, const method *which, const message *request,
                           message **reply);

status release_session(service *callee, byte_string session_id);

// Only the fields that an option gave are set, so the others keep the model's defaults.
Sheaf__V1__Sampling sampling_message(const settings *asked);

// These borrow the messages that they are given.
prefill_request prefill_message(const settings *asked, Sheaf__V1__Prompt *prompt);
decode_request decode_message(const settings *asked, Sheaf__V1__Prompt *prompt,
                              Sheaf__V1__Sampling *rules);

// A string, as in protobuf's JSON: many readers round a 64-bit number.
json_t *seed_json(uint64_t seed);

// Prints it on one line, and releases it.
void print_json(json_t *object);
