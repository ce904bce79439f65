// The text model of Gemma 3: norms on both sides of each block that multiply by 1 + w, and five
// sliding layers to each global one, with a RoPE for each kind.

#include <math.h>

#include "model/families/family.h"

// Published configs leave out most keys, so these matter.
static const config_default defaults[] = {
    {"head_dim", 256},
    {"hidden_size", 2304},
    {"intermediate_size", 9216},
    {"max_position_embeddings", 131072},
    {"num_attention_heads", 8},
    {"num_hidden_layers", 26},
    {"num_key_value_heads", 4},
    {"query_pre_attn_scalar", 256},
    {"rms_norm_eps", 1e-6},
    {"rope_local_base_freq", 1e4},
    {"rope_theta", 1e6},
    {"sliding_window", 4096},
    {"sliding_window_pattern", 6},
    {"tie_word_embeddings", 1},
    {"vocab_size", 262208},
    {0},
};

// Brings older configs into the newer form. Their rope_scaling is for the global layers alone.
static void gather_rope_parameters(loader *from) {
  json_t *given = config_get(from, "rope_parameters");
  json_t *all = json_pack("{s{sf} s{}}", "sliding_attention", "rope_theta",
                          config_number(from, "rope_local_base_freq"), "full_attention");
  json_object_update_recursive(all, given);
  json_object_update(json_object_get(all, "full_attention"), config_get(from, "rope_scaling"));
  json_object_del(from->config, "rope_scaling");
  json_object_set_new(from->config, "rope_parameters", all);
}

static void describe_model(loader *from, model_description *model) {
  if (config_flag(from, "use_bidirectional_attention")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "use_bidirectional_attention",
                  "is set, but only causal models are supported");
  }
  if (config_flag(from, "attn_logit_softcapping")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "attn_logit_softcapping", "is not supported");
  }
  from->norm_offset = from->tensors.source->gguf.keys ? 0 : 1;  // GGUF's converter has added it
  model->embedding_scale = gemma_embedding_scale(model->hidden);
  model->logit_cap = (float)config_number_or(from, "final_logit_softcapping", 0);
  gather_rope_parameters(from);
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  int hidden = from->model->hidden;
  int pattern = config_size(from, "sliding_window_pattern", LAYER_LIMIT);
  bool slides = layer_slides(from, index, (index + 1) % pattern != 0);
  bool biased = config_flag(from, "attention_bias");
  attention_plan plan = {
      .window = slides ? config_size(from, "sliding_window", CONTEXT_LIMIT) : 0,
      .qkv_bias = biased,
      .output_bias = biased,
      .head_norms = true,
  };
  attention_block *attention = add_attention(from, layer, plan);
  attention->spec.scale = (float)(1 / sqrt(config_number(from, "query_pre_attn_scalar")));
  attention->base.output_norm = load_norm(from, "post_attention_layernorm", hidden);

  gating gate = config_gate(from, "hidden_activation", "gelu_pytorch_tanh");
  mlp_block *mlp = add_mlp(from, layer, "pre_feedforward_layernorm", gate, false);
  mlp->base.output_norm = load_norm(from, "post_feedforward_layernorm", hidden);
}

const family gemma3_family = {{"gemma3", "gemma3_text"}, defaults, describe_model, describe_layer};
