// Prints the reply to a chat as it streams: reasoning and speed to standard error, the rest to
// standard output. Ctrl-C ends the reply and keeps what there is of it.
#pragma once

#include "rpc/inference.h"
#include "text/span.h"

// Appends the reply's text to `text`.
MUST_USE status show_reply(service *callee, const decode_request *request, byte_array *text);
