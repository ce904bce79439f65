// SentencePiece lists no merges: any two tokens that spell a third may join, best score first.
#pragma once

#include "base/json.h"

// `tokens` is an object from text to id, and `scores` a list by id, or NULL if a lower id is
// better. Returns a list of pairs.
json_t *merges_from_scores(json_t *tokens, const json_t *scores);
