#include "text/files.h"

#include "text/tokenizer/gguf_tokenizer.h"
#include "text/tokenizer/json_fields.h"

// The tokens that templates know by name, and GGUF's word for each.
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

static void put(named_files *files, const char *name, const void *bytes, size_t size_bytes) {
  drop(files, name);
  ARRAY_PUSH(files, (named_file){name, duplicate(bytes, size_bytes), size_bytes});
}

static void put_string(named_files *files, const char *name, const json_t *text) {
  if (json_is_string(text)) put(files, name, json_string_value(text), json_string_length(text));
}

// Takes `value`.
static status put_json(named_files *files, const char *name, json_t *value) {
  char *text = json_dumps(value, JSON_COMPACT);
  json_decref(value);
  if (!text) return failure(STATUS_INVALID_ARGUMENT, "the tokenizer's text is not UTF-8");
  ARRAY_PUSH(files, (named_file){name, text, strlen(text)});
  return ok();
}

static status read_gguf(const json_t *keys, named_files *files) {
  bool has_none = !json_object_get(keys, "tokenizer.ggml.model") ||
                  field_is(keys, "tokenizer.ggml.model", "none");
  if (has_none) return ok();
  json_t *converted;
  TRY(gguf_tokenizer_json(keys, &converted));
  TRY(put_json(files, TOKENIZER_FILE, converted));
  put_string(files, CHAT_TEMPLATE_FILE, json_object_get(keys, "tokenizer.chat_template"));
  put_string(files, TOOL_TEMPLATE_FILE, json_object_get(keys, "tokenizer.chat_template.tool_use"));
  json_t *named = json_object();
  for (size_t i = 0; i < COUNT_OF(special_tokens); i++) {
    json_object_set(named, special_tokens[i].name,
                    gguf_token_for(keys, special_tokens[i].gguf_role));
  }
  return put_json(files, SPECIAL_TOKENS_FILE, named);
}

// A token is its text, or an object with its "content". A template is its text, or one of a list.
static void take_settings(const json_t *settings, json_t *named, named_files *files) {
  for (size_t i = 0; i < COUNT_OF(special_tokens); i++) {
    json_t *token = json_object_get(settings, special_tokens[i].name);
    if (json_is_object(token)) token = json_object_get(token, "content");
    if (json_is_string(token)) json_object_set(named, special_tokens[i].name, token);
  }
  const json_t *templates = json_object_get(settings, "chat_template");
  put_string(files, CHAT_TEMPLATE_FILE, templates);
  for (size_t i = 0; i < json_array_size(templates); i++) {
    const json_t *entry = json_array_get(templates, i), *text = json_object_get(entry, "template");
    if (field_is(entry, "name", "default")) put_string(files, CHAT_TEMPLATE_FILE, text);
    if (field_is(entry, "name", "tool_use")) put_string(files, TOOL_TEMPLATE_FILE, text);
  }
}

static status read_optional(const char *folder, const char *name, json_t *named,
                            named_files *files) {
  char *path = format_string("%s/%s", folder, name);
  mapped_file file = {0};
  json_t *settings = NULL;
  status result = file_map(path, &file);
  if (result.code == STATUS_OK && strcmp(name, CHAT_TEMPLATE_FILE) == 0) {
    put(files, CHAT_TEMPLATE_FILE, file.bytes, file.size_bytes);
  } else if (result.code == STATUS_OK) {
    result = with_context(json_parse_object(file.bytes, file.size_bytes, &settings), "%s", path);
    take_settings(settings, named, files);
  }
  json_decref(settings);
  file_unmap(&file);
  free(path);
  return result.code == STATUS_NOT_FOUND ? ok() : result;
}

static status read_folder(const checkpoint *source, named_files *files) {
  if (!source->tokenizer.bytes) return ok();
  put(files, TOKENIZER_FILE, source->tokenizer.bytes, source->tokenizer.size_bytes);
  // The later ones win.
  static const char *const names[] = {"chat_template.json", "special_tokens_map.json",
                                      "tokenizer_config.json", CHAT_TEMPLATE_FILE};
  json_t *named = json_object();
  status result = ok();
  for (size_t i = 0; i < COUNT_OF(names) && result.code == STATUS_OK; i++) {
    result = read_optional(source->path, names[i], named, files);
  }
  TRY(put_json(files, SPECIAL_TOKENS_FILE, named));
  return result;
}

status text_files_read(const checkpoint *source, named_files *out) {
  if (!source->gguf.keys) return read_folder(source, out);
  return with_context(read_gguf(source->gguf.keys, out), "%s", source->gguf.file);
}

status text_files_use_template(named_files *files, const char *path) {
  mapped_file file;
  TRY(file_map(path, &file));
  put(files, CHAT_TEMPLATE_FILE, file.bytes, file.size_bytes);
  drop(files, TOOL_TEMPLATE_FILE);
  file_unmap(&file);
  return ok();
}

void text_files_deinit(named_files *files) {
  for (size_t i = 0; i < files->count; i++) free((char *)files->items[i].bytes);
  free(files->items);
}
