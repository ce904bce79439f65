// Lists of scalars in which no value comes twice, as "uniqueItems" asks.
//
// No regular expression can say that. So the derivative by a list's comma is *unsettled*: it
// depends on the item before that comma. Whoever has the reply's text settles it, which gives a
// plain state whose next item excludes all that the list has held.
#pragma once

#include "text/grammar/expr.h"

// Whether strings between these quotation marks, or JSON's if empty, can be found in a reply.
bool is_known_quote(span quote);

// From `min` to `max` different values of `item`, with commas between, and `space` after each value
// and comma. It may not be part of an intersection or a difference.
expr expr_unique_items(expr_pool *pool, expr item, expr space, int32_t min, int32_t max);

// `reply` is all the text that led to `state`. The result may be EXPR_NOTHING, if no value is left.
expr expr_settle(expr_pool *pool, expr state, span reply);
