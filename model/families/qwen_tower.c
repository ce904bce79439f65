// Qwen3.5's vision tower: layer norms, biases, and an MLP without a gate.
#include <math.h>

#include "model/families/tower_family.h"

enum { FRAME_LIMIT = 4 };

// GGUF has a matrix for each of two frames.
static void load_patch_projections(tower_loader *self) {
  loader *from = &self->from;
  vision_tower *tower = self->tower;
  patch_format *format = &tower->patches;
  format->side = tower_agreed_size(from, "patch_size", 16, self->processor->patch_side);
  format->planar = true;
  if (!self->converted)
    format->frames = config_size_or(from, "temporal_patch_size", FRAME_LIMIT, 2);
  int hidden = from->model->hidden, width = 3 * format->frames * format->side * format->side;
  tower->patch_projections[0] = load_linear(from, "patch_embed.proj", hidden, width, true);
  if (self->converted) {
    tower->patch_projections[1] =
        load_linear(from, "patch_embed.second_frame", hidden, width, false);
  }
}

static void load_positions(loader *from, vision_tower *tower) {
  int count = config_size_or(from, "num_position_embeddings", TOWER_POSITION_LIMIT, 2304);
  tower->position_side = (int)sqrt(count);
  tower->positions = load_flattened(from, "pos_embed", count * from->model->hidden);
}

static void set_input_norm(loader *from, layer_block *block, const char *name) {
  layer_norm norm = load_layer_norm(from, name, from->model->hidden);
  block->input_norm = norm.weight;
  block->input_bias = norm.bias;
}

static void describe_layer(loader *from, const attention_spec *spec, layer_description *layer) {
  int hidden = from->model->hidden;
  attention_block *attention = layer_add_block(layer, &attention_kind);
  attention->spec = *spec;
  set_input_norm(from, &attention->base, "norm1");
  attention->qkv = load_linear(from, "attn.qkv", attention_input_width(spec), hidden, true);
  attention->output = load_linear(from, "attn.proj", hidden, spec->heads * spec->head_size, true);

  int width = config_size_or(from, "intermediate_size", WIDTH_LIMIT, 4304);
  mlp_block *mlp = layer_add_block(layer, &mlp_kind);
  set_input_norm(from, &mlp->base, "norm2");
  mlp->gelu = true;
  mlp->gate_up = load_linear(from, "mlp.linear_fc1", width, hidden, true);
  mlp->down = load_linear(from, "mlp.linear_fc2", hidden, width, true);
}

void describe_qwen3_5_tower(tower_loader *self) {
  loader *from = &self->from;
  vision_tower *tower = self->tower;
  model_description *model = &tower->model;
  config_expect(from, "hidden_act", "gelu_pytorch_tanh", "gelu_new");
  if (json_array_size(config_get(from, "deepstack_visual_indexes"))) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "deepstack_visual_indexes", "is not supported");
  }
  model->hidden = config_size_or(from, "hidden_size", TOWER_WIDTH_LIMIT, 1152);
  model->layer_count = config_size_or(from, "depth", LAYER_LIMIT, 27);
  model->layers = NEW_ARRAY(layer_description, model->layer_count);
  model->epsilon = 1e-6F;
  tower->merge_side = tower_agreed_size(from, "spatial_merge_size", 2, self->processor->merge_side);
  const char *root = enter_scope_of(
      from, "pos_embed",
      (const char *[]){"model.visual.", "visual.", "model.language_model.visual.", NULL});
  root = root ? root : "model.visual.";
  load_patch_projections(self);
  load_positions(from, tower);
  int joined = model->hidden * tower->merge_side * tower->merge_side;
  tower->merger_norm = load_layer_norm(from, "merger.norm", model->hidden);
  tower->merger = load_linear(from, "merger.linear_fc1", joined, joined, true);
  tower->projection = load_linear(from, "merger.linear_fc2", self->text->hidden, joined, true);

  int heads = config_size_or(from, "num_heads", HEAD_LIMIT, 16);
  attention_spec spec = tower_attention(from, heads, model->hidden / heads, 1e4, true);
  for (int i = 0; i < model->layer_count && from->result.code == STATUS_OK; i++) {
    describe_layer(from, &spec, enter_tower_layer(from, root, "blocks", i));
  }
}
