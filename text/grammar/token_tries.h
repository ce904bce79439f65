// A model's tokens, arranged for computing masks.
//
// Most tokens are plain text (see `expr_plain_character`), and most of a reply is inside strings
// that accept any plain text. So the tokens are divided into slices, each with its own trie: the
// plain ones by length, and then all others. If a state accepts all plain text of a slice's length,
// that slice's mask is ORed in at once, and only the other tries are walked. It is immutable once
// built.
#pragma once

#include "text/grammar/expr.h"

enum { SLICE_COUNT = 5, LONGEST_PLAIN = 32 };

// Nodes are in preorder, so a node's subtree is the run that follows it.
typedef struct {
  uint32_t byte : 8, depth : 24;  // the first byte of a token has depth 0
  int32_t subtree_end;
  int32_t token;  // one that ends here, or -1
} trie_node;

typedef struct {
  int characters;  // the most in one of its plain tokens; UNBOUNDED in the slice of all others
  uint32_t *mask;
  ARRAY(trie_node) nodes;
} token_slice;

typedef struct {
  int token_count;
  size_t mask_bytes, longest_bytes;
  span *texts;     // empty for a token that is never allowed, and for an end token
  int32_t *twins;  // for each token, the next with the same text, or -1
  uint32_t *end_mask;
  token_slice slices[SLICE_COUNT];
  byte_array storage;
} token_tries;

void token_tries_init(token_tries *self, const span *tokens, int token_count,
                      const int32_t *end_tokens, int end_token_count);
void token_tries_deinit(token_tries *self);

// One character of plain text: any except those that a JSON string must escape, those that the
// regex "." does not match, and '<', with which a reply's markers start.
expr expr_plain_character(expr_pool *pool);

static inline void allow_token(uint32_t *mask, int32_t token) {
  mask[token / 32] |= 1U << token % 32;
}
