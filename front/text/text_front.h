// The layer between the sessions and an engine that knows only tokens.
//
// It answers Tokenize and Detokenize, on threads of its own, and turns the tokens of Decode's
// replies into text. Create and destroy it from a thread other than the loop.
#pragma once

#include "image/processor.h"
#include "rpc/inference.h"
#include "text/language.h"

// The language and the processor must outlive the layer. With no language, as in a bare worker,
// replies have no text, and calls that need a tokenizer are refused.
service *text_front_create(const language *lang, const image_processor *images, service *below);

// Once its callers have seen every call end, and before the layer below.
void text_front_destroy(service *base);
