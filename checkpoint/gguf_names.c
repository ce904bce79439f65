// GGUF's names for tensors, in Hugging Face's words.

#include <string.h>

#include "checkpoint/container.h"

typedef struct {
  const char *gguf;
  const char *hub;
  const char *architecture;  // how its name starts; NULL: any
} renaming;

static const renaming model_names[] = {
    {"token_embd.", "model.embed_tokens.", NULL},
    {"output_norm.", "model.norm.", NULL},
    {"output.", "lm_head.", NULL},
};

// The first that starts a name applies.
static const renaming layer_names[] = {
    {"ffn_norm.", "pre_feedforward_layernorm.", "gemma"},
    {"pre_ffw_norm_2.", "pre_feedforward_layernorm_2.", "gemma4"},
    {"post_ffw_norm.", "post_feedforward_layernorm.", "gemma"},
    {"post_ffw_norm_1.", "post_feedforward_layernorm_1.", "gemma4"},
    {"post_ffw_norm_2.", "post_feedforward_layernorm_2.", "gemma4"},
    {"layer_output_scale.", "layer_scalar.", "gemma4"},
    {"ffn_gate_inp.scale", "router.scale", "gemma4"},
    {"ffn_down_exps.scale", "router.per_expert_scale", "gemma4"},
    {"ffn_gate_up_exps.", "ffn_gate_up_exps.",
     "gpt-oss"},  // its gate_up_proj is laid out otherwise
    {"ffn_gate_shexp.", "mlp.shared_experts.gate_proj.", "glm"},
    {"ffn_up_shexp.", "mlp.shared_experts.up_proj.", "glm"},
    {"ffn_down_shexp.", "mlp.shared_experts.down_proj.", "glm"},
    {"attn_norm.", "input_layernorm.", NULL},
    {"attn_q.", "self_attn.q_proj.", NULL},
    {"attn_k.", "self_attn.k_proj.", NULL},
    {"attn_v.", "self_attn.v_proj.", NULL},
    {"attn_output.", "self_attn.o_proj.", NULL},
    {"attn_q_norm.", "self_attn.q_norm.", NULL},
    {"attn_k_norm.", "self_attn.k_norm.", NULL},
    {"attn_sinks.", "self_attn.sinks.", NULL},
    {"post_attention_norm.", "post_attention_layernorm.", NULL},
    {"ffn_norm.", "post_attention_layernorm.", NULL},
    {"ffn_gate.", "mlp.gate_proj.", NULL},
    {"ffn_up.", "mlp.up_proj.", NULL},
    {"ffn_down.", "mlp.down_proj.", NULL},
    {"ffn_gate_inp.", "mlp.gate.", NULL},
    {"ffn_gate_exps.", "mlp.experts.gate_proj.", NULL},
    {"ffn_up_exps.", "mlp.experts.up_proj.", NULL},
    {"ffn_gate_up_exps.", "mlp.experts.gate_up_proj.", NULL},
    {"ffn_down_exps.", "mlp.experts.down_proj.", NULL},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias", NULL},
};

// A name that no renaming starts is kept.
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
