#include "text/tokenizer/gguf_tokenizer.h"

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_tokens.h"
#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/scored_merges.h"

#define KEY(name) "tokenizer.ggml." name

typedef struct {
  const json_t *keys;
  json_t *root, *model;
} converter;

static status copy_merges(converter *self) {
  if (!json_object_set(self->model, "merges", json_object_get(self->keys, KEY("merges")))) {
    return ok();
  }
  return failure(STATUS_INVALID_ARGUMENT, KEY("merges") " is missing");
}

static status convert_byte_level(converter *self) {
  const pre_tokenizer *kind = find_pre_tokenizer(text_field(self->keys, KEY("pre")).bytes);
  if (!kind) return unsupported_field(self->keys, KEY("pre"));
  put_byte_level_parts(self->root, kind, false);
  return copy_merges(self);
}

static void mark_spaces(converter *self, bool usually_prefixed) {
  bool prefixed = flag_field(self->keys, KEY("add_space_prefix"), usually_prefixed);
  put_metaspace_parts(self->root, prefixed ? "first" : "never");
  if (json_object_get(self->keys, KEY("unknown_token_id"))) {
    json_object_set(self->model, "unk_token", gguf_token_for(self->keys, "unknown"));
  }
}

static status convert_scored(converter *self, json_t *normal_tokens) {
  const json_t *scores = json_object_get(self->keys, KEY("scores"));
  if (json_array_size(scores) != json_array_size(json_object_get(self->keys, KEY("tokens")))) {
    return failure(STATUS_INVALID_ARGUMENT, KEY("scores") " must have one for each token");
  }
  mark_spaces(self, true);
  json_object_set_new(self->model, "merges", merges_from_scores(normal_tokens, scores));
  return ok();
}

// Every token goes in the vocabulary, which keeps the ids of the added ones.
static status list_tokens(converter *self, json_t *normal_tokens) {
  const json_t *types = json_object_get(self->keys, KEY("token_type"));
  json_t *vocabulary = json_object(), *added = json_array(), *token;
  json_object_set_new(self->model, "vocab", vocabulary);
  json_object_set_new(self->root, "added_tokens", added);
  size_t id;
  json_array_foreach(json_object_get(self->keys, KEY("tokens")), id, token) {
    span text = span_of_json(token);
    json_t *number = json_integer((json_int_t)id);
    if (json_object_setn_new(vocabulary, text.bytes, text.size, number)) {
      return failure(STATUS_INVALID_ARGUMENT, KEY("tokens") ": token %zu is not UTF-8", id);
    }
    json_int_t type = types ? json_integer_value(json_array_get(types, id)) : GGUF_TOKEN_NORMAL;
    if (type == GGUF_TOKEN_NORMAL && normal_tokens) {
      json_object_setn(normal_tokens, text.bytes, text.size, number);
    } else if (type >= GGUF_TOKEN_UNKNOWN && type <= GGUF_TOKEN_USER_DEFINED) {
      json_array_append_new(added, json_pack("{sO sb}", "content", token, "special",
                                             type != GGUF_TOKEN_USER_DEFINED));
    }
  }
  return ok();
}

static status convert_model(converter *self) {
  if (field_is(self->keys, KEY("model"), "llama")) {
    json_t *normal_tokens = json_object();
    status result = list_tokens(self, normal_tokens);
    if (result.code == STATUS_OK) result = convert_scored(self, normal_tokens);
    json_decref(normal_tokens);
    return result;
  }
  TRY(list_tokens(self, NULL));
  if (field_is(self->keys, KEY("model"), "gpt2")) return convert_byte_level(self);
  if (!field_is(self->keys, KEY("model"), "gemma4")) {
    return unsupported_field(self->keys, KEY("model"));
  }
  mark_spaces(self, false);
  return copy_merges(self);
}

static json_t *ids_if(bool wanted, const json_t *keys, const char *key) {
  return json_pack("{s[O*]}", "ids", wanted ? json_object_get(keys, key) : NULL);
}

static bool says_bos(const json_t *keys) {
  const pre_tokenizer *kind = find_pre_tokenizer(text_field(keys, KEY("pre")).bytes);
  return flag_field(keys, KEY("add_bos_token"),
                    !field_is(keys, KEY("model"), "gpt2") || (kind && kind->adds_bos));
}

static json_t *post_processor(const json_t *keys) {
  return json_pack(
      "{ss s[{s{ss}} {s{}} {s{ss}}] s{so so}}", "type", "TemplateProcessing", "single",
      "SpecialToken", "id", "bos", "Sequence", "SpecialToken", "id", "eos", "special_tokens", "bos",
      ids_if(says_bos(keys), keys, KEY("bos_token_id")), "eos",
      ids_if(flag_field(keys, KEY("add_eos_token"), false), keys, KEY("eos_token_id")));
}

