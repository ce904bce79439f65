// gpt-oss: attention sinks, a window on even layers, biases everywhere, and a clamped gate.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"attention_bias", 1},
    {"head_dim", 64},
    {"max_position_embeddings", 131072},
    {"num_experts_per_tok", 4},
    {"num_key_value_heads", 8},
    {"rms_norm_eps", 1e-5},
    {"rope_theta", 150000},
    {"sliding_window", 128},
    {"swiglu_limit", 7},
    {0},
};

static void describe_model(loader *from, model_description *model) {
  (void)model;
  if (config_get(from, "rope_parameters")) return;
  json_object_set_new(from->config, "rope_parameters",
                      json_pack("{ss sf sb si}", "rope_type", "yarn", "factor", 32.0, "truncate",
                                false, "original_max_position_embeddings", 4096));
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  bool biased = config_flag(from, "attention_bias");
  bool slides = layer_slides(from, index, index % 2 == 0);
  int window = slides ? config_size(from, "sliding_window", CONTEXT_LIMIT) : 0;
  attention_spec *spec =
      &add_attention(from, layer,
                     (attention_plan){.window = window, .qkv_bias = biased, .output_bias = biased})
           ->spec;
  spec->sinks = load_vector(from, "self_attn.sinks", spec->heads);

  gating gate = {GATE_CLAMPED, (float)config_number(from, "swiglu_limit")};
  add_usual_moe(from, layer, (experts_plan){.gate = gate, .biased = true, .interleaved = true});
}

const family gpt_oss_family = {{"gpt_oss"}, defaults, describe_model, describe_layer};
