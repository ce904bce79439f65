// Tokenize and Detokenize. Each replies but does not finish its call, and may take long.
#pragma once

#include "image/processor.h"
#include "rpc/inference.h"
#include "text/language.h"

MUST_USE status answer_tokenize(const language *lang, const image_processor *images,
                                call *incoming);
MUST_USE status answer_detokenize(const language *lang, call *incoming);

// What a token stands for, or a control token's name. It borrows from the tokenizer.
byte_string token_text(const tokenizer *vocabulary, int32_t token);
