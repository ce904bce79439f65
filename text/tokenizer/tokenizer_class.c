#include "text/tokenizer/tokenizer_class.h"

#include "text/tokenizer/json_fields.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/tiktoken_files.h"

#define END "<|endoftext|>"

static const tokenizer_class classes[] = {
    {.name = "TokenizersBackend"},
    {.name = "PreTrainedTokenizer"},
    {.name = "PythonBackend"},
    {.name = "BloomTokenizer"},
    {.name = KIMI_TOKENIZER_CLASS},
    {"GPT2Tokenizer", "gpt-2", BYTE_LEVEL_PARTS, END, END, .unk = END},
    {"GPTNeoXTokenizer", "olmo", BYTE_LEVEL_PARTS, END, END, END, .pad = "<|padding|>"},
    {"Qwen2Tokenizer", "qwen2", BYTE_LEVEL_PARTS, NULL, END, END, END,
     .resets_special_tokens = true},
    {"Qwen3_5Tokenizer", "qwen35", BYTE_LEVEL_PARTS, NULL, END, END, .pad = END},
    {"LlamaTokenizer", NULL, LLAMA_PARTS, "<s>", "</s>", .unk = "<unk>"},
    {"CodeLlamaTokenizer", NULL, LLAMA_PARTS, "<s>", "</s>", .unk = "<unk>"},
    {"GemmaTokenizer", NULL, GEMMA_PARTS, "<bos>", "<eos>", "<unk>", "<pad>", .mask = "<mask>"},
};

// The class that transformers lists for a family.
static const struct {
  const char *model_types;  // each between spaces
  const char *class;
  bool overrules;  // it wins over the class that the folder names
} family_classes[] = {
    {" granite granitemoe granitemoeshared granitemoehybrid mistral mistral3 ministral ministral3 "
     "mixtral glm4_moe glm4_moe_lite deepseek_v2 deepseek_v3 deepseek_v32 minimax_m2 ",
     "TokenizersBackend", true},
    {" gemma3 gemma3_text ", "GemmaTokenizer", false},
    {" qwen2 ", "Qwen2Tokenizer", true},
    {" qwen2_moe qwen3 qwen3_moe qwen3_next ", "Qwen2Tokenizer", false},
    {" qwen3_5 qwen3_5_text qwen3_5_moe ", "Qwen3_5Tokenizer", false},
};

// "Fast" may end a name.
static const tokenizer_class *find_class(const char *name) {
  for (size_t i = 0; i < COUNT_OF(classes); i++) {
    size_t size = strlen(classes[i].name);
    if (strncmp(name, classes[i].name, size) != 0) continue;
    if (!name[size] || strcmp(name + size, "Fast") == 0) return &classes[i];
  }
  return NULL;
}

static const char *class_name(const tokenizer_files *files) {
  const char *named = text_field(files->config, "tokenizer_class").bytes;
  if (!*named) named = text_field(files->model_config, "tokenizer_class").bytes;
  char *spaced = format_string(" %s ", text_field(files->model_config, "model_type").bytes);
  for (size_t i = 0; i < COUNT_OF(family_classes); i++) {
    if (!strstr(family_classes[i].model_types, spaced)) continue;
    // With no tokenizer.json, only the folder's class can say how to use the vocabulary.
    bool overrules = family_classes[i].overrules && files->has_tokenizer_json;
    if (overrules || !*named) named = family_classes[i].class;
  }
  free(spaced);
  return *named ? named : "TokenizersBackend";
}

status choose_tokenizer_class(const tokenizer_files *files, const tokenizer_class **out) {
  const char *name = class_name(files);
  *out = find_class(name);
  if (!*out) {
    return failure(STATUS_UNIMPLEMENTED,
                   "the tokenizer_class \"%s\" is not supported; \"PreTrainedTokenizerFast\" takes "
                   "tokenizer.json as it is",
                   name);
  }
  if (files->has_tokenizer_json || (*out)->parts != KEEPS_PARTS) return ok();
  return failure(STATUS_UNIMPLEMENTED,
                 "without tokenizer.json, tokenizer_class must name a class such as "
                 "\"Qwen2Tokenizer\" or \"LlamaTokenizer\"");
}

// Before transformers 5, Mistral's tokenizer.json files were written with another model's pattern.
static bool asks_for_mistral_fix(const tokenizer_files *files) {
  const char *type = text_field(files->model_config, "model_type").bytes;
  const char *version = text_field(files->model_config, "transformers_version").bytes;
  return flag_field(files->config, "fix_mistral_regex", false) && strtol(version, NULL, 10) < 5 &&
         (strstr(type, "mistral") || strstr(type, "ministral"));
}

static const char *prepend_scheme(const tokenizer_class *class, const json_t *config) {
  if (class->parts == GEMMA_PARTS || !flag_field(config, "add_prefix_space", true)) return "never";
  bool has_legacy = strcmp(class->name, "LlamaTokenizer") == 0;
  return has_legacy && flag_field(config, "legacy", false) ? "always" : "first";
}

void override_class_parts(const tokenizer_class *class, const tokenizer_files *files,
                          json_t *overrides) {
  const char *byte_level = asks_for_mistral_fix(files) ? "tekken" : class->pre_tokenizer;
  if (!byte_level && class->parts == KEEPS_PARTS) return;
  json_t *parts = json_pack("{sn s{sn sb}}", "normalizer", "model", "dropout", "ignore_merges", 0);
  if (byte_level) {
    put_byte_level_parts(parts, find_pre_tokenizer(byte_level),
                         flag_field(files->config, "add_prefix_space", false));
  } else {
    put_metaspace_parts(parts, prepend_scheme(class, files->config));
  }
  if (class->parts == GEMMA_PARTS) {
    json_object_set_new(
        parts, "normalizer",
        json_pack("{ss s{ss} ss}", "type", "Replace", "pattern", "String", " ", "content", "▁"));
  }
  json_object_update_new(overrides,
                         json_pack("{so sb}", "parts", parts, "byte_level", byte_level != NULL));
}
