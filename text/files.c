#include "text/files.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/log.h"
#include "text/tokenizer/gguf_tokenizer.h"
#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/tiktoken_files.h"
#include "text/tokenizer/tokenizer_config.h"
#include "text/tokenizer/vocabulary_files.h"

// The tokens that templates know by name, and GGUF's name for each. "seperator" is its spelling.
static const struct {
  const char *name, *gguf_role;
} special_tokens[] = {
    {"bos_token", "bos"},     {"eos_token", "eos"},   {"unk_token", "unknown"},
    {"pad_token", "padding"}, {"mask_token", "mask"}, {"sep_token", "seperator"},
};

static void drop(named_files *files, const char *name) {
  named_file *found = (named_file *)named_files_find(files, name);
  if (!found) return;
  free((char *)found->bytes);
  *found = files->items[--files->count];
}

static void put(named_files *files, const char *name, span text) {
  drop(files, name);
  ARRAY_PUSH(files, (named_file){name, duplicate(text.bytes, text.size), text.size});
}

static status put_json(named_files *files, const char *name, const json_t *value) {
  char *text = json_dumps(value, JSON_COMPACT);
  if (!text) return failure(STATUS_INVALID_ARGUMENT, "the tokenizer's text is not UTF-8");
  ARRAY_PUSH(files, (named_file){name, text, strlen(text)});
  return ok();
}

// What has been read from a checkpoint. The templates go straight to `files`.
typedef struct {
  const checkpoint *source;
  named_files *files;
  json_t *converted;  // a tokenizer.json, if the checkpoint has its tokenizer in another form
  json_t *overrides, *named_tokens;
  ARRAY(mapped_file) mapped;
  json_t *parsed;  // a list that keeps a folder's JSON files
} reader;

// llama.cpp starts a chat with the BOS token even if the template does not write it.
static void put_gguf_template(reader *self, const char *name, const char *key) {
  const json_t *keys = self->source->gguf.keys;
  span text = text_field(keys, key), first = span_of_json(gguf_first_token(keys));
  // "chatml" is the name of one of llama.cpp's own templates.
  if (!text.size || spans_equal(text, SPAN("chatml"))) return;
  byte_array whole = {0};
  if (first.size && !span_find(text, "bos_token") && !span_find(text, first.bytes)) {
    append_span(&whole, SPAN("{{ bos_token }}"));
  }
  append_span(&whole, text);
  put(self->files, name, span_of(&whole));
  free(whole.items);
}

static status read_gguf(reader *self) {
  const json_t *keys = self->source->gguf.keys;
  const char *kind = "tokenizer.ggml.model";
  if (!json_object_get(keys, kind) || field_is(keys, kind, "none") ||
      field_is(keys, kind, "no_vocab")) {
    return ok();
  }
  TRY(gguf_tokenizer_json(keys, &self->converted));
  TRY(put_json(self->files, TOKENIZER_FILE, self->converted));
  put_gguf_template(self, CHAT_TEMPLATE_FILE, "tokenizer.chat_template.tool_use");
  put_gguf_template(self, CHAT_TEMPLATE_FILE, "tokenizer.chat_template");
  put_gguf_template(self, TOOL_TEMPLATE_FILE, "tokenizer.chat_template.tool_use");
  for (size_t i = 0; i < COUNT_OF(special_tokens); i++) {
    json_object_set(self->named_tokens, special_tokens[i].name,
                    gguf_token_for(keys, special_tokens[i].gguf_role));
  }
  return gguf_tokenizer_overrides(keys, self->overrides);
}

// The bytes are NULL if the folder has no such file.
static status read_file(reader *self, const char *name, span *out) {
  char *path = format_string("%s/%s", self->source->path, name);
  mapped_file file = {0};
  status result = file_map(path, &file);
  bool present = !faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW);  // a broken link fails
  free(path);
  *out = (span){0};
  if (result.code != STATUS_OK) return present ? result : ok();
  ARRAY_PUSH(&self->mapped, file);
  *out = (span){(const char *)file.bytes, file.size_bytes};
  return ok();
}

static status read_json(reader *self, const char *name, json_t **out) {
  span text;
  *out = NULL;
  TRY(read_file(self, name, &text));
  if (!text.bytes) return ok();
  TRY(with_context(json_parse_object(text.bytes, text.size, out), "%s", name));
  json_array_append_new(self->parsed, *out);
  return ok();
}

static void put_named_template(named_files *files, const char *name, const json_t *text) {
  if (!json_is_string(text)) return;
  if (strcmp(name, "default") == 0) put(files, CHAT_TEMPLATE_FILE, span_of_json(text));
  if (strcmp(name, "tool_use") == 0) put(files, TOOL_TEMPLATE_FILE, span_of_json(text));
}

// "chat_template" is a template, a list of named ones, or an object of them.
static void take_templates(named_files *files, const json_t *settings) {
  json_t *templates = json_object_get(settings, "chat_template"), *entry;
  const char *name;
  size_t i;
  put_named_template(files, "default", templates);
  json_object_foreach(templates, name, entry) put_named_template(files, name, entry);
  json_array_foreach(templates, i, entry) {
    put_named_template(files, text_field(entry, "name").bytes, json_object_get(entry, "template"));
  }
}

