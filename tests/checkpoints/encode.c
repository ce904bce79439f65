// Tokenizes with a checkpoint's text files. Usage: encode MODEL < REQUESTS
//
// The input is {"texts": [...], "chats": [{"messages", "tools"}, ...]}. The output has the ids of
// each, those of the "special" tokens, which decode to nothing, the "end_token", and the text of
// "tokenizer.json".
#include <stdio.h>

#include "text/files.h"
#include "text/language.h"

static void require(status result) {
  if (result.code == STATUS_OK) return;
  fprintf(stderr, "%s\n", result.message);
  _Exit(3);
}

// Frees the tokens.
static json_t *list_ids(token_array tokens) {
  json_t *ids = json_array();
  for (size_t i = 0; i < tokens.count; i++) {
    json_array_append_new(ids, json_integer(tokens.items[i]));
  }
  free(tokens.items);
  return ids;
}

static json_t *encode_texts(const language *lang, const json_t *texts) {
  json_t *lists = json_array(), *text;
  size_t i;
  json_array_foreach(texts, i, text) {
    token_array tokens = {0};
    require(tokenizer_encode(lang->vocabulary, json_string_value(text), json_string_length(text),
                             (encode_options){.add_special = true, .parse_special = true},
                             &tokens));
    json_array_append_new(lists, list_ids(tokens));
  }
  return lists;
}

static json_t *encode_chats(const language *lang, const json_t *chats) {
  json_t *lists = json_array(), *next;
  size_t i;
  json_array_foreach(chats, i, next) {
    conversation chat = {.messages = json_object_get(next, "messages"),
                         .tools = json_object_get(next, "tools"),
                         .arguments = json_object(),
                         .generation_prompt = true};
    token_array tokens = {0};
    require(chat_encode(lang->chat, &chat, &tokens));
    json_decref(chat.arguments);
    json_array_append_new(lists, list_ids(tokens));
  }
  return lists;
}

static json_t *list_silent_tokens(const tokenizer *vocabulary) {
  token_array tokens = {0};
  for (int32_t id = 0; id < tokenizer_size(vocabulary); id++) {
    if (!tokenizer_bytes(vocabulary, id).size) ARRAY_PUSH(&tokens, id);
  }
  return list_ids(tokens);
}

int main(int argc, char **argv) {
  json_t *requests = json_loadf(stdin, JSON_ALLOW_NUL, NULL);
  if (argc != 2 || !requests) return 2;
  checkpoint *source;
  named_files files = {0};
  language *lang;
  require(checkpoint_open(argv[1], &source));
  require(text_files_read(source, &files));
  require(language_load(&files, &lang));
  if (!lang) _Exit(3);
  json_t *reply =
      json_pack("{so so so si}", "texts", encode_texts(lang, json_object_get(requests, "texts")),
                "chats", encode_chats(lang, json_object_get(requests, "chats")), "special",
                list_silent_tokens(lang->vocabulary), "end_token", lang->end_token);
  const named_file *json = named_files_find(&files, TOKENIZER_FILE);
  if (json) json_object_set_new(reply, json->name, json_stringn(json->bytes, json->size_bytes));
  json_dumpf(reply, stdout, JSON_COMPACT);
  json_decref(reply);
  json_decref(requests);
  language_destroy(lang);
  text_files_deinit(&files);
  checkpoint_close(source);
  return 0;
}
