// The files that held a vocabulary before tokenizer.json, as a tokenizer.json. The tokenizer's
// class supplies its other parts.
#pragma once

#include "base/json.h"
#include "text/span.h"

// vocab.json and merges.txt.
MUST_USE status convert_vocabulary_and_merges(span vocabulary, span merges, json_t **out);

// SentencePiece's tokenizer.model, which must be of the BPE kind.
MUST_USE status convert_sentencepiece(span model, json_t **out);
