#include "text/tokenizer/tokenizer_config.h"

#include <fnmatch.h>

#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/tokenizer_class.h"

typedef struct {
  const tokenizer_files *files;
  const tokenizer_class *class;
  json_t *named;    // the special tokens that have a name, in transformers' order
  json_t *unnamed;  // a list of the other special tokens
  json_t *changes;  // the overrides' "added_tokens"
} reader;

// A token is its text, or an object with its "content" and flags.
static json_t *content_of(json_t *token) {
  json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
  return json_is_string(content) ? content : NULL;
}

static json_t *added_token(json_t *token, bool special, bool if_missing) {
  return json_pack("{sO sb sb sb sb sb sb}", "content", content_of(token), "special", special,
                   "normalized", flag_field(token, "normalized", !special), "lstrip",
                   flag_field(token, "lstrip", false), "rstrip", flag_field(token, "rstrip", false),
                   "single_word", flag_field(token, "single_word", false), "if_missing",
                   if_missing);
}

static status refuse_unsupported(const json_t *config) {
  static const char *const keys[] = {
      "split_special_tokens", "fast_tokenizer_files",
      "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"};
  for (size_t i = 0; i < COUNT_OF(keys); i++) {
    const json_t *value = json_object_get(config, keys[i]);
    if (json_is_true(value) || json_array_size(value)) {
      return failure(STATUS_UNIMPLEMENTED, "%s is not supported", keys[i]);
    }
  }
  return ok();
}

static status take_special_tokens(reader *self, json_t *settings) {
  const char *key;
  json_t *token;
  json_object_foreach(settings, key, token) {
    if (fnmatch("*_token", key, 0) != 0) continue;
    if (content_of(token) || json_is_null(token)) {
      json_object_set(self->named, key, token);
    } else if (json_object_get(self->named, key)) {
      return failure(STATUS_INVALID_ARGUMENT, "%s must be a token's text", key);
    }
  }
  json_object_update(self->named, json_object_get(settings, "model_specific_special_tokens"));
  json_t *extra = json_object_get(settings, "extra_special_tokens");
  if (!extra) extra = json_object_get(settings, "additional_special_tokens");
  json_object_update(self->named, extra);  // if it is an object
  if (!json_array_size(self->unnamed)) json_array_extend(self->unnamed, extra);  // if it is a list
  return ok();
}

static json_t *find_named(const reader *self, const json_t *content) {
  const char *name;
  json_t *token;
  json_object_foreach(self->named, name, token) {
    if (json_equal(content_of(token), content)) return token;
  }
  return NULL;
}

static json_t *find_unnamed(const reader *self, const json_t *content) {
  size_t i;
  json_t *token;
  json_array_foreach(self->unnamed, i, token) {
    if (json_equal(content_of(token), content)) return token;
  }
  return NULL;
}

// An entry of added_tokens.json has no flags. transformers normalizes one that is not special, and
// also one that the tokenizer's config writes as an object, with a "__type".
static json_t *older_added_token(const reader *self, const char *text) {
  json_t *content = json_string(text), *special = find_named(self, content);
  if (!special) special = find_unnamed(self, content);
  json_t *token = added_token(content, special != NULL, true);
  if (json_object_get(special, "__type")) json_object_set_new(token, "normalized", json_true());
  json_decref(content);
  return token;
}

typedef struct {
  json_int_t id;
  json_t *change;
} numbered_token;

typedef ARRAY(numbered_token) numbered_tokens;

static int compare_ids(const void *first, const void *second) {
  const numbered_token *a = first, *b = second;
  return (a->id > b->id) - (a->id < b->id);
}

// As in transformers, the ids only order the tokens, and each new one takes the next free id.
static void add_in_order(reader *self, numbered_tokens *tokens) {
  if (tokens->count) qsort(tokens->items, tokens->count, sizeof(numbered_token), compare_ids);
  for (size_t i = 0; i < tokens->count; i++) {
    json_array_append_new(self->changes, tokens->items[i].change);
  }
  free(tokens->items);
}

