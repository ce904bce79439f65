#include "text/tokenizer/tiktoken_files.h"

#include <stdio.h>

#include "base/byte_order_mark.h"
#include "text/base64.h"
#include "text/tokenizer/byte_tokens.h"
#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/scored_merges.h"

enum { KIMI_ADDED_TOKENS = 256, TEKKEN_SPECIAL_LIMIT = 1 << 16 };

// Ranks must count up from 0. Returns false if this rank is out of order, or its token is not
// base64 or is a duplicate.
static bool add_ranked(json_t *vocabulary, span base64, json_int_t rank, json_int_t first_id) {
  byte_array bytes = {0}, letters = {0};
  bool is_new =
      rank == (json_int_t)json_object_size(vocabulary) && append_base64_bytes(&bytes, base64);
  append_byte_letters(&letters, span_of(&bytes));
  is_new = is_new && !json_object_getn(vocabulary, letters.items, letters.count);
  if (is_new)
    json_object_setn_new(vocabulary, letters.items, letters.count, json_integer(first_id + rank));
  free(bytes.items);
  free(letters.items);
  return is_new;
}

// Takes ownership of `vocabulary`.
static json_t *tokenizer_of(json_t *vocabulary, const pre_tokenizer *kind) {
  json_t *root = json_pack("{s[] s{so so}}", "added_tokens", "model", "vocab", vocabulary, "merges",
                           merges_from_scores(vocabulary, NULL));
  put_byte_level_parts(root, kind, false);
  return root;
}

// Takes ownership of `content`.
static void add_special(json_t *root, json_t *content) {
  json_array_append_new(json_object_get(root, "added_tokens"),
                        json_pack("{so sb}", "content", content, "special", 1));
}

// Each line has a token's bytes in base64, a space and its rank.
static status read_ranks(span text, json_t *vocabulary) {
  char *copy = duplicate(text.bytes, text.size),
       *rest = copy + byte_order_mark_bytes(copy, text.size);
  bool sound = true;
  for (char *line; sound && (line = strsep(&rest, "\r\n"));) {
    char *space = strchr(line, ' ');
    sound = !*line || (space && add_ranked(vocabulary, (span){line, space - line},
                                           strtoll(space, NULL, 10), 0));
  }
  free(copy);
  if (sound && json_object_size(vocabulary)) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "tiktoken.model has no new token in base64 for rank %zu",
                 json_object_size(vocabulary));
}

status convert_tiktoken(span ranks, const json_t *config, json_t **out) {
  json_t *vocabulary = json_object();
  status result = read_ranks(ranks, vocabulary);
  *out = tokenizer_of(vocabulary, find_pre_tokenizer("kimi-k2"));
  size_t first = json_object_size(vocabulary);
  for (size_t id = first; id < first + KIMI_ADDED_TOKENS; id++) {
    char key[24];
    snprintf(key, sizeof key, "%zu", id);
    const json_t *listed = json_object_get(json_object_get(config, "added_tokens_decoder"), key);
    json_t *content = json_object_get(listed, "content");
    add_special(*out, content ? json_incref(content) : json_sprintf("<|reserved_token_%zu|>", id));
  }
  return result;
}

// The text of a special token. Files up to version 7 may list none, and then use `unlisted`.
static json_t *tekken_special(const json_t *file, json_int_t id) {
  static const char *const unlisted[] = {"<unk>",
                                         "<s>",
                                         "</s>",
                                         "[INST]",
                                         "[/INST]",
                                         "[AVAILABLE_TOOLS]",
                                         "[/AVAILABLE_TOOLS]",
                                         "[TOOL_RESULTS]",
                                         "[/TOOL_RESULTS]",
                                         "[TOOL_CALLS]",
                                         "[IMG]",
                                         "<pad>",
                                         "[IMG_BREAK]",
                                         "[IMG_END]",
                                         "[PREFIX]",
                                         "[MIDDLE]",
                                         "[SUFFIX]",
                                         "[SYSTEM_PROMPT]",
                                         "[/SYSTEM_PROMPT]",
                                         "[TOOL_CONTENT]"};
  const json_t *listed = json_object_get(file, "special_tokens");
  json_t *text = json_object_get(json_array_get(listed, id), "token_str");
  if (json_is_string(text)) return json_incref(text);
  if (!json_is_array(listed) && id < (json_int_t)COUNT_OF(unlisted))
    return json_string(unlisted[id]);
  return json_sprintf("<SPECIAL_%d>", (int)id);
}

// The special tokens take the first ids, and the file has more ranks than the model uses.
status convert_tekken(const json_t *file, json_t **out) {
  const json_t *config = json_object_get(file, "config"), *ranked = json_object_get(file, "vocab");
  json_int_t size = json_integer_value(json_object_get(config, "default_vocab_size"));
  json_int_t specials = json_integer_value(json_object_get(config, "default_num_special_tokens"));
  pre_tokenizer kind = {.splits = {text_field(config, "pattern").bytes}, .ignores_merges = true};
  bool sound = *kind.splits[0] && specials > 0 && specials <= TEKKEN_SPECIAL_LIMIT;
  json_t *vocabulary = json_object();
  for (json_int_t i = 0; sound && specials + i < size; i++) {
    const json_t *token = json_array_get(ranked, i);
    sound = add_ranked(vocabulary, text_field(token, "token_bytes"),
                       json_integer_value(json_object_get(token, "rank")), specials);
  }
  *out = tokenizer_of(vocabulary, &kind);
  for (json_int_t id = 0; sound && id < specials; id++) {
    json_t *text = tekken_special(file, id);
    json_object_set_new(vocabulary, json_string_value(text), json_integer(id));
    add_special(*out, text);
  }
  if (sound && (json_int_t)json_object_size(vocabulary) == size) return ok();
  return failure(STATUS_INVALID_ARGUMENT,
                 "tekken.json lacks its config's pattern or sizes, or as many different tokens");
}
