// Answers a Tokenize call that holds a chat. It may take long, so not on the loop.
#pragma once

#include "image/processor.h"
#include "rpc/inference.h"
#include "text/language.h"

// Replies with the chat's tokens and the format of its reply, but does not finish the call.
MUST_USE status tokenize_chat(const language *lang, const image_processor *processor,
                              call *incoming);