static status read_decoder(const reader *self, json_t *decoder, numbered_tokens *out) {
  const char *id;
  json_t *token;
  json_object_foreach(decoder, id, token) {
    if (!json_is_object(token) || !content_of(token)) {
      return failure(STATUS_INVALID_ARGUMENT, "added_tokens_decoder: %s has no \"content\"", id);
    }
    bool special = flag_field(token, "special", false);
    json_t *change = added_token(token, special, false);
    // A named token that tokenizer.json lacks is special whatever its entry says.
    if (!special && find_named(self, content_of(token))) {
      json_object_update_new(change, json_pack("{sb sb}", "special", 1, "if_missing", 1));
    }
    ARRAY_PUSH(out, (numbered_token){strtoll(id, NULL, 10), change});
  }
  return ok();
}

// special_tokens_map.json and added_tokens.json, which are read only if the config has no
// added_tokens_decoder.
static status read_older_files(reader *self, numbered_tokens *out) {
  TRY(with_context(take_special_tokens(self, self->files->special_tokens_map),
                   "special_tokens_map.json"));
  const char *text;
  json_t *id;
  json_object_foreach(self->files->added_tokens, text, id) {
    if (!json_is_integer(id)) {
      return failure(STATUS_INVALID_ARGUMENT, "added_tokens.json: \"%s\" needs an integer id",
                     text);
    }
    ARRAY_PUSH(out, (numbered_token){json_integer_value(id), older_added_token(self, text)});
  }
  return ok();
}

static void add_special_token(reader *self, json_t *token, bool has_name) {
  json_t *content = content_of(token);
  if (!content) return;
  bool resets = self->class->resets_special_tokens;
  json_array_append_new(self->changes, added_token(resets ? content : token, true, !resets));
  if (has_name && self->class->parts != KEEPS_PARTS) {
    json_array_append_new(self->changes, json_pack("{sO sb}", "content", content, "special", 1));
  }
}

static status read_tokens(reader *self) {
  TRY(take_special_tokens(self, self->files->config));
  json_t *decoder = json_object_get(self->files->config, "added_tokens_decoder"), *token;
  numbered_tokens listed = {0};
  status result = decoder ? read_decoder(self, decoder, &listed) : read_older_files(self, &listed);
  add_in_order(self, &listed);
  const char *name;
  size_t i;
  json_object_foreach(self->named, name, token) add_special_token(self, token, true);
  json_array_foreach(self->unnamed, i, token) add_special_token(self, token, false);
  return result;
}

status read_tokenizer_config(const tokenizer_files *files, json_t *overrides,
                             json_t *named_tokens) {
  TRY(refuse_unsupported(files->config));
  const tokenizer_class *class;
  TRY(choose_tokenizer_class(files, &class));
  override_class_parts(class, files, overrides);
  reader self = {files, class,
                 json_pack("{ss? ss? ss? sn ss? sn ss?}", "bos_token", class->bos, "eos_token",
                           class->eos, "unk_token", class->unk, "sep_token", "pad_token",
                           class->pad, "cls_token", "mask_token", class->mask),
                 json_array(), json_array()};
  status result = read_tokens(&self);
  json_object_set_new(overrides, "added_tokens", self.changes);
  const char *name;
  json_t *token;
  json_object_foreach(self.named, name, token)
      json_object_set(named_tokens, name, content_of(token));
  json_decref(self.named);
  json_decref(self.unnamed);
  // tokenizer.json's post-processor overrules these two keys.
  if (!files->has_tokenizer_json && flag_field(files->config, "add_bos_token", false)) {
    json_object_set(overrides, "first_token", json_object_get(named_tokens, "bos_token"));
  }
  if (!files->has_tokenizer_json && flag_field(files->config, "add_eos_token", false)) {
    json_object_set(overrides, "last_token", json_object_get(named_tokens, "eos_token"));
  }
  return result;
}
