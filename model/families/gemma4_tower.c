// Gemma 4's vision tower, whose layers resemble the text model's, and the 12B's projection, which
// has no layers and takes each token's pixels as one patch.
#include <math.h>
#include <stdio.h>

#include "model/blocks/clipped.h"
#include "model/families/tower_family.h"

// A tensor of floats as a grid. It is zeroed after a failure.
static grid take_floats(loader *from, const char *name, extent size) {
  module named = {.tensors = &from->tensors};
  snprintf(named.path, sizeof named.path, "%s%s", from->scope, name);
  grid stored = {0};
  if (from->result.code == STATUS_OK) {
    from->result = module_take(&named, "weight", FLOAT_KINDS, size, &stored);
  }
  return from->result.code == STATUS_OK ? stored : (grid){0};
}

// The table is [x, y][count][hidden], or `interleaved` [count][x, y][hidden]. Most of it is for
// longer sides than any image gets.
static void load_positions(tower_loader *self, const char *name, const char *count_key, int absent,
                           bool interleaved) {
  loader *from = &self->from;
  int hidden = from->model->hidden,
      count = config_size_or(from, count_key, TOWER_POSITION_LIMIT, absent);
  int used = self->tower->token_limit * self->tower->merge_side;
  if (used > count) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, count_key, "is too few for images of %d tokens",
                  self->tower->token_limit);
  }
  grid stored = take_floats(
      from, name, interleaved ? (extent){count, 2 * hidden} : (extent){2, count * hidden});
  if (!stored.from) return;
  vector *table = self->tower->positions = new_vector(from, 2 * used * hidden);
  for (int row = 0; row < 2 * used; row++) {
    int axis = row / used, index = row % used;
    const uint8_t *bytes = interleaved ? grid_at(&stored, index, axis * hidden)
                                       : grid_at(&stored, axis, index * hidden);
    encoding_widen(tensor_number_type(stored.from), bytes, hidden,
                   table->values + (size_t)row * hidden);
  }
}

// What the tower and the 12B's projection share: the patches' layout, pooling and the projection.
static void describe_ends(tower_loader *self, float pool_factor) {
  loader *from = &self->from;
  vision_tower *tower = self->tower;
  int hidden = from->model->hidden;
  tower->patches.planar = self->converted;
  tower->pool_factor = pool_factor;
  tower->pooled_epsilon = (float)config_number_or(from, "rms_norm_eps", 1e-6);
  tower->pooled_norm = new_vector(from, hidden);
  for (int i = 0; i < hidden; i++) tower->pooled_norm->values[i] = 1;
  enter_scope_of(from, "embedding_projection",
                 (const char *[]){"model.embed_vision.", "embed_vision.",
                                  "model.embed_vision.multimodal_embedder.", NULL});
  tower->projection = load_linear(from, "embedding_projection", self->text->hidden, hidden, false);

  // An image's tokens take the pad token's per-layer embeddings.
  json_int_t pad = json_integer_value(json_object_get(self->text_config, "pad_token_id"));
  tower->row_token = pad >= 0 && pad < self->text->vocabulary ? (int32_t)pad : 0;
}

// ---- The tower's layers

// Gemma rotates each half of a head on its own, one by x and one by y. Putting the quarters in the
// order 0, 2, 1, 3 gives the pairs of the usual RoPE. Queries and keys are permuted alike, so their
// dot products don't change.
static int stored_column(int column, int head_size) {
  int quarter = head_size / 4, own = column % head_size / quarter;
  return column + (own == 1 ? quarter : own == 2 ? -quarter : 0);
}

static vector *load_head_norm(loader *from, const char *name, int head_size) {
  vector *norm = load_norm(from, name, head_size);
  for (int i = norm->length / 4; i < norm->length / 2; i++) {
    float own = norm->values[i];
    norm->values[i] = norm->values[stored_column(i, head_size)];
    norm->values[stored_column(i, head_size)] = own;
  }
  return norm;
}

