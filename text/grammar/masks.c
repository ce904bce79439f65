#include "text/grammar/masks.h"

#include "text/grammar/unique_items.h"

enum {
  KEPT_ROWS = 2048,         // with more rows, the table is cleared before the next mask
  PLAIN_STATE_LIMIT = 512,  // with more states, walking the tries is quicker
  WORTH_KEEPING = 1000,     // a mask that took fewer steps is as quick to compute as to copy
};

void mask_cache_deinit(mask_cache *cache) {
  free(cache->rows.items);
  for (size_t i = 0; i < KEPT_MASKS; i++) free(cache->kept[i].mask);
}

// ---- Whole slices

// Whether `state` accepts every spelling of `character`. Adds the new states that those lead to.
static bool takes_all(expr_pool *pool, expr state, expr character, uint32_t visit, expr_list *out) {
  if (character == EXPR_EMPTY) {
    if (node_of(pool, state)->visit != visit) ARRAY_PUSH(out, state);
    node_of(pool, state)->visit = visit;
    return true;
  }
  for (int byte = 0; byte <= UINT8_MAX; byte++) {
    expr_step wanted = expr_derive(pool, character, byte), taken = wanted;
    if (wanted.target) {
      taken = expr_derive(pool, state, byte);
      if (!taken.target || is_unsettled(pool, taken.target)) return false;
      if (!takes_all(pool, taken.target, wanted.target, visit, out)) return false;
    }
    byte = wanted.high < taken.high ? wanted.high : taken.high;
  }
  return true;
}

// A length in characters, at most LONGEST_PLAIN, up to which `state` accepts all plain text.
static int plain_reach(expr_pool *pool, expr plain_character, expr state) {
  uint32_t visit = node_of(pool, state)->visit = ++pool->visits;
  expr_list reached = {0};
  ARRAY_PUSH(&reached, state);
  int reach = 0;
  for (size_t at = 0; reach < LONGEST_PLAIN; reach++) {
    size_t end = reached.count;
    while (at < end && at < PLAIN_STATE_LIMIT &&
           takes_all(pool, reached.items[at], plain_character, visit, &reached)) {
      at++;
    }
    if (at < end) break;
  }
  free(reached.items);
  return reach;
}

// ---- Token by token

static int32_t row_of(expr_pool *pool, mask_cache *cache, expr state) {
  if (!node_of(pool, state)->row) {
    pool_borrow(pool, sizeof(dfa_row));
    node_of(pool, state)->row = (int32_t)cache->rows.count;
    ARRAY_PUSH(&cache->rows, (dfa_row){.state = state});
  }
  return node_of(pool, state)->row;
}

static void forget_rows(expr_pool *pool, mask_cache *cache) {
  for (size_t i = 1; i < cache->rows.count; i++) {
    node_of(pool, cache->rows.items[i].state)->row = 0;
    pool->borrowed_bytes -= sizeof(dfa_row);
  }
  free(cache->rows.items);
  memset(&cache->rows, 0, sizeof cache->rows);
  ARRAY_PUSH(&cache->rows, (dfa_row){0});
}

// Returns the row that the last byte of `text` leads to, or -1. The transition is stored unless it
// depends on earlier bytes, as under "uniqueItems".
static int32_t fill_row(expr_pool *pool, mask_cache *cache, int32_t row, span text) {
  expr_step step = expr_derive(pool, cache->rows.items[row].state, text.bytes[text.size - 1]);
  expr target = expr_settle(pool, step.target, text);
  if (!pool_ok(pool)) return -1;
  int32_t next = target ? row_of(pool, cache, target) : -1;
  cache->read_reply |= target != step.target;
  if (target != step.target) return next;
  for (int each = step.low; each <= step.high; each++) cache->rows.items[row].next[each] = next;
  return next;
}

// `path[0]` is the row to start from, and `reply` has room for a token. Returns how many nodes were
// visited.
static size_t walk(expr_pool *pool, mask_cache *cache, const token_tries *tries,
                   const token_slice *slice, int32_t *path, const byte_array *reply,
                   uint32_t *mask) {
  char *token_text = reply->items + reply->count;
  size_t visited = 0;
  for (size_t at = 0; at < slice->nodes.count; visited++) {
    trie_node node = slice->nodes.items[at];
    int32_t next = cache->rows.items[path[node.depth]].next[node.byte];
    token_text[node.depth] = (char)node.byte;
    if (!next) {
      next = fill_row(pool, cache, path[node.depth],
                      (span){reply->items, reply->count + node.depth + 1});
    }
    at = next < 0 ? (size_t)node.subtree_end : at + 1;
    if (next < 0) continue;
    path[node.depth + 1] = next;
    for (int32_t token = node.token; token >= 0; token = tries->twins[token])
      allow_token(mask, token);
  }
  return visited;
}

static void keep_mask(expr_pool *pool, mask_cache *cache, expr state, const uint32_t *mask,
                      size_t size_bytes) {
  size_t at = cache->next_kept++ % KEPT_MASKS;
  if (!cache->kept[at].mask) pool_borrow(pool, size_bytes);
  free(cache->kept[at].mask);
  cache->kept[at].mask = duplicate(mask, size_bytes);
  cache->kept[at].state = state;
}

void find_mask(expr_pool *pool, mask_cache *cache, const token_tries *tries, expr state,
               byte_array *reply, uint32_t *mask) {
  for (size_t i = 0; i < KEPT_MASKS && cache->kept[i].mask; i++) {
    if (cache->kept[i].state != state) continue;
    memcpy(mask, cache->kept[i].mask, tries->mask_bytes);
    return;
  }
  if (!cache->rows.count || cache->rows.count > KEPT_ROWS) forget_rows(pool, cache);
  if (is_nullable(pool, state)) {
    memcpy(mask, tries->end_mask, tries->mask_bytes);
  } else {
    memset(mask, 0, tries->mask_bytes);
  }
  int reach = plain_reach(pool, cache->plain_character, state);
  int32_t *path = NEW_ARRAY(int32_t, tries->longest_bytes + 1);
  path[0] = row_of(pool, cache, state);
  ARRAY_RESERVE(reply, tries->longest_bytes + 1);
  cache->read_reply = false;
  size_t visited = 0, words = tries->mask_bytes / sizeof *mask;
  for (const token_slice *slice = tries->slices; slice < tries->slices + SLICE_COUNT; slice++) {
    if (slice->characters > reach) {
      visited += walk(pool, cache, tries, slice, path, reply, mask);
      continue;
    }
#pragma omp simd
    for (size_t i = 0; i < words; i++) mask[i] |= slice->mask[i];
  }
  free(path);
  if (pool_ok(pool) && !cache->read_reply && visited + pool->work > WORTH_KEEPING) {
    keep_mask(pool, cache, state, mask, tries->mask_bytes);
  }
}
