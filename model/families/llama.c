// Llama, and SmolLM2, which shares its config.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"max_position_embeddings", 2048},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 1e4},
    {0},
};

static void describe_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  add_llama_attention(from, layer);
  add_usual_mlp(from, layer, config_flag(from, "mlp_bias"));
}

const family llama_family = {{"llama"}, defaults, NULL, describe_layer};
