#include "text/tokenizer/overrides.h"

#include "text/tokenizer/json_fields.h"

// DeepSeek's distilled models name LlamaTokenizer for a byte-level vocabulary, and that class's
// parts would drop every space.
static bool parts_suit(const json_t *root, const json_t *overrides) {
  const json_t *byte_level = json_object_get(overrides, "byte_level");
  const json_t *vocabulary = json_object_get(json_object_get(root, "model"), "vocab");
  bool has_byte_tokens = json_object_get(vocabulary, "<0x0A>");
  if (!byte_level) return true;
  if (json_is_false(byte_level)) return has_byte_tokens;
  return !has_byte_tokens && json_object_get(vocabulary, "Ġ");
}

static void replace_parts(json_t *root, json_t *parts) {
  const char *key;
  json_t *part;
  json_object_foreach(parts, key, part) {
    if (strcmp(key, "model") == 0) {
      json_object_update(json_object_get(root, key), part);
    } else {
      json_object_set(root, key, part);
    }
  }
}

static void change_added_tokens(json_t *tokens, const json_t *changes) {
  json_t *by_content = json_object(), *token;
  size_t i;
  json_array_foreach(tokens, i, token) {
    span content = text_field(token, "content");
    json_object_setn(by_content, content.bytes, content.size, token);
  }
  json_array_foreach(changes, i, token) {
    span content = text_field(token, "content");
    json_t *known = json_object_getn(by_content, content.bytes, content.size);
    if (!known) {
      json_object_setn(by_content, content.bytes, content.size, token);
      json_array_append(tokens, token);
    } else if (!flag_field(token, "if_missing", false)) {
      json_object_update(known, token);
    }
  }
  json_decref(by_content);
}

void apply_overrides(json_t *root, const json_t *overrides) {
  if (parts_suit(root, overrides)) replace_parts(root, json_object_get(overrides, "parts"));
  if (!json_is_array(json_object_get(root, "added_tokens"))) {
    json_object_set_new(root, "added_tokens", json_array());
  }
  change_added_tokens(json_object_get(root, "added_tokens"),
                      json_object_get(overrides, "added_tokens"));
}
