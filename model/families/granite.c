// Dense Granite: Llama with multipliers on the embedding, the scores, the branches and the logits.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"max_position_embeddings", 2048},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 1e4},
    {0},
};

void describe_granite_multipliers(loader *from, model_description *model) {
  model->embedding_scale = (float)config_number_or(from, "embedding_multiplier", 1);
  model->branch_scale = (float)config_number_or(from, "residual_multiplier", 1);
  model->logit_scale = (float)(1 / config_number_or(from, "logits_scaling", 1));
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  attention_block *attention = add_llama_attention(from, layer);
  attention->spec.scale = (float)config_number_or(from, "attention_multiplier", 1);
  add_usual_mlp(from, layer, config_flag(from, "mlp_bias"));
}

const family granite_family = {{"granite"}, defaults, describe_granite_multipliers, describe_layer};
