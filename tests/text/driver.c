// Lets Python drive a tokenizer. Usage: driver TOKENIZER_JSON, or a GGUF file's keys as JSON
//
// Each line of input is a JSON request, and gets a line of JSON:
//   {"text", "add_special", "parse_special"}  ->  {"ids", "seconds"}
//   {"ids", "prompt"}                         ->  {"pieces"}
#include <stdio.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/json.h"
#include "tests/text/load.h"
#include "text/tokenizer/detokenizer.h"

static void require(status result) {
  if (result.code == STATUS_OK) return;
  fprintf(stderr, "%s\n", result.message);
  exit(1);
}

static json_t *encode(const tokenizer *vocabulary, const json_t *request) {
  const json_t *text = json_object_get(request, "text");
  encode_options options = {
      .add_special = json_is_true(json_object_get(request, "add_special")),
      .parse_special = json_is_true(json_object_get(request, "parse_special"))};
  token_array tokens = {0};
  double start = clock_seconds();
  require(tokenizer_encode(vocabulary, json_string_value(text), json_string_length(text), options,
                           &tokens));
  double seconds = clock_seconds() - start;
  json_t *ids = json_array();
  for (size_t i = 0; i < tokens.count; i++)
    json_array_append_new(ids, json_integer(tokens.items[i]));
  free(tokens.items);
  return json_pack("{so sf}", "ids", ids, "seconds", seconds);
}

static token_array tokens_of(const json_t *ids) {
  token_array tokens = {0};
  for (size_t i = 0; i < json_array_size(ids); i++) {
    ARRAY_PUSH(&tokens, (int32_t)json_integer_value(json_array_get(ids, i)));
  }
  return tokens;
}

static json_t *decode(const tokenizer *vocabulary, const json_t *request) {
  token_array prompt = tokens_of(json_object_get(request, "prompt"));
  token_array tokens = tokens_of(json_object_get(request, "ids"));
  detokenizer_options options = {.prompt = prompt.items, .prompt_count = prompt.count};
  detokenizer *stream;
  require(detokenizer_create(vocabulary, options, &stream));
  json_t *pieces = json_array();
  for (size_t i = 0; i <= tokens.count; i++) {
    text_piece piece =
        i < tokens.count ? detokenizer_push(stream, tokens.items[i]) : detokenizer_finish(stream);
    if (json_array_append_new(pieces, json_stringn(piece.text, piece.size_bytes)) != 0) {
      require(failure(STATUS_INTERNAL, "piece %zu is not UTF-8", i));
    }
  }
  detokenizer_destroy(stream);
  free(prompt.items);
  free(tokens.items);
  return json_pack("{so}", "pieces", pieces);
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  mapped_file file;
  require(file_map(argv[1], &file));
  language *lang = NULL;
  require(load_language((const char *)file.bytes, file.size_bytes, &lang));
  const tokenizer *vocabulary = lang->vocabulary;
  file_unmap(&file);
  char *line = NULL;
  size_t capacity;
  for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
    json_t *request;
    require(json_parse_object(line, size, &request));
    json_t *reply = (json_object_get(request, "text") ? encode : decode)(vocabulary, request);
    json_dumpf(reply, stdout, JSON_COMPACT);
    putchar('\n');
    json_decref(reply);
    json_decref(request);
  }
  free(line);
  language_destroy(lang);
  return 0;
}
