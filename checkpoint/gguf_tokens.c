#include "checkpoint/gguf_tokens.h"

#include <stdio.h>
#include <string.h>

#include "checkpoint/checkpoint.h"

#define LISTED(text, list) is_listed(text, list, COUNT_OF(list))

// GGUF has room for only a few end tokens, so the others are known by their text.
static const char *const end_texts[] = {
    // Gemma
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_turn>",
    // gpt-oss and Solar
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    // Llama and Granite
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    // ChatML
    "<|endoftext|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    // Phi, Code Llama and SmolVLM
    "<|end|>",
    "<EOT>",
    "_<EOT>",
    "<end_of_utterance>",
    // Kimi, MiniMax and DeepSeek
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
};

// These count only as control tokens: "</s>" is also HTML, which Qwen and Gemma can write.
static const char *const control_end_texts[] = {
    "</s>",         "<|fim_pad|>",   "<fim-pad>",  "<fim_pad>", "<PAD>",      "[PAD]",
    "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>",    "<reponame>", "<|file_sep|>",
};

static bool is_listed(const char *text, const char *const *list, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (strcmp(text, list[i]) == 0) return true;
  }
  return false;
}

json_int_t gguf_token_id(const json_t *keys, const char *role) {
  char key[64];
  snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", role);
  const json_t *id = json_object_get(keys, key);
  if (json_is_integer(id)) return json_integer_value(id);
  const char *kind = json_string_value(json_object_get(keys, "tokenizer.ggml.model"));
  if (!kind || strcmp(kind, "llama") != 0) return -1;
  static const char *const sentencepiece_roles[] = {"unknown", "bos", "eos"};
  for (size_t i = 0; i < COUNT_OF(sentencepiece_roles); i++) {
    if (strcmp(role, sentencepiece_roles[i]) == 0) return (json_int_t)i;
  }
  return -1;
}

json_t *gguf_end_tokens_by_text(const json_t *keys) {
  const json_t *tokens = json_object_get(keys, "tokenizer.ggml.tokens");
  const json_t *types = json_object_get(keys, "tokenizer.ggml.token_type");
  json_t *ids = json_array();
  json_int_t message_end = -1;
  bool has_call = false;
  for (size_t id = 0; id < json_array_size(tokens); id++) {
    const char *text = json_string_value(json_array_get(tokens, id));
    if (!text || !strchr("<[_", *text)) continue;
    bool is_control = json_integer_value(json_array_get(types, id)) == GGUF_TOKEN_CONTROL;
    if (!LISTED(text, end_texts) && !(is_control && LISTED(text, control_end_texts))) continue;
    has_call |= strcmp(text, "<|call|>") == 0 || strcmp(text, "<|calls|>") == 0;
    if (strcmp(text, "<|end|>") == 0) message_end = (json_int_t)json_array_size(ids);
    json_array_append_new(ids, json_integer((json_int_t)id));
  }
  // In gpt-oss's form, "<|end|>" closes one message of a reply that goes on.
  if (has_call && message_end >= 0) json_array_remove(ids, message_end);
  return ids;
}
