#include "model/families/describe.h"

#include <stdio.h>
#include <string.h>

#include "checkpoint/unsupported.h"
#include "model/families/family.h"

// Each is defined as NAME_family, in a file of this folder.
// clang-format off
#define FOR_EACH_FAMILY(X) \
  X(deepseek_v3)           \
  X(deepseek_v32)          \
  X(gemma3)                \
  X(gemma4)                \
  X(gemma4_unified)        \
  X(glm4_moe)              \
  X(glm4_moe_lite)         \
  X(glm_moe_dsa)           \
  X(gpt_oss)               \
  X(granite)               \
  X(granite_moe)           \
  X(kimi_k2)               \
  X(llama)                 \
  X(minimax_m2)            \
  X(ministral3)            \
  X(mistral)               \
  X(mixtral)               \
  X(nemotron_h)            \
  X(qwen2)                 \
  X(qwen3)                 \
  X(qwen3_moe)             \
  X(qwen3_next)            \
  X(qwen3_5)               \
  X(qwen3_5_moe)
// clang-format on

#define DECLARE(name) extern const family name##_family;
FOR_EACH_FAMILY(DECLARE)

#define POINT_TO(name) &name##_family,
static const family *const families[] = {FOR_EACH_FAMILY(POINT_TO)};

const family *find_family(loader *from) {
  const char *type = config_text_or(from, "model_type", "missing");
  char known[400] = "";
  for (size_t i = 0; i < COUNT_OF(families); i++) {
    const char *const *types = families[i]->model_types;
    for (int j = 0; j < MODEL_TYPE_LIMIT && types[j]; j++) {
      if (!strcmp(type, types[j])) return families[i];
    }
    size_t length = strlen(known);
    snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "", types[0]);
  }
  const char *cause = unsupported_family_cause(type);
  if (cause) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "model_type", "is %.64s: %s, which Sheaf lacks", type,
                  cause);
  }
  config_refuse(from, STATUS_UNIMPLEMENTED, "model_type", "is %.64s; the supported ones are %s",
                type, known);
  return NULL;
}

// A multimodal model keeps its text settings in text_config, all but a few.
static json_t *copy_text_config(json_t *whole) {
  json_t *inner = json_object_get(whole, "text_config");
  if (!json_is_object(inner)) return json_copy(whole);
  json_t *config = json_copy(inner);
  static const char *const inherited[] = {"model_type", "tie_word_embeddings"};
  for (size_t i = 0; i < COUNT_OF(inherited); i++) {
    const char *key = inherited[i];
    if (!json_object_get(config, key)) json_object_set(config, key, json_object_get(whole, key));
  }
  // The head belongs to the whole model, so that may tie it too.
  if (json_is_true(json_object_get(whole, "tie_word_embeddings"))) {
    json_object_set_new(config, "tie_word_embeddings", json_true());
  }
  return config;
}

static void add_defaults(json_t *config, const config_default *defaults) {
  for (; defaults->key; defaults++) {
    if (json_object_get(config, defaults->key)) continue;
    json_object_set_new(config, defaults->key, json_real(defaults->value));
  }
}

const char *enter_scope_of(loader *from, const char *name, const char *const *scopes) {
  for (const char *const *scope = scopes; *scope; scope++) {
    snprintf(from->scope, sizeof from->scope, "%s", *scope);
    if (has_module(from, name)) return *scope;
  }
  snprintf(from->scope, sizeof from->scope, "%s", scopes[0]);
  return NULL;
}

void describe_layers(loader *from, const family *kind, model_description *model) {
  size_t root_length = strlen(from->scope);
  model->layers = NEW_ARRAY(layer_description, model->layer_count);
  // transformers saves Kimi K2.5's layers as blocks.
  bool are_blocks = has_module(from, "blocks.0.input_layernorm");
  const char *list = are_blocks ? "blocks" : "layers";
  for (int i = 0; i < model->layer_count && from->result.code == STATUS_OK; i++) {
    snprintf(from->scope + root_length, sizeof from->scope - root_length, "%s.%d.", list, i);
    kind->describe_layer(from, i, &model->layers[i]);
  }

  // Layers for multi-token prediction (MTP) follow the last, and play no part in its results.
  int extra = config_count(from, "num_nextn_predict_layers", LAYER_LIMIT);
  if (!extra) extra = config_count(from, "num_mtp_modules", LAYER_LIMIT);
  for (int i = model->layer_count; i < model->layer_count + extra; i++) {
    snprintf(from->scope + root_length, sizeof from->scope - root_length, "%s.%d.", list, i);
    tensor_index_pass_over(&from->tensors, from->scope);
  }
}

