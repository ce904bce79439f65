// Which tokens may come next in a reply that must keep to a grammar, through xgrammar.
//
// Threads may share a compiler. A matcher serves one at a time, and may outlive its compiler.
#pragma once

#include "text/span.h"

typedef struct grammar_compiler grammar_compiler;
typedef struct grammar_matcher grammar_matcher;

// `tokens` is the text of each id of the model; one without text is never allowed. An end token is
// allowed once the grammar is complete.
MUST_USE status grammar_compiler_create(const span *tokens, int token_count,
                                        const int32_t *end_tokens, int end_token_count,
                                        grammar_compiler **out);

// Accepts NULL.
void grammar_compiler_destroy(grammar_compiler *self);

// `grammar` is a structural tag. A new one can take seconds; recent ones are remembered.
MUST_USE status grammar_matcher_create(grammar_compiler *compiler, span grammar,
                                       grammar_matcher **out);

// Accepts NULL.
void grammar_matcher_destroy(grammar_matcher *self);

// Moves past a token, which must not be an end token. INVALID_ARGUMENT if it is not allowed.
MUST_USE status grammar_accept(grammar_matcher *self, int32_t token);

// Sets bit t % 32 of word t / 32 to whether token t is allowed next.
MUST_USE status grammar_fill_mask(grammar_matcher *self, uint32_t *mask);
