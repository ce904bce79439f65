#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/families/describe.h"
#include "model/families/tower_family.h"

static const struct {
  const char *model_type;
  void (*describe)(tower_loader *self);
} towers[] = {
    {"gemma4", describe_gemma4_tower},
    {"gemma4_unified", describe_gemma4_unified_tower},
    {"qwen3_5", describe_qwen3_5_tower},
    {"qwen3_5_moe", describe_qwen3_5_tower},
};

int tower_agreed_size(loader *from, const char *key, int absent, int processor_size) {
  int size = config_size_or(from, key, HEAD_SIZE_LIMIT, absent);
  if (size != processor_size) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, key, "is %d, but the image processor has %d", size,
                  processor_size);
  }
  return processor_size;
}

layer_norm load_layer_norm(loader *from, const char *name, int length) {
  char bias[PATH_BYTES];
  snprintf(bias, sizeof bias, "%s.bias", name);
  return (layer_norm){load_vector(from, name, length), load_vector(from, bias, length)};
}

layer_description *enter_tower_layer(loader *from, const char *root, const char *list, int index) {
  snprintf(from->scope, sizeof from->scope, "%s%s.%d.", root, list, index);
  return &from->model->layers[index];
}

attention_spec tower_attention(loader *from, int heads, int head_size, double theta,
                               bool rows_first) {
  int pairs = head_size / 4;  // for each coordinate
  if (head_size % 4 || pairs < 1 || 2 * pairs > AXIS_PAIR_LIMIT) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "head_dim",
                  "comes to %d, not a multiple of 4 up to %d", head_size, 2 * AXIS_PAIR_LIMIT);
    head_size = 4 * (pairs = 1);
  }
  const json_t *parameters = config_get(from, "rope_parameters");
  from->section = parameters;
  config_expect(from, "rope_type", "axial", "default");
  theta = config_number_or(from, "rope_theta", theta);
  from->section = NULL;
  vector *frequencies = new_vector(from, 2 * pairs);
  for (int i = 0; i < 2 * pairs; i++) {
    frequencies->values[i] = 1 / (float)pow(theta, (float)(i % pairs) / (float)pairs);
  }
  uint64_t first = ((uint64_t)1 << pairs) - 1, second = first << pairs;
  rope_axes axes = {rows_first ? first : second, rows_first ? second : first};
  return (attention_spec){heads,
                          heads,
                          head_size,
                          .scale = (float)(1 / sqrt(head_size)),
                          .rope = {head_size, frequencies, 1, .axes = axes},
                          .bidirectional = true};
}

static void describe(tower_loader *self) {
  loader *from = &self->from;
  vision_tower *tower = self->tower;
  const json_t *whole = from->tensors.source->config.keys;
  json_decref(from->config);
  from->config = json_copy(json_object_get(whole, "vision_config"));
  tower->model.branch_scale = 1;
  tower->token_limit = image_token_limit(self->processor);
  tower->row_token = self->processor->placeholder;
  tower->patches.frames = 1;
  memcpy(tower->patches.scale, self->processor->scale, sizeof tower->patches.scale);
  memcpy(tower->patches.offset, self->processor->offset, sizeof tower->patches.offset);
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(self->text, &at));) {
    tower->bidirectional |=
        each->kind == &attention_kind && ((const attention_block *)each)->spec.bidirectional;
  }
  if ((int64_t)tower->token_limit * self->processor->merge_side > UINT16_MAX) {
    loader_note(from, failure(STATUS_INVALID_ARGUMENT, "%d tokens are too many for one image",
                              tower->token_limit));
  }
  const char *type = json_string_value(json_object_get(whole, "model_type"));
  for (size_t i = 0; type && i < COUNT_OF(towers); i++) {
    if (strcmp(type, towers[i].model_type) != 0) continue;
    towers[i].describe(self);
    return;
  }
  config_refuse(from, STATUS_UNIMPLEMENTED, "model_type", "has no vision tower that Sheaf runs");
}

status tower_open(const checkpoint *source, const checkpoint *text_source,
                  const model_description *text, const image_processor *processor,
                  vision_tower **out) {
  vision_tower *tower = NEW(vision_tower);
  tower_loader self = {loader_begin(source, &tower->model),
                       text,
                       json_object_get(text_source->config.keys, "text_config"),
                       processor,
                       .converted = source->gguf.keys != NULL,
                       tower};
  describe(&self);
  tensor_index_pass_over(&self.from.tensors, "");  // The rest are the text model's.
  status result = loader_end(&self.from);
  if (result.code == STATUS_OK) {
    *out = tower;
  } else {
    tower_close(tower);
  }
  return result;
}

void tower_close(vision_tower *self) {
  if (!self) return;
  description_deinit(&self->model);
  free(self);
}
