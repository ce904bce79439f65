// Sets of Unicode characters, and the bytes that spell them in a reply.
#pragma once

#include "text/grammar/expr.h"

enum { LAST_CODE_POINT = 0x10FFFF };

typedef struct {
  int32_t first, last;
} char_range;

// Its ranges may overlap, in any order.
typedef ARRAY(char_range) char_set;

typedef enum {
  SPELLING_RAW,   // UTF-8, without U+0001, which marks a control token
  SPELLING_JSON,  // as in a JSON string, with every escape
} spelling;

void char_set_invert(char_set *set);

// Adds a general category such as "L" or "Nd". False if there is none of that name.
bool char_set_add_category(char_set *set, span name);

// One character of the set.
expr expr_characters(expr_pool *pool, char_set *set, spelling how);
expr expr_any_character(expr_pool *pool, spelling how);

// Matches every spelling of a text, such as both é and \u00e9 in JSON.
expr expr_spellings(expr_pool *pool, span text, spelling how);

// Appends the spelling of a text that has the fewest escapes.
void append_spelled(byte_array *out, span text, spelling how);
