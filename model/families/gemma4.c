// Gemma 4: norms on both sides of each block, sliding and global layers with unlike heads, and in
// the MoE sizes a dense branch beside the experts. E2B and E4B have per-layer embeddings, and their
// last layers read the keys and values of earlier ones.

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/blocks/layer_input.h"
#include "model/families/family.h"

static const config_default defaults[] = {
    {"global_head_dim", 512},
    {"head_dim", 256},
    {"max_position_embeddings", 131072},
    {"num_key_value_heads", 4},
    {"rms_norm_eps", 1e-6},
    {"sliding_window", 512},
    {"tie_word_embeddings", 1},
    {0},
};

static const config_default unified_defaults[] = {
    {"global_head_dim", 512},
    {"head_dim", 256},
    {"max_position_embeddings", 262144},
    {"num_key_value_heads", 4},
    {"rms_norm_eps", 1e-6},
    {"sliding_window", 1024},
    {"tie_word_embeddings", 1},
    {0},
};

float gemma_embedding_scale(int hidden) {
  int exponent;
  double fraction = frexp(sqrt(hidden), &exponent);
  return (float)ldexp(rint(fraction * 256), exponent - 8);
}

static void describe_any_model(loader *from, model_description *model) {
  if (!strcmp(config_text_or(from, "use_bidirectional_attention", ""), "all")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "use_bidirectional_attention",
                  "is all, but only causal models are supported");
  }
  model->embedding_scale = gemma_embedding_scale(model->hidden);
  model->logit_cap = (float)config_number_or(from, "final_logit_softcapping", 0);
  if (config_get(from, "rope_parameters")) return;
  json_object_set_new(
      from->config, "rope_parameters",
      json_pack("{s{sf} s{sf ss sf}}", "sliding_attention", "rope_theta", 1e4, "full_attention",
                "rope_theta", 1e6, "rope_type", "proportional", "partial_rotary_factor", 0.25));
}

static void describe_model(loader *from, model_description *model) {
  from->layer_input_size = config_count(from, "hidden_size_per_layer_input", HEAD_SIZE_LIMIT);
  from->shared_kv_layers = config_count(from, "num_kv_shared_layers", model->layer_count - 1);
  describe_any_model(from, model);
}

// A layer's entry in per_layer_config, whose keys may be padded with zeros.
static const json_t *find_overrides(const json_t *per_layer, int index) {
  const json_t *found = NULL;
  for (int digits = 1; digits <= 4 && !found; digits++) {
    char key[16];
    snprintf(key, sizeof key, "%0*d", digits, index);
    found = json_object_get(per_layer, key);
  }
  return found;
}

static bool is_sliding(loader *from, int index) {
  return layer_slides(from, index, index % 6 != 5) && index != from->model->layer_count - 1;
}

// Whether the layer reads another's keys and values. In an assistant, whose `shared_kv_layers` is
// 0, every layer reads the target's.
static bool shares_kv(loader *from, int index) {
  const model_description *model = from->model;
  return config_flag(from, "num_kv_shared_layers") &&
         (!from->shared_kv_layers || index >= model->layer_count - from->shared_kv_layers);
}

// Points the block at the cache of the last layer of its kind that has one of its own.
static void share_keys(loader *from, int index, attention_block *own) {
  model_description *model = from->model;
  int source = model->layer_count - from->shared_kv_layers - 1;
  while (source >= 0 && is_sliding(from, source) != is_sliding(from, index)) source--;
  const attention_block *keys =
      source < 0 ? NULL : (const attention_block *)model->layers[source].blocks[0];
  if (!keys || keys->spec.kv_heads != own->spec.kv_heads ||
      keys->spec.head_size != own->spec.head_size || keys->spec.window != own->spec.window) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "num_kv_shared_layers",
                  "leaves layer %d no earlier one of its kind and shape", index);
    return;
  }
  own->base.state = keys->base.state;
  model->state_count--;

  // Some checkpoints still have these tensors.
  static const char *const unused[] = {"k_proj", "v_proj", "k_norm"};
  for (size_t i = 0; i < COUNT_OF(unused); i++) {
    char *prefix = format_string("%sself_attn.%s.", from->scope, unused[i]);
    tensor_index_pass_over(&from->tensors, prefix);
    free(prefix);
  }
}

