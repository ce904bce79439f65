// GLM-4.5, 4.6 and 4.7, and their Air models. A few dense layers come first. The others have
// experts, chosen by sigmoid, beside a shared expert.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"first_k_dense_replace", 1},
    {"max_position_embeddings", 131072},
    {"n_group", 1},
    {"n_shared_experts", 1},
    {"norm_topk_prob", 1},
    {"num_experts_per_tok", 8},
    {"num_key_value_heads", 8},
    {"num_nextn_predict_layers", 1},
    {"partial_rotary_factor", 0.5},
    {"rms_norm_eps", 1e-5},
    {"rope_theta", 1e4},
    {"routed_scaling_factor", 1},
    {"topk_group", 1},
    {0},
};

static void describe_glm(loader *from, model_description *model) {
  (void)model;
  from->partial_rope = true;
}

static void add_experts(loader *from, layer_description *layer, gating gate) {
  experts_plan plan = {
      .norm = "post_attention_layernorm",
      .top_k_key = "num_experts_per_tok",
      .count = config_size(from, "n_routed_experts", EXPERT_LIMIT),
      .width = config_size(from, "moe_intermediate_size", WIDTH_LIMIT),
      .gate = gate,
  };
  moe_block *routed = add_moe(from, layer, plan);
  route_by_grouped_sigmoid(from, &routed->routing);

  int shared_count = config_count(from, "n_shared_experts", WIDTH_LIMIT / plan.width);
  if (!shared_count) return;
  mlp_block *shared =
      add_bare_mlp(from, layer, "mlp.shared_experts.", shared_count * plan.width, gate, false);
  shared->base.input_norm = routed->base.input_norm;
  shared->base.parallel = true;
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  add_attention(from, layer,
                (attention_plan){.qkv_bias = config_flag(from, "attention_bias"),
                                 .head_norms = config_flag(from, "use_qk_norm")});
  gating gate = config_gate(from, "hidden_act", "silu");
  if (index < config_count(from, "first_k_dense_replace", LAYER_LIMIT)) {
    add_mlp(from, layer, "post_attention_layernorm", gate, false);
  } else {
    add_experts(from, layer, gate);
  }
}

const family glm4_moe_family = {{"glm4_moe"}, defaults, describe_glm, describe_layer};
