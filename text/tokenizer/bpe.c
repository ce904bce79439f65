#include "text/tokenizer/bpe.h"

#include <stdio.h>

#include "base/map.h"

// Characters below this, which include GPT-2's byte alphabet, are looked up without hashing.
enum { COMMON_CHARACTERS = 0x180 };

typedef struct {
  int32_t first_character, last_character;
} token_edges;

struct bpe {
  byte_array texts;    // holds the keys of `ids`
  token_edges *edges;  // by id
  map ids;             // from a token's text to its place in `edges`
  pair_map ranks;      // from two ids to the rank of their merge
  int32_t *merged;     // by rank
  pair_map seams;      // the pairs of characters between which some merge joins two tokens
  int32_t character_ids[COMMON_CHARACTERS];
  int32_t byte_ids[256];  // NONE without byte fallback
  int32_t unknown_id;
  bool fuse_unknown, ignore_merges;
};

int32_t bpe_find(const bpe *model, span text) {
  const token_edges *found = map_get(&model->ids, text.bytes, text.size);
  return found ? (int32_t)(found - model->edges) : NONE;
}

static void add_tokens(bpe *model, const bpe_spec *spec) {
  for (size_t id = 0; id < spec->tokens.count; id++) {
    append_span(&model->texts, spec->tokens.items[id]);
  }
  model->edges = NEW_ARRAY(token_edges, spec->tokens.count);
  const char *key = model->texts.items;
  for (size_t id = 0; id < spec->tokens.count; id++) {
    span text = spec->tokens.items[id];
    if (!text.size) continue;
    model->edges[id] = (token_edges){code_point_of(character_at(text, 0)),
                                     code_point_of(character_before(text, text.size))};
    map_put(&model->ids, key, text.size, &model->edges[id]);
    key += text.size;
  }
}

static void index_characters(bpe *model, bool byte_fallback) {
  byte_array character = {0};
  for (int32_t code_point = 0; code_point < COMMON_CHARACTERS; code_point++) {
    character.count = 0;
    append_code_point(&character, code_point);
    model->character_ids[code_point] = bpe_find(model, span_of(&character));
  }
  free(character.items);
  for (int byte = 0; byte < 256; byte++) {
    char name[sizeof "<0x00>"];
    span token = {name, snprintf(name, sizeof name, "<0x%02X>", byte)};
    model->byte_ids[byte] = byte_fallback ? bpe_find(model, token) : NONE;
  }
}

static status require_token(const bpe *model, span text, int32_t *out_id) {
  *out_id = bpe_find(model, text);
  if (*out_id != NONE) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "\"%.*s\" is not in the vocabulary", SPAN_FORMAT(text));
}

static status add_merge(bpe *model, merge_spec merge, int32_t rank, byte_array *joined) {
  joined->count = 0;
  append_span(joined, merge.left);
  append_span(joined, merge.right);
  int32_t left, right;
  TRY(require_token(model, merge.left, &left));
  TRY(require_token(model, merge.right, &right));
  pair_map_put(&model->ranks, left, right, rank);
  pair_map_put(&model->seams, model->edges[left].last_character,
               model->edges[right].first_character, true);
  return require_token(model, span_of(joined), &model->merged[rank]);
}

static status add_merges(bpe *model, const bpe_spec *spec) {
  pair_map_init(&model->ranks, spec->merges.count);
  pair_map_init(&model->seams, spec->merges.count);
  model->merged = NEW_ARRAY(int32_t, spec->merges.count);
  byte_array joined = {0};
  status result = ok();
  size_t rank = 0;
  for (; rank < spec->merges.count; rank++) {
    result = add_merge(model, spec->merges.items[rank], (int32_t)rank, &joined);
    if (result.code != STATUS_OK) break;
  }
  free(joined.items);
  return with_context(result, "merge %zu", rank);
}

status bpe_create(const bpe_spec *spec, bpe **out_model) {
  bpe *model = *out_model = NEW(bpe);
  model->fuse_unknown = spec->fuse_unknown;
  model->ignore_merges = spec->ignore_merges;
  model->unknown_id = NONE;
  add_tokens(model, spec);
  index_characters(model, spec->byte_fallback);
  if (spec->unknown_token.size) {
    TRY(with_context(require_token(model, spec->unknown_token, &model->unknown_id),
                     "the unknown token"));
  }
  return add_merges(model, spec);
}

void bpe_destroy(bpe *model) {
  if (!model) return;
  free(model->texts.items);
  free(model->edges);
  map_deinit(&model->ids);
  pair_map_deinit(&model->ranks);
  free(model->merged);
  pair_map_deinit(&model->seams);
  free(model);
}

