// Granite and Granite MoE: Llama and Mixtral, with multipliers on the embedding, the attention
// scores, the residual branches and the logits.

#include "model/families/family.h"

static const config_default dense_defaults[] = {
    {"max_position_embeddings", 2048},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 1e4},
    {0},
};

static const config_default moe_defaults[] = {
    {"max_position_embeddings", 2048},
    {"num_experts", 8},
    {"num_experts_per_tok", 2},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 1e4},
    {0},
};

static void describe_model(loader *from, model_description *model) {
  model->embedding_scale = (float)config_number_or(from, "embedding_multiplier", 1);
  model->branch_scale = (float)config_number_or(from, "residual_multiplier", 1);
  model->logit_scale = (float)(1 / config_number_or(from, "logits_scaling", 1));
}

static void add_granite_attention(loader *from, layer_description *layer) {
  attention_block *attention = add_llama_attention(from, layer);
  attention->spec.scale = (float)config_number_or(from, "attention_multiplier", 1);
}

static void describe_dense_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  add_granite_attention(from, layer);
  add_usual_mlp(from, layer, config_flag(from, "mlp_bias"));
}

static void describe_moe_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  add_granite_attention(from, layer);
  add_usual_moe(from, layer, (experts_plan){.gate = config_gate(from, "hidden_act", "silu")});
}

const family granite_family = {{"granite"}, dense_defaults, describe_model, describe_dense_layer};
const family granite_moe_family = {
    {"granitemoe"}, moe_defaults, describe_model, describe_moe_layer};
