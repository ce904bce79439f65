// Vocabularies in tiktoken's form, each as a whole tokenizer.json. They list tokens by rank, and no
// merges: of the neighbours that spell a token, those with the lowest rank join first.
#pragma once

#include "base/json.h"
#include "text/span.h"

// The class in Kimi's checkpoints that reads tiktoken.model.
#define KIMI_TOKENIZER_CLASS "TikTokenTokenizer"

// Kimi's tiktoken.model. `config` is tokenizer_config.json, which names the tokens after the ranks.
MUST_USE status convert_tiktoken(span ranks, const json_t *config, json_t **out);

// Mistral's tekken.json, parsed. Its first token is "<s>", and its end token "</s>".
MUST_USE status convert_tekken(const json_t *file, json_t **out);