// The heap holds each possible merge as rank << 32 | position, the least first.
static void heap_push(bpe_run *run, uint64_t key) {
  uint64_t *heap = run->heap.items;
  size_t at = run->heap.count++;
  for (; at && heap[(at - 1) / 2] > key; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = key;
}

static uint64_t heap_pop(bpe_run *run) {
  uint64_t *heap = run->heap.items;
  size_t count = --run->heap.count, at = 0;
  uint64_t least = heap[0], moved = heap[count];
  for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
    child += child + 1 < count && heap[child + 1] < heap[child];
    if (heap[child] >= moved) break;
    heap[at] = heap[child];
  }
  heap[at] = moved;
  return least;
}

// Queues the merge of the symbol at `at` with the next, if there is one.
static void offer_merge(bpe_run *run, int32_t at) {
  bpe_symbol *symbols = run->symbols.items, *left = &symbols[at];
  left->rank = left->next == NONE
                   ? NONE
                   : pair_map_get(&run->model->ranks, left->id, symbols[left->next].id);
  if (left->rank != NONE) heap_push(run, (uint64_t)left->rank << 32 | (uint32_t)at);
}

static void merge_with_next(bpe_run *run, int32_t at) {
  bpe_symbol *symbols = run->symbols.items, *left = &symbols[at], *right = &symbols[left->next];
  left->id = run->model->merged[left->rank];
  left->next = right->next;
  right->rank = NONE;
  if (left->next != NONE) symbols[left->next].previous = at;
  if (left->previous != NONE) offer_merge(run, left->previous);
  offer_merge(run, at);
}

// Merges the pending symbols and moves them to the output.
static void flush_symbols(bpe_run *run) {
  int32_t count = (int32_t)run->symbols.count;
  if (!count) return;
  bpe_symbol *symbols = run->symbols.items;
  symbols[count - 1].next = NONE;
  ARRAY_RESERVE(&run->heap, 2 * (size_t)count);  // a merge takes one entry and adds at most two
  for (int32_t at = 0; at < count; at++) offer_merge(run, at);
  while (run->heap.count) {
    uint64_t key = heap_pop(run);
    int32_t at = (int32_t)(uint32_t)key;
    bool is_current = symbols[at].rank == (int32_t)(key >> 32);
    if (is_current) merge_with_next(run, at);
  }
  for (int32_t at = 0; at != NONE; at = symbols[at].next) ARRAY_PUSH(run->tokens, symbols[at].id);
  run->symbols.count = 0;
}

// Where no merge can cross between two symbols, the earlier ones are finished first. That keeps
// the heap small even for Gemma and Llama 2, whose "word" is the whole text.
static void add_symbol(bpe_run *run, int32_t id) {
  const bpe *model = run->model;
  if (run->symbols.count) {
    int32_t before = model->edges[run->symbols.items[run->symbols.count - 1].id].last_character;
    if (pair_map_get(&model->seams, before, model->edges[id].first_character) == NONE) {
      flush_symbols(run);
    }
  }
  int32_t at = (int32_t)run->symbols.count;
  ARRAY_PUSH(&run->symbols, (bpe_symbol){.id = id, .previous = at - 1, .next = at + 1});
}

static bool add_as_bytes(bpe_run *run, span character) {
  const int32_t *ids = run->model->byte_ids;
  for (size_t i = 0; i < character.size; i++) {
    if (ids[(uint8_t)character.bytes[i]] == NONE) return false;
  }
  for (size_t i = 0; i < character.size; i++) add_symbol(run, ids[(uint8_t)character.bytes[i]]);
  return true;
}

static int32_t find_character(const bpe *model, span character) {
  int32_t code_point = code_point_of(character);
  return code_point < COMMON_CHARACTERS ? model->character_ids[code_point]
                                        : bpe_find(model, character);
}

static void add_characters(bpe_run *run, span word) {
  const bpe *model = run->model;
  bool owes_unknown = false;
  for (size_t at = 0; at < word.size;) {
    span character = character_at(word, at);
    at += character.size;
    int32_t id = find_character(model, character);
    if (id == NONE && add_as_bytes(run, character)) continue;
    if (owes_unknown && (id != NONE || !model->fuse_unknown)) add_symbol(run, model->unknown_id);
    owes_unknown = id == NONE && model->unknown_id != NONE;
    if (id != NONE) add_symbol(run, id);
  }
  if (owes_unknown) add_symbol(run, model->unknown_id);
}

void bpe_encode(bpe_run *run, span word) {
  int32_t whole = run->model->ignore_merges ? bpe_find(run->model, word) : NONE;
  if (whole != NONE) {
    ARRAY_PUSH(run->tokens, whole);
    return;
  }
  add_characters(run, word);
  flush_symbols(run);
}

void bpe_run_deinit(bpe_run *run) {
  free(run->symbols.items);
  free(run->heap.items);
}