// A bound may be infinite.
static float load_bound(loader *from, const char *linear, const char *bound) {
  char name[64];
  snprintf(name, sizeof name, "%s.%s", linear, bound);
  grid stored = take_floats(from, name, (extent){1, 1});
  return stored.from ? grid_value(&stored, 0, 0) : 0;
}

static clipped_linear load_clipped(loader *from, const char *linear, int rows, int columns,
                                   const int32_t *row_map) {
  char name[64];
  snprintf(name, sizeof name, "%s.linear", linear);
  matrix_plan plan = {.parts = {{name, rows, .row_map = row_map}}, .columns = columns};
  return (clipped_linear){load_matrix(from, plan), load_bound(from, linear, "input_min"),
                          load_bound(from, linear, "input_max"),
                          load_bound(from, linear, "output_min"),
                          load_bound(from, linear, "output_max")};
}

static void add_tower_attention(loader *from, const attention_spec *spec, bool clipped,
                                layer_description *layer) {
  int hidden = from->model->hidden, width = spec->heads * spec->head_size;
  attention_block *self =
      layer_add_block(layer, clipped ? &clipped_attention_kind : &attention_kind);
  self->spec = *spec;
  self->spec.query_norm = load_head_norm(from, "self_attn.q_norm", spec->head_size);
  self->spec.key_norm = load_head_norm(from, "self_attn.k_norm", spec->head_size);
  self->base.input_norm = load_norm(from, "input_layernorm", hidden);
  self->base.output_norm = load_norm(from, "post_attention_layernorm", hidden);
  int32_t *order = NEW_ARRAY(int32_t, width);
  for (int i = 0; i < width; i++) order[i] = stored_column(i, spec->head_size);
  if (clipped) {
    clipped_attention_block *own = (clipped_attention_block *)self;
    own->qkv[0] = load_clipped(from, "self_attn.q_proj", width, hidden, order);
    own->qkv[1] = load_clipped(from, "self_attn.k_proj", width, hidden, order);
    own->qkv[2] = load_clipped(from, "self_attn.v_proj", width, hidden, NULL);
    own->output = load_clipped(from, "self_attn.o_proj", hidden, width, NULL);
  } else {
    self->qkv = load_matrix(from, (matrix_plan){"self_attn.",
                                                {{"q_proj.linear", width, .row_map = order},
                                                 {"k_proj.linear", width, .row_map = order},
                                                 {"v_proj.linear", .rows = width}},
                                                .columns = hidden});
    self->output = load_linear(from, "self_attn.o_proj.linear", hidden, width, false);
  }
  free(order);
}

static void add_tower_mlp(loader *from, bool clipped, layer_description *layer) {
  int hidden = from->model->hidden;
  int width = config_size_or(from, "intermediate_size", WIDTH_LIMIT, 3072);
  gating gate = config_gate(from, "hidden_activation", "gelu_pytorch_tanh");
  layer_block *added = layer_add_block(layer, clipped ? &clipped_mlp_kind : &mlp_kind);
  added->input_norm = load_norm(from, "pre_feedforward_layernorm", hidden);
  added->output_norm = load_norm(from, "post_feedforward_layernorm", hidden);
  if (clipped) {
    clipped_mlp_block *own = (clipped_mlp_block *)added;
    own->activation = gate;
    own->gate = load_clipped(from, "mlp.gate_proj", width, hidden, NULL);
    own->up = load_clipped(from, "mlp.up_proj", width, hidden, NULL);
    own->down = load_clipped(from, "mlp.down_proj", hidden, width, NULL);
    return;
  }
  mlp_block *own = (mlp_block *)added;
  own->gate_up = load_matrix(
      from, (matrix_plan){"mlp.",
                          {{"gate_proj.linear", .rows = width}, {"up_proj.linear", .rows = width}},
                          hidden,
                          .gate = gate});
  own->down = load_linear(from, "mlp.down_proj.linear", hidden, width, false);
}

