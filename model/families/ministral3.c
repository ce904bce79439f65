// The text model of Mistral 3: Mistral with YaRN, and queries that grow with their position.
// Mistral Small 3.1 and 3.2 name plain Mistral as theirs.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"head_dim", 128},          {"max_position_embeddings", 262144},
    {"num_key_value_heads", 8}, {"rms_norm_eps", 1e-5},
    {"rope_theta", 1e4},        {0},
};

static void describe_model(loader *from, model_description *model) {
  (void)model;
  if (config_get(from, "rope_parameters")) return;
  json_object_set_new(from->config, "rope_parameters",
                      json_pack("{ss sf sf si sf sf sf}", "rope_type", "yarn", "rope_theta", 1e6,
                                "factor", 16.0, "original_max_position_embeddings", 16384, "mscale",
                                1.0, "mscale_all_dim", 1.0, "llama_4_scaling_beta", 0.1));
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  attention_plan plan = {.window = config_size_or(from, "sliding_window", CONTEXT_LIMIT, 0)};
  rope_spec *rope = &add_attention(from, layer, plan)->spec.rope;
  from->section = config_get(from, rope_key(from));
  if (config_flag(from, "llama_4_scaling_beta")) {
    rope->growth = (float)config_number(from, "llama_4_scaling_beta");
    rope->growth_period = rope_original_context(from);
  }
  from->section = NULL;
  add_usual_mlp(from, layer, false);
}

const family ministral3_family = {{"ministral3"}, defaults, describe_model, describe_layer};