status gguf_tokenizer_json(const json_t *keys, json_t **out) {
  converter self = {.keys = keys, .model = json_object()};
  self.root = json_pack("{so}", "model", self.model);
  status result = convert_model(&self);
  if (result.code == STATUS_OK) {
    json_object_set_new(self.root, "post_processor", post_processor(keys));
    *out = self.root;
  } else {
    json_decref(self.root);
  }
  return result;
}

json_t *gguf_token_for(const json_t *keys, const char *role) {
  return json_array_get(json_object_get(keys, KEY("tokens")), (size_t)gguf_token_id(keys, role));
}

json_t *gguf_first_token(const json_t *keys) {
  // Early Gemma 4 files set add_bos_token to false, but the model does not work without BOS.
  bool adds_bos = says_bos(keys) || field_is(keys, KEY("model"), "gemma4");
  return adds_bos ? gguf_token_for(keys, "bos") : NULL;
}

static status override_parts(const json_t *keys, json_t *parts) {
  const char *key = KEY("metaspace.prepend_scheme"), *scheme = text_field(keys, key).bytes;
  bool is_never = !*scheme || field_is(keys, key, "never");
  json_t *normalizers = json_array();
  json_object_set_new(parts, "normalizer",
                      json_pack("{ss so}", "type", "Sequence", "normalizers", normalizers));
  if (flag_field(keys, KEY("normalizer.nfc"), false)) {
    json_array_append_new(normalizers, json_pack("{ss}", "type", "NFC"));
  }
  if (field_is(keys, KEY("model"), "gpt2")) {
    if (!is_never) return unsupported_field(keys, key);
  } else if (field_is(keys, key, "first")) {
    put_metaspace_parts(parts, scheme);
  } else if (field_is(keys, KEY("model"), "gemma4")) {
    if (!is_never) return unsupported_field(keys, key);
    put_metaspace_parts(parts, "never");
  } else if (flag_field(keys, KEY("add_space_prefix"), true)) {
    // As SentencePiece does: before the text, even if it starts with a space, and after each
    // special token.
    json_array_append_new(normalizers, json_pack("{ss ss}", "type", "Prepend", "prepend", "▁"));
  }
  if (!json_array_size(normalizers)) json_object_del(parts, "normalizer");
  return ok();
}

// Phi-3's added tokens strip the white space after them. GGUF has no key for that, so this goes by
// the model's name.
static void override_phi3_tokens(const json_t *keys, json_t *changes) {
  const char *name = text_field(keys, "general.name").bytes;
  if (!strcasestr(name, "phi-3") && !strcasestr(name, "phi3")) return;
  const json_t *types = json_object_get(keys, KEY("token_type"));
  for (size_t id = 0; id < json_array_size(types); id++) {
    json_int_t type = json_integer_value(json_array_get(types, id));
    json_t *token = json_array_get(json_object_get(keys, KEY("tokens")), id);
    span text = span_of_json(token);
    if ((type != GGUF_TOKEN_CONTROL && type != GGUF_TOKEN_USER_DEFINED) ||
        spans_equal(text, SPAN("<unk>")) || spans_equal(text, SPAN("<s>")) ||
        spans_equal(text, SPAN("<|endoftext|>"))) {
      continue;
    }
    json_array_append_new(changes, json_pack("{sO sb}", "content", token, "rstrip", 1));
  }
}

// Converters often mark a fine-tune's end token as a normal token, where it should be special.
static void override_end_tokens(const json_t *keys, json_t *changes) {
  json_t *ids = gguf_end_tokens_by_text(keys);
  for (size_t i = 0; i < json_array_size(ids); i++) {
    size_t id = json_integer_value(json_array_get(ids, i));
    json_t *token = json_array_get(json_object_get(keys, KEY("tokens")), id);
    json_array_append_new(changes, json_pack("{sO sb}", "content", token, "special", 1));
  }
  json_decref(ids);
}

status gguf_tokenizer_overrides(const json_t *keys, json_t *overrides) {
  json_t *parts = json_object(), *changes = json_array();
  json_object_update_new(overrides, json_pack("{so so}", "parts", parts, "added_tokens", changes));
  json_object_set(overrides, "first_token", gguf_first_token(keys));
  override_end_tokens(keys, changes);
  override_phi3_tokens(keys, changes);
  return override_parts(keys, parts);
}