// transformers reads these keys for any family.
static void check_common_keys(loader *from, const family *kind) {
  if (config_get(from, "is_causal") && !config_flag(from, "is_causal")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "is_causal",
                  "is false, but only causal models are supported");
  }
  if (json_object_size(config_get(from, "per_layer_config")) && kind != &gemma4_family &&
      kind != &gemma4_unified_family && kind != &gemma4_assistant_family) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "per_layer_config", "is supported only for Gemma 4");
  }
}

void describe_sizes(loader *from, const family *kind, model_description *model) {
  check_common_keys(from, kind);
  add_defaults(from->config, kind->defaults);
  model->vocabulary = config_size(from, "vocab_size", VOCABULARY_LIMIT);
  model->hidden = config_size(from, "hidden_size", WIDTH_LIMIT);
  model->layer_count = config_size(from, "num_hidden_layers", LAYER_LIMIT);
  model->context = config_size(from, "max_position_embeddings", CONTEXT_LIMIT);
  model->epsilon = (float)config_number(from, "rms_norm_eps");
  model->branch_scale = model->embedding_scale = model->logit_scale = 1;
  if (kind->describe_model) kind->describe_model(from, model);
}

static void load_layer_embeddings(loader *from, model_description *model) {
  int size = from->layer_input_size, width = size * model->layer_count;
  if (!size) return;
  layer_embeddings *out = &model->per_layer;
  out->table = load_linear(from, "embed_tokens_per_layer", model->vocabulary, width, false);
  out->scale = gemma_embedding_scale(size);
  out->projection = load_linear(from, "per_layer_model_projection", width, model->hidden, false);
  out->norm = load_norm(from, "per_layer_projection_norm", size);
}

void describe_as(loader *from, const family *kind, model_description *model) {
  describe_sizes(from, kind, model);
  const char *embedding = from->embedding_name ? from->embedding_name : "embed_tokens";
  enter_scope_of(from, embedding,
                 (const char *[]){"model.", "model.language_model.", "language_model.model.",
                                  "backbone.", "", NULL});
  model->embedding = load_linear(from, embedding, model->vocabulary, model->hidden, false);
  load_layer_embeddings(from, model);
  model->final_norm =
      load_norm(from, from->final_norm_name ? from->final_norm_name : "norm", model->hidden);
  describe_layers(from, kind, model);

  // As in transformers, a stored head is used even where the config ties it to the embedding.
  bool stored = enter_scope_of(from, "lm_head", (const char *[]){"", "language_model.", NULL});
  model->head = !stored && config_flag(from, "tie_word_embeddings")
                    ? model->embedding
                    : load_linear(from, "lm_head", model->vocabulary, model->hidden, false);
}

loader loader_begin(const checkpoint *source, model_description *out) {
  loader from = {.model = out, .config = copy_text_config(source->config.keys)};
  from.result = tensor_index_init(&from.tensors, source);
  return from;
}

status loader_end(loader *from) {
  if (from->result.code == STATUS_OK) from->result = tensor_index_check_all_used(&from->tensors);
  from->model->vectors = from->vectors.items;
  from->model->vector_count = (int)from->vectors.count;
  from->model->matrices = from->matrices.items;
  from->model->matrix_count = (int)from->matrices.count;
  tensor_index_deinit(&from->tensors);
  json_decref(from->config);
  return from->result;
}

status describe_model(const checkpoint *source, const char **family_name, model_description *out) {
  loader from = loader_begin(source, out);
  status indexed = from.result;
  from.result = ok();  // Report an unknown family ahead of an unknown quantizer.
  const family *kind = find_family(&from);
  loader_note(&from, indexed);
  if (kind) {
    *family_name = kind->model_types[0];
    describe_as(&from, kind, out);
  }
  return loader_end(&from);
}

void description_deinit(model_description *self) {
  for (int i = 0; i < self->vector_count; i++) {
    free(self->vectors[i]->values);
    free(self->vectors[i]);
  }
  for (int i = 0; i < self->matrix_count; i++) matrix_destroy(self->matrices[i]);
  free(self->vectors);
  free(self->matrices);
  layers_destroy(self->layers, self->layer_count);
}
