#include "text/tokenizer/added_tokens.h"

#include "base/numbers.h"

static void build_trie(added_tokens *set, size_t total_bytes) {
  pair_map_init(&set->children, total_bytes);
  set->endings = NEW_ARRAY(int32_t, total_bytes + 1);
  int32_t node_count = 1;
  for (size_t index = 0; index < set->tokens.count; index++) {
    span text = set->tokens.items[index].spec.text;
    if (!text.size) continue;
    int32_t node = 0;
    for (size_t i = 0; i < text.size; i++) {
      uint8_t byte = text.bytes[i];
      if (pair_map_get(&set->children, node, byte) == NONE) {
        set->endings[node_count] = NONE;
        pair_map_put(&set->children, node, byte, node_count++);
      }
      node = pair_map_get(&set->children, node, byte);
    }
    set->endings[node] = (int32_t)index;
    set->first_bytes[(uint8_t)text.bytes[0]] = true;
  }
}

status added_tokens_init(added_tokens *set) {
  size_t total_bytes = 0;
  for (size_t i = 0; i < set->tokens.count; i++) {
    const added_token *token = &set->tokens.items[i];
    if (token->spec.text.size > MAX_ADDED_TOKEN_BYTES) {
      return failure(STATUS_INVALID_ARGUMENT, "added token %d is longer than %d bytes", token->id,
                     MAX_ADDED_TOKEN_BYTES);
    }
    total_bytes += token->spec.text.size;
  }
  build_trie(set, total_bytes);
  span word = SPAN("[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\p{Join_Control}]");
  TRY(pattern_create((pattern_spec){word, .is_regex = true}, &set->word_character));
  return pattern_create((pattern_spec){SPAN("\\s"), .is_regex = true}, &set->white_space);
}

void added_tokens_deinit(added_tokens *set) {
  free(set->tokens.items);
  pair_map_deinit(&set->children);
  free(set->endings);
  pattern_destroy(set->word_character);
  pattern_destroy(set->white_space);
}

// The first token at or after `from`, or NULL.
static const added_token *find_token(const added_tokens *set, span text, size_t from, match *out) {
  for (size_t start = from; start < text.size; start++) {
    if (!set->first_bytes[(uint8_t)text.bytes[start]]) continue;
    const added_token *longest = NULL;
    int32_t node = 0;
    for (size_t at = start; at < text.size; at++) {
      node = pair_map_get(&set->children, node, (uint8_t)text.bytes[at]);
      if (node == NONE) break;
      if (set->endings[node] == NONE) continue;
      longest = &set->tokens.items[set->endings[node]];
      *out = (match){start, at + 1};
    }
    if (longest) return longest;
  }
  return NULL;
}

static bool is_in(const pattern *class, const added_tokens_run *run, span character) {
  match found;
  return pattern_find(class, run->search, character, 0, &found);
}

static bool touches_word(const added_tokens_run *run, span text, match found) {
  const pattern *word = run->set->word_character;
  return (found.start > 0 && is_in(word, run, character_before(text, found.start))) ||
         (found.end < text.size && is_in(word, run, character_at(text, found.end)));
}

static size_t skip_space_before(const added_tokens_run *run, span text, size_t at, size_t limit) {
  while (at > limit && is_in(run->set->white_space, run, character_before(text, at))) {
    at -= character_before(text, at).size;
  }
  return at;
}

static size_t skip_space_after(const added_tokens_run *run, span text, size_t at) {
  while (at < text.size && is_in(run->set->white_space, run, character_at(text, at))) {
    at += character_at(text, at).size;
  }
  return at;
}

static bool is_wanted(const added_tokens_run *run, const added_token *token, match found) {
  if (token->spec.special && !run->parse_special) return false;
  if (!token->is_control) return true;
  if (run->foreign) return !memchr(run->foreign + found.start, true, found.end - found.start);
  return !run->finds_no_controls && !token->only_guarded;
}

void added_tokens_feed(const added_tokens_run *run, piece whole) {
  span text = whole.text;
  size_t done = 0;
  match found = {0};
  for (const added_token *token; (token = find_token(run->set, text, found.end, &found));) {
    if (!is_wanted(run, token, found)) continue;
    if (token->spec.single_word && touches_word(run, text, found)) continue;
    size_t start = found.start;
    if (token->spec.strip_left) start = skip_space_before(run, text, start, done);
    if (done < start) run->sink(run->context, piece_slice(whole, done, start));
    ARRAY_PUSH(run->tokens, token->id);
    done = token->spec.strip_right ? skip_space_after(run, text, MAX(done, found.end)) : found.end;
  }
  if (done < text.size) run->sink(run->context, piece_slice(whole, done, text.size));
}
