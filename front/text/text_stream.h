// One Decode call through the text front. It adds text and events to the replies, ends the call
// with the token that completes a stop string, and holds the reasoning to its budget. It lives on
// the loop and frees itself.
//
// At the thinking budget it cancels the call below, sends the tokens that close the reasoning as if
// the model had drawn them, and starts a new call that resumes after those. So no layer below knows
// of budgets.
#pragma once

#include "rpc/inference.h"
#include "text/language.h"

MUST_USE status text_stream_start(const language *lang, service *below, call *incoming);
