// Granite MoE: Mixtral with multipliers on the embedding, the scores, the branches and the logits.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"max_position_embeddings", 2048},
    {"num_experts", 8},
    {"num_experts_per_tok", 2},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 1e4},
    {0},
};

static void describe_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  attention_block *attention = add_llama_attention(from, layer);
  attention->spec.scale = (float)config_number_or(from, "attention_multiplier", 1);
  add_usual_moe(from, layer, (experts_plan){.gate = config_gate(from, "hidden_act", "silu")});
}

const family granite_moe_family = {
    {"granitemoe"}, defaults, describe_granite_multipliers, describe_layer};
