// GGUF's keys, as the generation config that the model has on Hugging Face.

#include <string.h>

#include "checkpoint/container.h"

// GGUF has room for only a few end tokens, so the others are known by their text.
static const char *const end_texts[] = {
    "<eos>",           "<turn|>",    "<|tool_response>",  // Gemma 4
    "<|return|>",      "<|call|>",                        // gpt-oss
    "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",        // Llama 3 and Granite
    "<|endoftext|>",   "<|im_end|>",                      // Qwen
};

enum { END_LIMIT = 16 };

static void add_once(json_t *list, json_t *id) {
  for (size_t i = 0; i < json_array_size(list); i++) {
    if (json_equal(json_array_get(list, i), id)) return;
  }
  if (json_array_size(list) < END_LIMIT) json_array_append(list, id);
}

static json_t *list_end_tokens(const json_t *keys) {
  json_t *ids = json_array();
  add_once(ids, json_object_get(keys, "tokenizer.ggml.eos_token_id"));
  add_once(ids, json_object_get(keys, "tokenizer.ggml.eot_token_id"));
  add_once(ids, json_object_get(keys, "tokenizer.ggml.eom_token_id"));
  const json_t *tokens = json_object_get(keys, "tokenizer.ggml.tokens");
  const json_t *types = json_object_get(keys, "tokenizer.ggml.token_type");
  for (size_t i = 0; i < json_array_size(tokens); i++) {
    json_int_t type = json_integer_value(json_array_get(types, i));
    const char *text = json_string_value(json_array_get(tokens, i));
    if (!text || (type != GGUF_TOKEN_CONTROL && type != GGUF_TOKEN_USER_DEFINED)) continue;
    for (size_t j = 0; j < COUNT_OF(end_texts); j++) {
      if (strcmp(text, end_texts[j]) != 0) continue;
      json_t *id = json_integer((json_int_t)i);
      add_once(ids, id);
      json_decref(id);
    }
  }
  return ids;
}

json_t *gguf_generation(const json_t *keys) {
  return json_pack("{so sO* sO* sO* sO* sO*}", "eos_token_id", list_end_tokens(keys), "temperature",
                   json_object_get(keys, "general.sampling.temp"), "top_k",
                   json_object_get(keys, "general.sampling.top_k"), "top_p",
                   json_object_get(keys, "general.sampling.top_p"), "min_p",
                   json_object_get(keys, "general.sampling.min_p"), "repetition_penalty",
                   json_object_get(keys, "general.sampling.penalty_repeat"));
}
