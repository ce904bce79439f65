// Lists of scalars in which no value comes twice, for "uniqueItems".
//
// No regular expression can say that. So the state after a list's comma is left *unsettled*: a
// placeholder that depends on the item before the comma. `expr_settle` reads that item from the
// reply's text, and returns an ordinary state whose next item excludes all earlier ones.
#pragma once

#include "text/grammar/expr.h"

// Whether `expr_settle` can find where a string starts, given this quotation mark. An empty one
// means JSON's.
bool is_known_quote(span quote);

// From `min` to `max` different values of `item`, with commas between, and `space` after each value
// and comma. It may not be part of an intersection or a difference.
expr expr_unique_items(expr_pool *pool, expr item, expr space, int32_t min, int32_t max);

// `reply` is all the text that led to `state`. The result may be EXPR_NOTHING, if no value is left.
expr expr_settle(expr_pool *pool, expr state, span reply);