static void describe_tower_layers(loader *from, const char *root) {
  int heads = config_size_or(from, "num_attention_heads", HEAD_LIMIT, 12);
  if (config_size_or(from, "num_key_value_heads", HEAD_LIMIT, 12) != heads) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "num_key_value_heads", "must be that of the queries");
  }
  int head_size = config_size_or(from, "head_dim", HEAD_SIZE_LIMIT, 64);
  attention_spec spec = tower_attention(from, heads, head_size, 100, false);
  spec.scale = 1;
  spec.value_norm = true;
  bool clipped = config_flag(from, "use_clipped_linears");
  for (int i = 0; i < from->model->layer_count && from->result.code == STATUS_OK; i++) {
    layer_description *layer = enter_tower_layer(from, root, "encoder.layers", i);
    add_tower_attention(from, &spec, clipped, layer);
    add_tower_mlp(from, clipped, layer);
  }
}

void describe_gemma4_tower(tower_loader *self) {
  loader *from = &self->from;
  vision_tower *tower = self->tower;
  model_description *model = &tower->model;
  int hidden = model->hidden = config_size_or(from, "hidden_size", TOWER_WIDTH_LIMIT, 768);
  model->layer_count = config_size_or(from, "num_hidden_layers", LAYER_LIMIT, 16);
  model->layers = NEW_ARRAY(layer_description, model->layer_count);
  int merge = tower->merge_side =
      tower_agreed_size(from, "pooling_kernel_size", 3, self->processor->merge_side);
  int side = tower->patches.side =
      tower_agreed_size(from, "patch_size", 16, self->processor->patch_side);
  for (int i = 0; i < 3; i++) {  // The tower itself maps 0 and 1 to -1 and 1.
    tower->patches.scale[i] *= 2;
    tower->patches.offset[i] = 2 * tower->patches.offset[i] - 1;
  }
  describe_ends(self, (float)(sqrt(hidden) / (merge * merge)));
  model->epsilon = tower->pooled_epsilon;

  const char *projection = "patch_embedder.input_proj";
  const char *root = enter_scope_of(from, projection,
                                    (const char *[]){"model.vision_tower.", "vision_tower.", NULL});
  tower->patch_projections[0] = load_linear(from, projection, hidden, 3 * side * side, false);
  load_positions(self, "patch_embedder.position_embedding_table", "position_embedding_size", 10240,
                 false);
  if (config_flag(from, "standardize")) {
    tower->pool_center = load_vector(from, "std_bias", hidden);
    tower->pool_scale = load_vector(from, "std_scale", hidden);
  }
  if (root) describe_tower_layers(from, root);
}

void describe_gemma4_unified_tower(tower_loader *self) {
  loader *from = &self->from;
  vision_tower *tower = self->tower;
  int hidden = tower->model.hidden = config_size_or(from, "mm_embed_dim", TOWER_WIDTH_LIMIT, 3840);
  tower->model.epsilon = 1e-5F;  // of its layer norms, which no key gives
  tower->merge_side = 1;
  int side = tower->patches.side =
      tower_agreed_size(from, "patch_size", 16, self->processor->patch_side) *
      tower_agreed_size(from, "pooling_kernel_size", 3, self->processor->merge_side);
  describe_ends(self, 1);
  enter_scope_of(
      from, "patch_dense",
      (const char *[]){"model.vision_embedder.", "vision_embedder.", "model.embed_vision.", NULL});
  tower->patch_norm = load_layer_norm(from, "patch_ln1", 3 * side * side);
  tower->patch_projections[0] = load_linear(from, "patch_dense", hidden, 3 * side * side, true);
  tower->projected_norm = load_layer_norm(from, "patch_ln2", hidden);
  load_positions(self, "pos_embedding", "mm_posemb_size", 1120, !self->converted);
  tower->positioned_norm = load_layer_norm(from, "pos_norm", hidden);
}
