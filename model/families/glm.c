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

static void describe_layer(loader *from, int index, layer_description *layer) {
  add_attention(from, layer,
                (attention_plan){.qkv_bias = config_flag(from, "attention_bias"),
                                 .head_norms = config_flag(from, "use_qk_norm")});
  add_mlp_or_experts(from, layer, index < config_count(from, "first_k_dense_replace", LAYER_LIMIT));
}

const family glm4_moe_family = {{"glm4_moe"}, defaults, describe_glm, describe_layer};
