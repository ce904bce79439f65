// Qwen2 has biases on Q, K and V. Qwen3 has norms on Q and K instead, and Qwen3-MoE adds experts.

#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                  \
  {"max_position_embeddings", 32768}, {"max_window_layers", 28}, {"rms_norm_eps", 1e-6}, \
      {"rope_theta", 1e4}, {"sliding_window", 4096}

static const config_default qwen2_defaults[] = {SHARED_DEFAULTS, {0}};
static const config_default qwen3_defaults[] = {SHARED_DEFAULTS, {"head_dim", 128}, {0}};
static const config_default qwen3_moe_defaults[] = {
    SHARED_DEFAULTS,
    {"decoder_sparse_step", 1},
    {"num_experts_per_tok", 8},
    {"num_key_value_heads", 4},
    {0},
};

static int window_if(loader *from, bool slides) {
  if (!slides || !config_flag(from, "use_sliding_window")) return 0;
  return config_size_or(from, "sliding_window", CONTEXT_LIMIT, 0);
}

static int dense_window(loader *from, int index) {
  bool late = index >= json_number_value(config_get(from, "max_window_layers"));
  return window_if(from, layer_slides(from, index, late));
}

static void add_qwen3_attention(loader *from, layer_description *layer, int window) {
  bool biased = config_flag(from, "attention_bias");
  add_attention(
      from, layer,
      (attention_plan){
          .window = window, .qkv_bias = biased, .output_bias = biased, .head_norms = true});
}

static void add_qwen_mlp(loader *from, layer_description *layer) {
  add_mlp(from, layer, "post_attention_layernorm", config_gate(from, "hidden_act", "silu"), false);
}

static void describe_qwen2_layer(loader *from, int index, layer_description *layer) {
  add_attention(from, layer,
                (attention_plan){.window = dense_window(from, index), .qkv_bias = true});
  add_qwen_mlp(from, layer);
}

static void describe_qwen3_layer(loader *from, int index, layer_description *layer) {
  add_qwen3_attention(from, layer, dense_window(from, index));
  add_qwen_mlp(from, layer);
}

static bool has_experts(loader *from, int index) {
  const json_t *dense_layers = config_get(from, "mlp_only_layers");
  for (size_t i = 0; i < json_array_size(dense_layers); i++) {
    if (json_integer_value(json_array_get(dense_layers, i)) == index) return false;
  }
  return (index + 1) % config_size(from, "decoder_sparse_step", LAYER_LIMIT) == 0;
}

static void describe_qwen3_moe_layer(loader *from, int index, layer_description *layer) {
  add_qwen3_attention(from, layer, window_if(from, true));
  if (!has_experts(from, index)) {
    add_qwen_mlp(from, layer);
    return;
  }
  experts_plan plan = {
      .width = config_size(from, "moe_intermediate_size", WIDTH_LIMIT),
      .gate = config_gate(from, "hidden_act", "silu"),
  };
  add_usual_moe(from, layer, plan)->routing.renormalize = config_flag(from, "norm_topk_prob");
}

const family qwen2_family = {{"qwen2"}, qwen2_defaults, NULL, describe_qwen2_layer};
const family qwen3_family = {{"qwen3"}, qwen3_defaults, NULL, describe_qwen3_layer};
const family qwen3_moe_family = {{"qwen3_moe"}, qwen3_moe_defaults, NULL, describe_qwen3_moe_layer};
