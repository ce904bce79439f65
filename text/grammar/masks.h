// Finds the tokens that a state allows, by walking the token tries through a table of the DFA.
#pragma once

#include "text/grammar/token_tries.h"

enum { KEPT_MASKS = 64 };

typedef struct {
  expr state;
  int32_t next[UINT8_MAX + 1];  // a row for each byte: 0 if unknown, and -1 if it is not allowed
} dfa_row;

// The DFA's transition table and the most recent masks, for one pool. Starts zeroed, and counts
// against the pool's memory.
typedef struct {
  expr plain_character;
  ARRAY(dfa_row) rows;
  struct {
    expr state;
    uint32_t *mask;
  } kept[KEPT_MASKS];
  size_t next_kept;
  bool read_reply;  // the current mask depends on the reply's text, so it cannot be cached
} mask_cache;

void mask_cache_deinit(mask_cache *cache);

// `reply` is the text that led to `state`. Its spare capacity is used as scratch. Errors set the
// pool's fault.
void find_mask(expr_pool *pool, mask_cache *cache, const token_tries *tries, expr state,
               byte_array *reply, uint32_t *mask);
