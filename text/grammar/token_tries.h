// A model's tokens, arranged to find those that a state of a grammar allows.
//
// Most tokens are plain text, and most of a reply is strings that take any plain text. So tokens
// are cut into slices: the plain ones by their length, and then all others. A state that takes any
// plain text of a slice's length gets that slice whole, and only the other slices are searched.
// Nothing here changes once it is made.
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
  int characters;  // its tokens are plain, and start at most this many. UNBOUNDED for the others.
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

// One character of plain text: none that a JSON string must escape, that "." leaves out, or with
// which the markers of a reply start.
expr expr_plain_character(expr_pool *pool);

static inline void allow_token(uint32_t *mask, int32_t token) {
  mask[token / 32] |= 1U << token % 32;
}
