// Nemotron-H, and Nemotron 3, which has its design. A layer does one thing: Mamba-2, attention
// without RoPE, or an ungated MLP or experts.

#include <string.h>

#include "model/families/family.h"

static const config_default defaults[] = {
    {"conv_kernel", 4},
    {"head_dim", 128},
    {"layer_norm_epsilon", 1e-5},
    {"mamba_head_dim", 64},
    {"max_position_embeddings", 4096},
    {"n_group", 1},
    {"n_groups", 8},
    {"norm_topk_prob", 1},
    {"num_experts_per_tok", 2},
    {"num_key_value_heads", 8},
    {"routed_scaling_factor", 1},
    {"ssm_state_size", 128},
    {"topk_group", 1},
    {"use_conv_bias", 1},
    // Placeholders: `describe_model` takes these two from other keys.
    {"num_hidden_layers", 1},
    {"rms_norm_eps", 1},
    {0},
};

static void add_plain_attention(loader *from, layer_description *layer) {
  add_attention(from, layer,
                (attention_plan){.scope = "mixer.", .norm = "norm", .without_rope = true});
}

static mlp_block *add_ungated_mlp(loader *from, layer_description *layer, const char *scope,
                                  const char *width_key) {
  return add_bare_mlp(from, layer, scope, config_size(from, width_key, WIDTH_LIMIT), (gating){0},
                      false);
}

static void add_dense_mlp(loader *from, layer_description *layer) {
  add_ungated_mlp(from, layer, "mixer.", "intermediate_size")->base.input_norm =
      load_norm(from, "norm", from->model->hidden);
}

static void load_banks(loader *from, moe_block *self, int columns) {
  static const struct {
    const char *scope;
    bank_layout layout;
    const char *up, *down;
  } layouts[] = {
      {"mixer.switch_mlp.", BANK_STACKED, "fc1", "fc2"},
      {"mixer.experts.", BANK_STACKED, "up_proj", "down_proj"},
      {"mixer.experts.", BANK_PER_EXPERT, "up_proj", "down_proj"},
  };
  int width = config_size(from, "moe_intermediate_size", WIDTH_LIMIT);
  for (size_t i = 0; i < COUNT_OF(layouts); i++) {
    matrix_plan bank = {layouts[i].scope,
                        {{layouts[i].up, .rows = width}},
                        columns,
                        layouts[i].layout,
                        .experts = self->routing.experts};
    if (i + 1 < COUNT_OF(layouts) && !has_matrix(from, bank)) continue;
    self->gate_up = load_matrix(from, bank);
    bank.parts[0] = (part_plan){layouts[i].down, .rows = columns};
    bank.columns = width;
    self->down = load_matrix(from, bank);
    return;
  }
}

static void add_experts(loader *from, layer_description *layer) {
  int hidden = from->model->hidden;
  moe_block *self = layer_add_block(layer, &moe_kind);
  // In GGUF, the MTP layer's experts share a block with its attention.
  const char *folded = "post_attention_layernorm";
  bool is_folded = has_module(from, folded);
  self->base.input_norm = load_norm(from, is_folded ? folded : "norm", hidden);
  self->routing.experts = config_size(from, "n_routed_experts", EXPERT_LIMIT);
  self->routing.top_k = config_size(from, "num_experts_per_tok", self->routing.experts);
  route_by_grouped_sigmoid(from, &self->routing);
  self->router = load_linear(from, "mixer.gate", self->routing.experts, hidden, false);
  int latent = config_size_or(from, "moe_latent_size", WIDTH_LIMIT, 0);
  load_banks(from, self, latent ? latent : hidden);
  if (latent) {
    self->to_latent = load_linear(from, "mixer.fc1_latent_proj", latent, hidden, false);
    self->from_latent = load_linear(from, "mixer.fc2_latent_proj", hidden, latent, false);
  }
  layer_block *shared =
      &add_ungated_mlp(from, layer, "mixer.shared_experts.", "moe_shared_expert_intermediate_size")
           ->base;
  shared->input_norm = self->base.input_norm;
  shared->parallel = true;
}

// A kind's letter in hybrid_override_pattern, and its names in layers_block_type.
static const struct {
  char letter;
  const char *name, *older_name;
  void (*add)(loader *from, layer_description *layer);
} kinds[] = {
    {'M', "linear_attention", "mamba", add_mamba},
    {'*', "full_attention", "attention", add_plain_attention},
    {'E', "moe", "moe", add_experts},
    {'-', "mlp", "mlp", add_dense_mlp},
};

static const char *kinds_key(loader *from) {
  return config_get(from, "layers_block_type") ? "layers_block_type" : "hybrid_override_pattern";
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  const json_t *all = config_get(from, kinds_key(from));
  const char *name = json_string_value(json_array_get(all, index));
  for (size_t i = 0; i < COUNT_OF(kinds); i++) {
    if (name ? !strcmp(name, kinds[i].name) || !strcmp(name, kinds[i].older_name)
             : json_is_string(all) && json_string_value(all)[index] == kinds[i].letter) {
      kinds[i].add(from, layer);
      return;
    }
  }
  config_refuse(from, STATUS_UNIMPLEMENTED, kinds_key(from),
                "gives layer %d a kind that is not supported", index);
}

// time_step_min is only where training started: the model's own code does not clamp at it.
static void check_settings(loader *from) {
  static const char *const flags[] = {"mamba_proj_bias", "mlp_bias", "sliding_window", "use_bias"};
  for (size_t i = 0; i < COUNT_OF(flags); i++) {
    if (config_flag(from, flags[i]))
      config_refuse(from, STATUS_UNIMPLEMENTED, flags[i], "is not supported");
  }
  config_expect(from, "mlp_hidden_act", "relu2", NULL);
  const json_t *limits = config_get(from, "time_step_limit");
  const json_t *greatest = json_array_get(limits, 1);
  if (json_number_value(json_array_get(limits, 0)) > 0 ||
      (json_is_number(greatest) && json_number_value(greatest) < 1e30)) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "time_step_limit", "must be from 0 to infinity");
  }
}

static void describe_model(loader *from, model_description *model) {
  check_settings(from);
  const json_t *all = config_get(from, kinds_key(from));
  size_t layers = json_array_size(all) + json_string_length(all);
  if (layers < 1 || layers > LAYER_LIMIT) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, kinds_key(from), "must name from 1 to %d layers",
                  LAYER_LIMIT);
    layers = 1;
  }
  model->layer_count = (int)layers;
  model->epsilon = (float)config_number(from, "layer_norm_epsilon");
  from->embedding_name = "embeddings";
  from->final_norm_name = "norm_f";
}

const family nemotron_h_family = {{"nemotron_h"}, defaults, describe_model, describe_layer};
