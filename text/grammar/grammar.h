// Which tokens may come next in a reply that must keep to a grammar.
//
// Threads may share a compiler. A matcher serves one thread at a time, and may outlive its
// compiler. Every call has a limit of work and memory, past which it is INVALID_ARGUMENT,
// or RESOURCE_EXHAUSTED if other grammars have taken the memory.
#pragma once

#include "text/span.h"

typedef struct grammar_compiler grammar_compiler;
typedef struct grammar_matcher grammar_matcher;

// Long work asks this about once a millisecond, on the thread that does it, and ends with CANCELLED
// once the answer is true. A zeroed one never cancels.
typedef struct {
  bool (*is_cancelled)(const void *context);
  const void *context;
} grammar_cancel;

// `tokens` is the text of each id of the model; one without text is never allowed. An end token is
// allowed once the grammar is complete.
MUST_USE status grammar_compiler_create(const span *tokens, int token_count,
                                        const int32_t *end_tokens, int end_token_count,
                                        grammar_compiler **out);

// Accepts NULL.
void grammar_compiler_destroy(grammar_compiler *self);

// text/grammar/grammar_reader.h gives the form of `grammar`. Recent ones are remembered. `cancel`
// serves this call and the matcher's later ones.
MUST_USE status grammar_compile(grammar_compiler *compiler, span grammar, grammar_cancel cancel,
                                grammar_matcher **out);

// Accepts NULL.
void grammar_matcher_destroy(grammar_matcher *self);

// Moves past a token, which must not be an end token. INVALID_ARGUMENT if it is not allowed, and
// the matcher stays where it was.
MUST_USE status grammar_accept(grammar_matcher *self, int32_t token);

// Takes back the last `count` accepted tokens. There must be that many.
void grammar_rollback(grammar_matcher *self, size_t count);

// Sets bit t % 32 of word t / 32 to whether token t is allowed next.
MUST_USE status grammar_fill_mask(grammar_matcher *self, uint32_t *mask);
