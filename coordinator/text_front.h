// The layer between the sessions and an engine that knows only tokens.
//
// It answers Tokenize, on threads of its own, adds `text` to Decode's replies, and ends a Decode at
// a stop string. Create and destroy it from a thread other than the loop.
#pragma once

#include "rpc/inference.h"
#include "text/language.h"

// The language must outlive the layer. With NULL, as in a bare worker, replies have no text, and
// calls that need a tokenizer are refused.
service *text_front_create(const language *speech, service *below);

// Once its callers have seen every call end, and before the layer below.
void text_front_destroy(service *base);
