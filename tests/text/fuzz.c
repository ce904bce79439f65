// Usage: fuzz TOKENIZER ROUNDS
//
// Damages a tokenizer's bytes or its values, loads it, and uses what loads. It prints how many did.
#include <stdio.h>

#include "tests/support/damage.h"
#include "tests/text/load.h"
#include "text/tokenizer/detokenizer.h"

static json_t *awkward_value(uint64_t *seed) {
  static const char *const values[] = {"null", "true", "-1", "1.5", "\"\"", "\"a\"", "[]",
                                       "{}",   "[[]]", "0",  "3",   "4",    "\" \"", "\"\\u0000\""};
  return json_loads(values[random_below(seed, COUNT_OF(values))], JSON_DECODE_ANY | JSON_ALLOW_NUL,
                    NULL);
}

// Walks down at random, so that the few settings are hit as often as the many tokens.
static void damage_value(json_t *node, uint64_t *seed) {
  bool is_list = json_is_array(node);
  int index = random_below(seed, (int)(is_list ? json_array_size(node) : json_object_size(node)));
  void *entry = json_object_iter(node);
  for (int i = 0; i < index; i++) entry = json_object_iter_next(node, entry);
  json_t *child = is_list ? json_array_get(node, index) : json_object_iter_value(entry);
  if ((json_array_size(child) || json_object_size(child)) && random_below(seed, 5)) {
    damage_value(child, seed);
  } else if (is_list) {
    json_array_set_new(node, index, awkward_value(seed));
  } else {
    json_object_iter_set_new(node, entry, awkward_value(seed));
  }
}

static char *damaged_copy(const mapped_file *file, uint64_t *seed) {
  if (random_below(seed, 3) == 0) {
    char *text = duplicate(file->bytes, file->size_bytes);
    mutate((uint8_t *)text, (int)file->size_bytes, seed);
    return text;
  }
  json_t *root = NULL;
  assert_ok(json_parse_object(file->bytes, file->size_bytes, &root));
  damage_value(root, seed);
  char *text = json_dumps(root, 0);
  json_decref(root);
  return text;
}

static void use(const tokenizer *vocabulary) {
  static const char text[] = "<s> The  quick\n2024 two words<late> e\u0301 🙂 日本語</s>";
  token_array tokens = {0};
  detokenizer *stream = NULL;
  assert_ok(detokenizer_create(vocabulary, (detokenizer_options){0}, &stream));
  encode_options options = {.add_special = true, .parse_special = true};
  if (tokenizer_encode(vocabulary, text, sizeof text - 1, options, &tokens).code == STATUS_OK) {
    for (size_t i = 0; i < tokens.count; i++) {
      assert_true(tokens.items[i] >= 0 && tokens.items[i] < tokenizer_size(vocabulary));
      detokenizer_push(stream, tokens.items[i]);
    }
  }
  detokenizer_destroy(stream);
  free(tokens.items);
}

int main(int count, char **arguments) {
  if (count != 3) return 2;
  mapped_file file = {0};
  assert_ok(file_map(arguments[1], &file));
  int loaded = 0;
  uint64_t seed = file.size_bytes;
  for (long round = strtol(arguments[2], NULL, 10); round > 0; round--) {
    char *text = damaged_copy(&file, &seed);
    language *lang = NULL;
    if (load_language(text, strlen(text), &lang).code == STATUS_OK && lang) {
      use(lang->vocabulary);
      loaded++;
    }
    language_destroy(lang);
    free(text);
  }
  printf("%d\n", loaded);
  file_unmap(&file);
}
