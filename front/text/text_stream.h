// One Decode call through the text front: it adds text to the replies, sorts a chat's into content,
// reasoning and tool calls, and ends the call with the token that completes a stop string. It lives
// on the loop and frees itself.
#pragma once

#include "rpc/inference.h"
#include "text/language.h"

MUST_USE status text_stream_start(const language *lang, service *below, call *incoming);
