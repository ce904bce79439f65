// The grammar engine for structured output: it computes the mask of tokens that may come next in a
// reply.
//
// Threads may share a compiler. A matcher serves one thread at a time, and may outlive its
// compiler. Every call has limits on its work and memory. Past them it returns INVALID_ARGUMENT, or
// RESOURCE_EXHAUSTED if other grammars have taken the memory.
#pragma once

#include "text/span.h"

typedef struct grammar_compiler grammar_compiler;
typedef struct grammar_matcher grammar_matcher;

// Long calls poll this about once a millisecond, on their own thread, and return CANCELLED once it
// is true. A zeroed one never cancels.
typedef struct {
  bool (*is_cancelled)(const void *context);
  const void *context;
} grammar_cancel;

// `tokens` has the text of each of the model's ids. A token without text is never allowed, except
// that end tokens are allowed wherever the reply may end.
MUST_USE status grammar_compiler_create(const span *tokens, int token_count,
                                        const int32_t *end_tokens, int end_token_count,
                                        grammar_compiler **out);

// Accepts NULL.
void grammar_compiler_destroy(grammar_compiler *self);

// text/grammar/grammar_reader.h gives the form of `grammar`. Recently compiled grammars are cached.
// `cancel` applies to this call and to all later calls on the matcher.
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
