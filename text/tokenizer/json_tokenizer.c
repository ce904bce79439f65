// Reads a tokenizer.json. Its "truncation" and "padding" are settings for training, and are
// ignored.
#include "text/tokenizer/json_components.h"
#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/overrides.h"
#include "text/tokenizer/tokenizer.h"

static status read_token(span text, const json_t *value, bpe_spec *spec) {
  int32_t id;
  TRY(read_token_id(value, &id));
  ARRAY_RESERVE(&spec->tokens, 1);
  while (spec->tokens.count <= (size_t)id) ARRAY_PUSH(&spec->tokens, (span){0});
  if (spec->tokens.items[id].bytes) {
    return failure(STATUS_INVALID_ARGUMENT, "another token has the id %d", id);
  }
  spec->tokens.items[id] = text;
  return ok();
}

static status read_vocabulary(json_t *vocabulary, bpe_spec *spec) {
  if (!json_object_size(vocabulary)) return failure(STATUS_INVALID_ARGUMENT, "it has no \"vocab\"");
  const char *text;
  size_t size;
  json_t *id;
  json_object_keylen_foreach(vocabulary, text, size, id) {
    TRY(with_context(read_token((span){text, size}, id, spec), "token \"%s\"", text));
  }
  return ok();
}

// A merge is spelled ["a", "b"] or "a b".
static bool read_merge(const json_t *item, merge_spec *out) {
  if (json_is_array(item)) {
    *out =
        (merge_spec){span_of_json(json_array_get(item, 0)), span_of_json(json_array_get(item, 1))};
    return json_array_size(item) == 2;
  }
  span text = span_of_json(item);
  const char *space = memchr(text.bytes, ' ', text.size);
  if (!space) return false;
  size_t at = space - text.bytes;
  *out = (merge_spec){span_slice(text, 0, at), span_slice(text, at + 1, text.size)};
  return true;
}

static status read_merges(const json_t *merges, bpe_spec *spec) {
  if (!json_is_array(merges)) return failure(STATUS_INVALID_ARGUMENT, "it has no \"merges\"");
  for (size_t i = 0; i < json_array_size(merges); i++) {
    merge_spec merge;
    if (!read_merge(json_array_get(merges, i), &merge)) {
      return failure(STATUS_INVALID_ARGUMENT, "merge %zu is not a pair of tokens", i);
    }
    ARRAY_PUSH(&spec->merges, merge);
  }
  return ok();
}

static status read_model(const json_t *model, bpe_spec *spec) {
  // Files as old as GPT-2's name no type.
  if (json_object_get(model, "type") && !field_is(model, "type", "BPE")) {
    return unsupported_field(model, "type");
  }
  static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
  for (size_t i = 0; i < COUNT_OF(affixes); i++) {
    if (text_field(model, affixes[i]).size) return unsupported_field(model, affixes[i]);
  }
  if (json_number_value(json_object_get(model, "dropout")) != 0) {
    return failure(STATUS_UNIMPLEMENTED, "dropout is not supported");
  }
  spec->unknown_token = text_field(model, "unk_token");
  spec->fuse_unknown = flag_field(model, "fuse_unk", false);
  spec->byte_fallback = flag_field(model, "byte_fallback", false);
  spec->ignore_merges = flag_field(model, "ignore_merges", false);
  TRY(read_vocabulary(json_object_get(model, "vocab"), spec));
  return read_merges(json_object_get(model, "merges"), spec);
}

// Like `tokenizers`, this numbers the tokens by their order and ignores the ids beside them.
static status read_added_tokens(const json_t *items, tokenizer_spec *spec) {
  for (size_t i = 0; i < json_array_size(items); i++) {
    const json_t *item = json_array_get(items, i);
    if (!json_is_string(json_object_get(item, "content"))) {
      return failure(STATUS_INVALID_ARGUMENT, "added_tokens: item %zu has no \"content\"", i);
    }
    added_token_spec token = {
        .text = text_field(item, "content"),
        .special = flag_field(item, "special", false),
        .normalized = flag_field(item, "normalized", false),
        .single_word = flag_field(item, "single_word", false),
        .strip_left = flag_field(item, "lstrip", false),
        .strip_right = flag_field(item, "rstrip", false),
    };
    ARRAY_PUSH(&spec->added_tokens, token);
  }
  return ok();
}

static status read_spec(const json_t *root, tokenizer_spec *spec) {
  TRY(with_context(read_model(json_object_get(root, "model"), &spec->bpe), "model"));
  TRY(read_added_tokens(json_object_get(root, "added_tokens"), spec));
  return read_components(root, spec);
}

static status create(json_t *root, const json_t *overrides, tokenizer **out_tokenizer) {
  apply_overrides(root, overrides);
  tokenizer_spec spec = {.first_token = text_field(overrides, "first_token"),
                         .last_token = text_field(overrides, "last_token")};
  status result = read_spec(root, &spec);
  if (result.code == STATUS_OK) result = tokenizer_create(&spec, out_tokenizer);
  tokenizer_spec_deinit(&spec);
  return result;
}

status tokenizer_from_json(span json, span overrides, tokenizer **out_tokenizer) {
  json_t *root, *changes = NULL;
  TRY(json_parse_object(json.bytes, json.size, &root));
  status result =
      overrides.size ? json_parse_object(overrides.bytes, overrides.size, &changes) : ok();
  if (result.code == STATUS_OK) result = create(root, changes, out_tokenizer);
  json_decref(changes);
  json_decref(root);
  return result;
}
