// Translates GGUF's names for tensors into Hugging Face's.

#include <string.h>

#include "checkpoint/container.h"

typedef struct {
  const char *gguf;
  const char *hub;
  const char *architecture;  // a prefix of the architectures that it applies to; NULL: any
} renaming;

static const renaming model_names[] = {
    {"token_embd.", "model.embeddings.", "nemotron"},
    {"output_norm.", "model.norm_f.", "nemotron"},
    {"per_layer_token_embd.", "model.embed_tokens_per_layer.", "gemma4"},
    {"per_layer_model_proj.", "model.per_layer_model_projection.", "gemma4"},
    {"per_layer_proj_norm.", "model.per_layer_projection_norm.", "gemma4"},
    {"token_embd.", "model.embed_tokens.", NULL},
    {"output_norm.", "model.norm.", NULL},
    {"output.", "lm_head.", NULL},
};

// The first entry whose GGUF name is a prefix of the tensor's applies.
static const renaming layer_names[] = {
    {"ffn_norm.", "pre_feedforward_layernorm.", "gemma"},
    {"pre_ffw_norm_2.", "pre_feedforward_layernorm_2.", "gemma4"},
    {"post_ffw_norm.", "post_feedforward_layernorm.", "gemma"},
    {"post_ffw_norm_1.", "post_feedforward_layernorm_1.", "gemma4"},
    {"post_ffw_norm_2.", "post_feedforward_layernorm_2.", "gemma4"},
    {"layer_output_scale.", "layer_scalar.", "gemma4"},
    {"inp_gate.", "per_layer_input_gate.", "gemma4"},
    {"proj.", "per_layer_projection.", "gemma4"},
    {"post_norm.", "post_per_layer_input_norm.", "gemma4"},
    {"ffn_gate_inp.scale", "router.scale", "gemma4"},
    {"ffn_down_exps.scale", "router.per_expert_scale", "gemma4"},
    // Kept, and so refused: gpt-oss's gate_up_proj is laid out otherwise.
    {"ffn_gate_up_exps.", "ffn_gate_up_exps.", "gpt-oss"},
    {"attn_qkv.", "linear_attn.in_proj_qkv.", "qwen3"},
    {"attn_gate.", "linear_attn.in_proj_z.", "qwen3"},
    {"ssm_in.", "linear_attn.in_proj_qkvz.", "qwen3"},
    {"ssm_beta.", "linear_attn.in_proj_b.", "qwen3"},
    {"ssm_alpha.", "linear_attn.in_proj_a.", "qwen3"},
    {"ssm_ba.", "linear_attn.in_proj_ba.", "qwen3"},
    {"ssm_conv1d.", "linear_attn.conv1d.", "qwen3"},
    {"ssm_dt.bias", "linear_attn.dt_bias", "qwen3"},
    {"ssm_norm.", "linear_attn.norm.", "qwen3"},
    {"ssm_out.", "linear_attn.out_proj.", "qwen3"},
    {"ffn_gate_shexp.", "mlp.shared_expert.gate_proj.", "qwen3"},
    {"ffn_up_shexp.", "mlp.shared_expert.up_proj.", "qwen3"},
    {"ffn_down_shexp.", "mlp.shared_expert.down_proj.", "qwen3"},
    {"ffn_gate_inp_shexp.", "mlp.shared_expert_gate.", "qwen3"},
    {"attn_norm.", "norm.", "nemotron"},
    {"attn_q.", "mixer.q_proj.", "nemotron"},
    {"attn_k.", "mixer.k_proj.", "nemotron"},
    {"attn_v.", "mixer.v_proj.", "nemotron"},
    {"attn_output.", "mixer.o_proj.", "nemotron"},
    {"ssm_in.", "mixer.in_proj.", "nemotron"},
    {"ssm_conv1d.", "mixer.conv1d.", "nemotron"},
    {"ssm_dt.bias", "mixer.dt_bias", "nemotron"},
    {"ssm_d", "mixer.D", "nemotron"},
    {"ssm_norm.", "mixer.norm.", "nemotron"},
    {"ssm_out.", "mixer.out_proj.", "nemotron"},
    {"ffn_up.", "mixer.up_proj.", "nemotron"},
    {"ffn_down.", "mixer.down_proj.", "nemotron"},
    {"ffn_gate_inp.", "mixer.gate.", "nemotron"},
    {"exp_probs_b.bias", "mixer.gate.e_score_correction_bias", "nemotron"},
    {"ffn_up_exps.", "mixer.experts.up_proj.", "nemotron"},
    {"ffn_down_exps.", "mixer.experts.down_proj.", "nemotron"},
    {"ffn_up_shexp.", "mixer.shared_experts.up_proj.", "nemotron"},
    {"ffn_down_shexp.", "mixer.shared_experts.down_proj.", "nemotron"},
    {"ffn_latent_down.", "mixer.fc1_latent_proj.", "nemotron"},
    {"ffn_latent_up.", "mixer.fc2_latent_proj.", "nemotron"},
    {"attn_norm.", "input_layernorm.", NULL},
    {"attn_q.", "self_attn.q_proj.", NULL},
    {"attn_k.", "self_attn.k_proj.", NULL},
    {"attn_v.", "self_attn.v_proj.", NULL},
    {"attn_output.", "self_attn.o_proj.", NULL},
    {"attn_q_norm.", "self_attn.q_norm.", NULL},
    {"attn_k_norm.", "self_attn.k_norm.", NULL},
    {"attn_q_a.", "self_attn.q_a_proj.", NULL},
    {"attn_q_a_norm.", "self_attn.q_a_layernorm.", NULL},
    {"attn_q_b.", "self_attn.q_b_proj.", NULL},
    {"attn_kv_a_mqa.", "self_attn.kv_a_proj_with_mqa.", NULL},
    {"attn_kv_a_norm.", "self_attn.kv_a_layernorm.", NULL},
    {"attn_kv_b.", "self_attn.kv_b_proj.", NULL},
    {"attn_k_b.", "self_attn.embed_q.", NULL},
    {"attn_v_b.", "self_attn.unembed_out.", NULL},
    {"indexer.attn_k.", "self_attn.indexer.wk.", NULL},
    {"indexer.attn_q_b.", "self_attn.indexer.wq_b.", NULL},
    {"indexer.k_norm.", "self_attn.indexer.k_norm.", NULL},
    {"indexer.proj.", "self_attn.indexer.weights_proj.", NULL},
    {"attn_sinks.", "self_attn.sinks.", NULL},
    {"post_attention_norm.", "post_attention_layernorm.", NULL},
    {"ffn_norm.", "post_attention_layernorm.", NULL},
    {"ffn_gate.", "mlp.gate_proj.", NULL},
    {"ffn_up.", "mlp.up_proj.", NULL},
    {"ffn_down.", "mlp.down_proj.", NULL},
    {"ffn_gate_inp.", "mlp.gate.", NULL},
    {"ffn_gate_shexp.", "mlp.shared_experts.gate_proj.", NULL},
    {"ffn_up_shexp.", "mlp.shared_experts.up_proj.", NULL},
    {"ffn_down_shexp.", "mlp.shared_experts.down_proj.", NULL},
    {"ffn_gate_exps.", "mlp.experts.gate_proj.", NULL},
    {"ffn_up_exps.", "mlp.experts.up_proj.", NULL},
    {"ffn_gate_up_exps.", "mlp.experts.gate_up_proj.", NULL},
    {"ffn_down_exps.", "mlp.experts.down_proj.", NULL},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias", NULL},
};

// A name that matches no entry is kept.
static char *rename_with(const renaming *names, size_t count, const char *architecture,
                         const char *name) {
  for (const renaming *next = names; next < names + count; next++) {
    size_t length = strlen(next->gguf);
    if (next->architecture && strstr(architecture, next->architecture) != architecture) continue;
    if (!strncmp(name, next->gguf, length)) return format_string("%s%s", next->hub, name + length);
  }
  return format_string("%s", name);
}

char *gguf_tensor_key(const char *architecture, const char *name) {
  const char *layer = strncmp(name, "blk.", strlen("blk.")) ? NULL : name + strlen("blk.");
  const char *dot = layer ? strchr(layer, '.') : NULL;
  if (!dot) return rename_with(model_names, COUNT_OF(model_names), architecture, name);
  char *inner = rename_with(layer_names, COUNT_OF(layer_names), architecture, dot + 1);
  char *key = format_string("model.layers.%.*s.%s", (int)(dot - layer), layer, inner);
  free(inner);
  return key;
}
