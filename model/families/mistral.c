// Mistral, which is Llama with one window for all layers, and Mixtral, which adds experts.

#include "model/families/family.h"

static const config_default mistral_defaults[] = {
    {"max_position_embeddings", 131072},
    {"num_key_value_heads", 8},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 1e4},
    {"sliding_window", 4096},
    {0},
};

static const config_default mixtral_defaults[] = {
    {"max_position_embeddings", 131072},
    {"num_experts", 8},
    {"num_experts_per_tok", 2},
    {"num_key_value_heads", 8},
    {"rms_norm_eps", 1e-5},
    {"rope_theta", 1e6},
    {0},
};

static void add_windowed_attention(loader *from, layer_description *layer, bool slides) {
  int window = config_size_or(from, "sliding_window", CONTEXT_LIMIT, 0);
  add_attention(from, layer, (attention_plan){.window = slides ? window : 0});
}

static void describe_mistral_layer(loader *from, int index, layer_description *layer) {
  add_windowed_attention(from, layer, layer_slides(from, index, true));
  add_usual_mlp(from, layer, false);
}

static void describe_mixtral_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  add_windowed_attention(from, layer, true);
  add_usual_moe(from, layer, (experts_plan){.gate = config_gate(from, "hidden_act", "silu")});
}

const family mistral_family = {
    {"mistral", "ministral"}, mistral_defaults, NULL, describe_mistral_layer};
const family mixtral_family = {{"mixtral"}, mixtral_defaults, NULL, describe_mixtral_layer};
