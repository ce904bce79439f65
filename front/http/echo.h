// A prompt as if it had been generated: its text and, if they are asked for, its tokens' scores.
#pragma once

#include "front/http/exchange.h"
#include "rpc/inference.h"

// Takes `echoed`, which is NULL after a failure. Its first token's scores are NaN.
typedef void echo_callback(void *context, decode_reply *echoed, const status *result);

// `request` and `prompt` must last until `done`, which may run before this returns.
void echo_start(exchange *client, const decode_request *request, Sheaf__V1__Prompt *prompt,
                echo_callback *done, void *context);
