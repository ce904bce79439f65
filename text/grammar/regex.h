// Regular expressions as JSON Schema has them: ECMA-262's, over characters.
//
// Back-references, lookbehind and flags are refused.
#pragma once

#include "text/grammar/characters.h"

typedef enum { REGEX_WHOLE, REGEX_ANYWHERE } regex_scope;

// The texts that `pattern`, which is UTF-8, matches. An error in the pattern is returned, and does
// not set the pool's fault.
MUST_USE status regex_compile(expr_pool *pool, span pattern, regex_scope scope, spelling how,
                              expr *out);

// For a pattern that is known to be valid. Any fault becomes the pool's.
expr expr_regex(expr_pool *pool, span pattern, regex_scope scope, spelling how);
