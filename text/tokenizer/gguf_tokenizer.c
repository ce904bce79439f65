#include "text/tokenizer/gguf_tokenizer.h"

#include <stdio.h>

#include "checkpoint/checkpoint.h"
#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/scored_merges.h"

#define KEY(name) "tokenizer.ggml." name

#define SUFFIX "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define REST(after_signs) "| ?[^\\s\\p{L}\\p{N}]+[" after_signs "]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define PLAIN_WORDS(digits) SUFFIX "|" LEAD "\\p{L}+|\\p{N}" digits REST("\\r\\n")
#define CASED_WORDS(suffix, digits)                                   \
  LEAD UPPER "*" LOWER "+" suffix "|" LEAD UPPER "+" LOWER "*" suffix \
             "|"                                                      \
             "\\p{N}" digits REST("\\r\\n/")

// GGUF gives only a name for all that comes before a byte-level model's merges.
typedef struct {
  const char *names;  // each between spaces
  const char *words;  // NULL: GPT-2's
  bool single_digits, composes, ignores_merges, adds_bos;
} pre_tokenizer;

static const pre_tokenizer pre_tokenizers[] = {
    {.names = " gpt-2 "},
    {" smollm refact starcoder ", .single_digits = true},
    {" llama3 llama-v3 llama-bpe ", PLAIN_WORDS("{1,3}"), .ignores_merges = true, .adds_bos = true},
    {" dbrx smaug-bpe ", .words = PLAIN_WORDS("{1,3}")},
    {" qwen2 deepseek-r1-qwen ", PLAIN_WORDS(""), .composes = true},
    {" gpt-4o ", CASED_WORDS(SUFFIX "?", "{1,3}"), .ignores_merges = true},
    {" tekken ", CASED_WORDS("", ""), .ignores_merges = true, .adds_bos = true},
};

typedef struct {
  const json_t *keys;
  json_t *root, *model;
  bool adds_bos;  // where the file does not say
} converter;

static const pre_tokenizer *find_pre_tokenizer(const char *name) {
  char spaced[64];
  snprintf(spaced, sizeof spaced, " %.60s ", name);
  for (size_t i = 0; i < COUNT_OF(pre_tokenizers); i++) {
    if (strstr(pre_tokenizers[i].names, spaced)) return &pre_tokenizers[i];
  }
  return NULL;
}

static status copy_merges(converter *self) {
  if (!json_object_set(self->model, "merges", json_object_get(self->keys, KEY("merges")))) {
    return ok();
  }
  return failure(STATUS_INVALID_ARGUMENT, KEY("merges") " is missing");
}

static json_t *byte_level_stages(const pre_tokenizer *kind) {
  json_t *stages = json_array();
  if (kind->single_digits) {
    json_array_append_new(stages, json_pack("{ss sb}", "type", "Digits", "individual_digits", 1));
  }
  if (kind->words) {
    json_array_append_new(stages, json_pack("{ss s{ss} ss}", "type", "Split", "pattern", "Regex",
                                            kind->words, "behavior", "Isolated"));
  }
  json_array_append_new(stages, json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space", 0,
                                          "use_regex", !kind->words));
  return json_pack("{ss so}", "type", "Sequence", "pretokenizers", stages);
}

static status convert_byte_level(converter *self) {
  const pre_tokenizer *kind = find_pre_tokenizer(text_field(self->keys, KEY("pre")).bytes);
  if (!kind) return unsupported_field(self->keys, KEY("pre"));
  self->adds_bos = kind->adds_bos;
  if (kind->composes)
    json_object_set_new(self->root, "normalizer", json_pack("{ss}", "type", "NFC"));
  json_object_set_new(self->root, "pre_tokenizer", byte_level_stages(kind));
  json_object_set_new(self->root, "decoder", json_pack("{ss}", "type", "ByteLevel"));
  json_object_set_new(self->model, "ignore_merges", json_boolean(kind->ignores_merges));
  return copy_merges(self);
}

// SentencePiece's way with spaces and with characters that have no token.
static void mark_spaces(converter *self, bool usually_prefixed) {
  bool prefixed = flag_field(self->keys, KEY("add_space_prefix"), usually_prefixed);
  json_t *spaces = json_pack("{ss ss ss sb}", "type", "Metaspace", "replacement", "▁",
                             "prepend_scheme", prefixed ? "first" : "never", "split", 0);
  json_object_set_new(self->root, "pre_tokenizer", spaces);
  json_object_set_new(
      self->root, "decoder",
      json_pack("{ss s[O{ss}]}", "type", "Sequence", "decoders", spaces, "type", "ByteFallback"));
  json_object_update_new(self->model,
                         json_pack("{sb sb sO*}", "byte_fallback", 1, "fuse_unk", 1, "unk_token",
                                   gguf_token_for(self->keys, "unknown")));
  self->adds_bos = true;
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

static json_t *post_processor(const converter *self) {
  const json_t *keys = self->keys;
  return json_pack(
      "{ss s[{s{ss}} {s{}} {s{ss}}] s{so so}}", "type", "TemplateProcessing", "single",
      "SpecialToken", "id", "bos", "Sequence", "SpecialToken", "id", "eos", "special_tokens", "bos",
      ids_if(flag_field(keys, KEY("add_bos_token"), self->adds_bos), keys, KEY("bos_token_id")),
      "eos", ids_if(flag_field(keys, KEY("add_eos_token"), false), keys, KEY("eos_token_id")));
}

status gguf_tokenizer_json(const json_t *keys, json_t **out) {
  converter self = {.keys = keys, .model = json_object()};
  self.root = json_pack("{so}", "model", self.model);
  status result = convert_model(&self);
  if (result.code == STATUS_OK) {
    json_object_set_new(self.root, "post_processor", post_processor(&self));
    *out = self.root;
  } else {
    json_decref(self.root);
  }
  return result;
}

json_t *gguf_token_for(const json_t *keys, const char *role) {
  char key[64];
  snprintf(key, sizeof key, KEY("%s_token_id"), role);
  const json_t *id = json_object_get(keys, key);
  if (!json_is_integer(id)) return NULL;
  return json_array_get(json_object_get(keys, KEY("tokens")), (size_t)json_integer_value(id));
}
