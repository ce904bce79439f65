#include "text/grammar/token_tries.h"

#include "base/numbers.h"
#include "text/grammar/regex.h"

typedef struct {
  span text;  // first, for `compare_texts`
  int32_t id;
} sorted_token;

expr expr_plain_character(expr_pool *pool) {
  return expr_regex(pool, SPAN("[^\\0-\\x1f\"\\\\<\\u2028\\u2029]"), REGEX_WHOLE, SPELLING_RAW);
}

// The length in characters, counting one that is cut short, or UNBOUNDED if the text is not plain.
static int plain_length(expr_pool *pool, expr plain_text, span text) {
  pool_begin(pool, (grammar_cancel){0}, SIZE_MAX);
  return expr_after(pool, plain_text, text) ? (int)character_count(text) : UNBOUNDED;
}

static void build_trie(token_tries *self, token_slice *slice, sorted_token *tokens, size_t count) {
  qsort(tokens, count, sizeof *tokens, compare_texts);
  size_t *path = NEW_ARRAY(size_t, self->longest_bytes), depth = 0;
  for (size_t i = 0; i <= count; i++) {
    span text = i < count ? tokens[i].text : SPAN("");
    size_t shared = i ? common_prefix_size(tokens[i - 1].text, text) : 0;
    while (depth > shared)
      slice->nodes.items[path[--depth]].subtree_end = (int32_t)slice->nodes.count;
    for (; depth < text.size; depth++) {
      path[depth] = slice->nodes.count;
      ARRAY_PUSH(&slice->nodes, (trie_node){(uint8_t)text.bytes[depth], depth, .token = -1});
    }
    if (i == count) break;
    trie_node *last = &slice->nodes.items[slice->nodes.count - 1];
    self->twins[tokens[i].id] = last->token;
    last->token = tokens[i].id;
    allow_token(slice->mask, tokens[i].id);
  }
  free(path);
}

static void copy_texts(token_tries *self, const span *tokens) {
  size_t total_bytes = 0;
  for (int id = 0; id < self->token_count; id++) total_bytes += tokens[id].size;
  ARRAY_RESERVE(&self->storage, total_bytes);
  for (int id = 0; id < self->token_count; id++) {
    self->texts[id] = (span){self->storage.items + self->storage.count, tokens[id].size};
    append_span(&self->storage, tokens[id]);
    self->longest_bytes = MAX(self->longest_bytes, tokens[id].size);
  }
}

void token_tries_init(token_tries *self, const span *tokens, int token_count,
                      const int32_t *end_tokens, int end_token_count) {
  *self = (token_tries){
      .token_count = token_count,
      .mask_bytes = DIVIDE_UP(token_count, 32) * sizeof(uint32_t),
      .texts = NEW_ARRAY(span, token_count),
      .twins = NEW_ARRAY(int32_t, token_count),
      .slices = {{.characters = 4},
                 {.characters = 8},
                 {.characters = 16},
                 {.characters = LONGEST_PLAIN},
                 {.characters = UNBOUNDED}},
  };
  copy_texts(self, tokens);
  self->end_mask = allocate(self->mask_bytes, 1);
  for (int i = 0; i < end_token_count; i++) {
    if (end_tokens[i] < 0 || end_tokens[i] >= token_count) continue;
    allow_token(self->end_mask, end_tokens[i]);
    self->texts[end_tokens[i]].size = 0;
  }
  expr_pool pool;
  pool_init(&pool);
  pool_begin(&pool, (grammar_cancel){0}, SIZE_MAX);
  expr plain_text = expr_star(&pool, expr_plain_character(&pool));
  ARRAY(sorted_token) sorted[SLICE_COUNT] = {0};
  for (int id = 0; id < token_count; id++) {
    if (!self->texts[id].size) continue;
    int length = plain_length(&pool, plain_text, self->texts[id]), at = 0;
    while (length > self->slices[at].characters) at++;
    ARRAY_PUSH(&sorted[at], (sorted_token){self->texts[id], id});
  }
  pool_deinit(&pool);
  for (int at = 0; at < SLICE_COUNT; at++) {
    self->slices[at].mask = allocate(self->mask_bytes, 1);
    if (sorted[at].count) build_trie(self, &self->slices[at], sorted[at].items, sorted[at].count);
    free(sorted[at].items);
  }
}

void token_tries_deinit(token_tries *self) {
  for (int at = 0; at < SLICE_COUNT; at++) {
    free(self->slices[at].mask);
    free(self->slices[at].nodes.items);
  }
  free(self->texts);
  free(self->twins);
  free(self->end_mask);
  free(self->storage.items);
}
