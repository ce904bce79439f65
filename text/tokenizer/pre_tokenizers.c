#include "text/tokenizer/pre_tokenizers.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"

#define SUFFIX "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define REST(after_signs) "| ?[^\\s\\p{L}\\p{N}]+[" after_signs "]*" SPACES
#define PLAIN_WORDS(digits) SUFFIX "|" LEAD "\\p{L}+|\\p{N}" digits REST("\\r\\n")
#define CASED(upper, lower, suffix) \
  LEAD upper "*" lower "+" suffix "|" LEAD upper "+" lower "*" suffix
#define CASED_WORDS(suffix, digits) CASED(UPPER, LOWER, suffix) "|\\p{N}" digits REST("\\r\\n/")

#define QWEN35_WORDS \
  SUFFIX "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES
#define DEEPSEEK_WORDS                                                      \
  "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| " \
  "?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES
#define NOT_HAN(class) "[" class "&&[^\\p{Han}]]"
#define KIMI_WORDS \
  "\\p{Han}+|" CASED(NOT_HAN(UPPER), NOT_HAN(LOWER), SUFFIX "?") "|\\p{N}{1,3}" REST("\\r\\n")

static const pre_tokenizer pre_tokenizers[] = {
    {.names = " gpt-2 phi-2 "},
    {" olmo ", .composes = true},
    {" smollm refact starcoder ", .single_digits = true},
    {" llama3 llama-v3 llama-bpe falcon3 ",
     {PLAIN_WORDS("{1,3}")},
     .ignores_merges = true,
     .adds_bos = true},
    {" dbrx smaug-bpe ", .splits = {PLAIN_WORDS("{1,3}")}},
    {" glm4 glm5 ", {PLAIN_WORDS("{1,3}")}, .ignores_merges = true},
    {" qwen2 deepseek-r1-qwen ", {PLAIN_WORDS("")}, .composes = true},
    {" qwen35 ", {QWEN35_WORDS}, .composes = true},
    {" gpt-4o llama4 ", {CASED_WORDS(SUFFIX "?", "{1,3}")}, .ignores_merges = true},
    {" minimax-m2 ", .splits = {CASED_WORDS(SUFFIX "?", "{1,3}")}},
    {" tekken pixtral ", {CASED_WORDS("", "")}, .ignores_merges = true, .adds_bos = true},
    {" deepseek-v3 ", .splits = {"\\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK_WORDS}},
    {" kimi-k2 ", {KIMI_WORDS}, .ignores_merges = true},
};

const pre_tokenizer *find_pre_tokenizer(const char *name) {
  char spaced[64];
  snprintf(spaced, sizeof spaced, " %.60s ", name);
  for (size_t i = 0; i < COUNT_OF(pre_tokenizers); i++) {
    if (strstr(pre_tokenizers[i].names, spaced)) return &pre_tokenizers[i];
  }
  return NULL;
}

// Releases `settings`.
static void update_model(json_t *root, json_t *settings) {
  if (!json_object_get(root, "model")) json_object_set_new(root, "model", json_object());
  json_object_update_new(json_object_get(root, "model"), settings);
}

void put_byte_level_parts(json_t *root, const pre_tokenizer *kind, bool add_prefix_space) {
  json_t *stages = json_array();
  if (kind->single_digits) {
    json_array_append_new(stages, json_pack("{ss sb}", "type", "Digits", "individual_digits", 1));
  }
  for (size_t i = 0; i < COUNT_OF(kind->splits) && kind->splits[i]; i++) {
    json_array_append_new(stages, json_pack("{ss s{ss} ss}", "type", "Split", "pattern", "Regex",
                                            kind->splits[i], "behavior", "Isolated"));
  }
  json_array_append_new(stages, json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space",
                                          add_prefix_space, "use_regex", !kind->splits[0]));
  if (kind->composes) json_object_set_new(root, "normalizer", json_pack("{ss}", "type", "NFC"));
  json_object_set_new(root, "pre_tokenizer",
                      json_pack("{ss so}", "type", "Sequence", "pretokenizers", stages));
  json_object_set_new(root, "decoder", json_pack("{ss}", "type", "ByteLevel"));
  update_model(root, json_pack("{sb}", "ignore_merges", kind->ignores_merges));
}

void put_metaspace_parts(json_t *root, const char *prepend_scheme) {
  json_t *spaces = json_pack("{ss ss ss sb}", "type", "Metaspace", "replacement", "▁",
                             "prepend_scheme", prepend_scheme, "split", 0);
  json_object_set_new(root, "pre_tokenizer", spaces);
  json_object_set_new(
      root, "decoder",
      json_pack("{ss s[O{ss}]}", "type", "Sequence", "decoders", spaces, "type", "ByteFallback"));
  update_model(root, json_pack("{sb sb}", "byte_fallback", 1, "fuse_unk", 1));
}
