// A status as OpenAI's and Anthropic's APIs report it.
#pragma once

#include "text/span.h"

// {"error": {"message", "type", "param", "code"}}
void write_openai_error(byte_array *out, const status *reason);

// {"type": "error", "error": {"type", "message"}}
void write_anthropic_error(byte_array *out, const status *reason);

// This error also gets the code that makes Anthropic's clients resend the whole conversation.
#define THREAD_REFUSAL "Sheaf stores no threads: send the whole conversation each time"

// The same status, with a message that is UTF-8.
status printable(const status *reason);