static void add_gemma_attention(loader *from, int index, layer_description *layer) {
  bool slides = is_sliding(from, index);
  bool biased = config_flag(from, "attention_bias");
  attention_plan plan = {
      .window = slides ? config_size(from, "sliding_window", CONTEXT_LIMIT) : 0,
      .qkv_bias = biased,
      .output_bias = biased,
      .head_norms = true,
      .shares_kv = shares_kv(from, index),
      .value_from_key = !slides && config_flag(from, "attention_k_eq_v"),
  };
  if (!slides && !config_get(from, "per_layer_config")) {
    plan.head_size = config_size(from, "global_head_dim", HEAD_SIZE_LIMIT);
    if (plan.value_from_key)
      plan.kv_heads = config_size_or(from, "num_global_key_value_heads", HEAD_LIMIT, 0);
  }
  attention_block *added = add_attention(from, layer, plan);
  if (plan.shares_kv && from->shared_kv_layers) share_keys(from, index, added);
  added->spec.scale = 1;
  added->spec.value_norm = true;
  added->spec.bidirectional =
      slides && !strcmp(config_text_or(from, "use_bidirectional_attention", ""), "vision");
  added->base.output_norm = load_norm(from, "post_attention_layernorm", from->model->hidden);
}

static moe_block *add_experts(loader *from, gating gate, layer_description *layer) {
  int hidden = from->model->hidden;
  experts_plan plan = {"pre_feedforward_layernorm_2", "top_k_experts", .gate = gate};
  plan.count = config_size(from, "num_experts", EXPERT_LIMIT);
  plan.width = config_size(from, "moe_intermediate_size", WIDTH_LIMIT);
  moe_block *experts = add_moe(from, layer, plan);
  experts->base.parallel = true;
  experts->base.output_norm = load_norm(from, "post_feedforward_layernorm_2", hidden);
  experts->routing.expert_scale = load_vector(from, "router.per_expert_scale", plan.count);
  vector *norm = experts->router_norm = load_vector(from, "router.scale", hidden);
  for (int i = 0; i < norm->length; i++) norm->values[i] = (float)(norm->values[i] / sqrt(hidden));
  return experts;
}

static layer_block *add_layer_input(loader *from, int index, gating gate,
                                    layer_description *layer) {
  int hidden = from->model->hidden, size = from->layer_input_size;
  layer_input_block *self = layer_add_block(layer, &layer_input_kind);
  self->layer = index;
  self->activation = gate;
  self->gate = load_linear(from, "per_layer_input_gate", size, hidden, false);
  self->output = load_linear(from, "per_layer_projection", hidden, size, false);
  self->base.output_norm = load_norm(from, "post_per_layer_input_norm", hidden);
  return &self->base;
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  int hidden = from->model->hidden;
  from->section = find_overrides(config_get(from, "per_layer_config"), index);
  add_gemma_attention(from, index, layer);

  gating gate = config_gate(from, "hidden_activation", "gelu_pytorch_tanh");
  bool doubles =
      from->shared_kv_layers && shares_kv(from, index) && config_flag(from, "use_double_wide_mlp");
  int width = config_size(from, "intermediate_size", WIDTH_LIMIT) << doubles;
  layer_block *last = &add_bare_mlp(from, layer, "mlp.", width, gate, false)->base;
  last->input_norm = load_norm(from, "pre_feedforward_layernorm", hidden);
  if (config_flag(from, "enable_moe_block")) {
    last->output_norm = load_norm(from, "post_feedforward_layernorm_1", hidden);
    last = &add_experts(from, gate, layer)->base;
  }
  last->sum_norm = load_norm(from, "post_feedforward_layernorm", hidden);
  if (from->layer_input_size) last = add_layer_input(from, index, gate, layer);
  last->scalar = load_scalar(from, "layer_scalar");
  from->section = NULL;
}

const family gemma4_family = {{"gemma4", "gemma4_text"}, defaults, describe_model, describe_layer};
const family gemma4_assistant_family = {
    {"gemma4_assistant"}, defaults, describe_any_model, describe_layer};
const family gemma4_unified_family = {
    {"gemma4_unified", "gemma4_unified_text"}, unified_defaults, describe_model, describe_layer};
