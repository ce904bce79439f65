// One Decode call through the text front: it adds text to the replies, and ends the call with the
// token that completes a stop string. It lives on the loop and frees itself.
#pragma once

#include "rpc/inference.h"
#include "text/tokenizer.h"

MUST_USE status text_stream_start(const tokenizer *vocabulary, service *below, call *incoming);