// Each source overrides the one before. chat_template.json belongs to a multimodal model's
// processor.
static status read_templates(reader *self, const json_t *tokenizer_config) {
  json_t *of_processor;
  span plain, with_tools;
  TRY(read_json(self, "chat_template.json", &of_processor));
  TRY(read_file(self, CHAT_TEMPLATE_FILE, &plain));
  TRY(read_file(self, "additional_chat_templates/" TOOL_TEMPLATE_FILE, &with_tools));
  take_templates(self->files, of_processor);
  take_templates(self->files, tokenizer_config);
  if (plain.size) {
    put(self->files, CHAT_TEMPLATE_FILE, plain);
    drop(self->files, TOOL_TEMPLATE_FILE);
  }
  if (with_tools.size) put(self->files, TOOL_TEMPLATE_FILE, with_tools);
  return ok();
}

static status warn_of_unread_tokenizer(reader *self) {
  static const char *const names[] = {"tiktoken.model", "vocab.json", "vocab.txt"};
  for (size_t i = 0; i < COUNT_OF(names); i++) {
    span text;
    TRY(read_file(self, names[i], &text));
    if (!text.bytes) continue;
    log_warning("%s takes only token ids: %s cannot be used without tokenizer.json",
                self->source->path, names[i]);
  }
  return ok();
}

static status read_tekken(reader *self) {
  json_t *file;
  TRY(read_json(self, "tekken.json", &file));
  if (!file) return warn_of_unread_tokenizer(self);
  json_object_set_new(self->overrides, "first_token", json_string("<s>"));
  json_object_update_new(self->named_tokens,
                         json_pack("{ss ss}", "bos_token", "<s>", "eos_token", "</s>"));
  return convert_tekken(file, &self->converted);
}

static status convert_tokenizer(reader *self, tokenizer_files *settings) {
  span sentencepiece, vocabulary, merges, ranks;
  TRY(read_file(self, "tiktoken.model", &ranks));
  TRY(read_file(self, "tokenizer.model", &sentencepiece));
  TRY(read_file(self, "vocab.json", &vocabulary));
  TRY(read_file(self, "merges.txt", &merges));
  if (vocabulary.bytes && merges.bytes) {
    return convert_vocabulary_and_merges(vocabulary, merges, &self->converted);
  }
  if (sentencepiece.bytes) return convert_sentencepiece(sentencepiece, &self->converted);
  // The forms below convert to a complete tokenizer.json, which needs no parts from a class.
  settings->has_tokenizer_json = true;
  if (ranks.bytes && field_is(settings->config, "tokenizer_class", KIMI_TOKENIZER_CLASS)) {
    return convert_tiktoken(ranks, settings->config, &self->converted);
  }
  return read_tekken(self);
}

static status read_folder(reader *self) {
  const mapped_file *json = &self->source->tokenizer;
  tokenizer_files settings = {self->source->config.keys, .has_tokenizer_json = json->bytes};
  TRY(read_json(self, "tokenizer_config.json", &settings.config));
  if (json->bytes) {
    put(self->files, TOKENIZER_FILE, (span){(const char *)json->bytes, json->size_bytes});
  } else {
    TRY(convert_tokenizer(self, &settings));
    if (!self->converted) return ok();
    TRY(put_json(self->files, CONVERTED_TOKENIZER_FILE, self->converted));
  }
  TRY(read_json(self, "special_tokens_map.json", &settings.special_tokens_map));
  TRY(read_json(self, "added_tokens.json", &settings.added_tokens));
  TRY(with_context(read_tokenizer_config(&settings, self->overrides, self->named_tokens),
                   "the tokenizer's config"));
  return read_templates(self, settings.config);
}

static status read_checkpoint(reader *self) {
  TRY(self->source->gguf.keys ? read_gguf(self) : read_folder(self));
  if (!self->files->count) return ok();
  TRY(put_json(self->files, TOKENIZER_OVERRIDES_FILE, self->overrides));
  return put_json(self->files, SPECIAL_TOKENS_FILE, self->named_tokens);
}

status text_files_read(const checkpoint *source, named_files *out) {
  reader self = {source, out, .overrides = json_object(), .named_tokens = json_object(),
                 .parsed = json_array()};
  status result = read_checkpoint(&self);
  json_decref(self.converted);
  json_decref(self.overrides);
  json_decref(self.named_tokens);
  json_decref(self.parsed);
  for (size_t i = 0; i < self.mapped.count; i++) file_unmap(&self.mapped.items[i]);
  free(self.mapped.items);
  return with_context(result, "%s", source->gguf.keys ? source->gguf.file : source->path);
}

status text_files_use_template(named_files *files, const char *path) {
  mapped_file file;
  TRY(file_map(path, &file));
  span text = {(const char *)file.bytes, file.size_bytes};
  put(files, CHAT_TEMPLATE_FILE, text);
  drop(files, TOOL_TEMPLATE_FILE);
  file_unmap(&file);
  return text.size ? ok() : failure(STATUS_INVALID_ARGUMENT, "%s is empty", path);
}

void text_files_deinit(named_files *files) {
  for (size_t i = 0; i < files->count; i++) free((char *)files->items[i].bytes);
  free(files->items);
}
