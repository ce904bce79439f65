// GGUF's keys, as the generation config that the model has on Hugging Face.

#include "checkpoint/container.h"
#include "checkpoint/gguf_tokens.h"

// A setting that transformers lacks keeps its name.
static const struct {
  const char *gguf_key, *key;
} settings[] = {
    {"general.sampling.temp", "temperature"},
    {"general.sampling.top_k", "top_k"},
    {"general.sampling.top_p", "top_p"},
    {"general.sampling.min_p", "min_p"},
    {"general.sampling.penalty_repeat", "repetition_penalty"},
    {"tokenizer.ggml.suppress_tokens", "suppress_tokens"},
    {.gguf_key = "general.sampling.mirostat"},
    {.gguf_key = "general.sampling.xtc_probability"},
    {.gguf_key = "general.sampling.penalty_last_n"},
    {.gguf_key = "general.sampling.sequence"},
};

static json_t *list_end_tokens(const json_t *keys) {
  static const char *const roles[] = {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"};
  json_t *ids = json_array(), *by_text = gguf_end_tokens_by_text(keys);
  for (size_t i = 0; i < COUNT_OF(roles); i++) {
    json_int_t id = gguf_token_id(keys, roles[i]);
    if (id >= 0) json_array_append_new(ids, json_integer(id));
  }
  json_array_extend(ids, by_text);
  json_decref(by_text);
  return ids;
}

json_t *gguf_generation(const json_t *keys) {
  json_t *generation = json_pack("{so}", "eos_token_id", list_end_tokens(keys));
  for (size_t i = 0; i < COUNT_OF(settings); i++) {
    json_object_set(generation, settings[i].key ? settings[i].key : settings[i].gguf_key,
                    json_object_get(keys, settings[i].gguf_key));
  }
  return generation;
}
