// Attention and the dense feed-forward block.

#include <math.h>
#include <string.h>

#include "model/families/family.h"

bool layer_slides(loader *from, int index, bool without_layer_types) {
  const json_t *types = config_get(from, "layer_types");
  if (!types) return without_layer_types;
  const char *type = json_string_value(json_array_get(types, index));
  if (!type || json_array_size(types) != (size_t)from->model->layer_count) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "layer_types", "must name each of the %d layers",
                  from->model->layer_count);
    return false;
  }
  if (!strcmp(type, "sliding_attention")) return true;
  if (strcmp(type, "full_attention") != 0) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "layer_types", "has %s, which is not supported",
                  type);
  }
  return false;
}

static attention_block size_attention(loader *from, attention_plan plan) {
  attention_block block = {.window = plan.window, .value_from_key = plan.value_from_key};
  block.heads = config_size(from, "num_attention_heads", HEAD_LIMIT);
  block.kv_heads = plan.kv_heads
                       ? plan.kv_heads
                       : config_size_or(from, "num_key_value_heads", HEAD_LIMIT, block.heads);
  if (block.heads % block.kv_heads) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "num_key_value_heads",
                  "is %d, which does not divide the %d heads", block.kv_heads, block.heads);
  }
  block.head_size = plan.head_size ? plan.head_size
                                   : config_size_or(from, "head_dim", HEAD_SIZE_LIMIT,
                                                    from->model->hidden / block.heads);
  if (block.head_size < 2 || block.head_size > HEAD_SIZE_LIMIT || block.head_size % 2) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "head_dim",
                  "comes to %d, not an even number from 2 to %d", block.head_size, HEAD_SIZE_LIMIT);
    block.head_size = 2;
  }
  block.scale = (float)(1 / sqrt(block.head_size));
  return block;
}

attention_block load_attention(loader *from, attention_plan plan) {
  attention_block block = size_attention(from, plan);
  int hidden = from->model->hidden;
  int query_rows = block.heads * block.head_size;
  int key_rows = block.kv_heads * block.head_size;
  block.input_norm = load_vector(from, "input_layernorm", hidden);
  block.qkv = load_matrix(from, (matrix_plan){
                                    .scope = "self_attn.",
                                    .parts = {{"q_proj", query_rows},
                                              {"k_proj", key_rows},
                                              {plan.value_from_key ? NULL : "v_proj", key_rows}},
                                    .columns = hidden,
                                    .biased = plan.qkv_bias,
                                });
  block.output = load_linear(from, "self_attn.o_proj", hidden, query_rows, plan.output_bias);
  if (plan.head_norms) {
    block.query_norm = load_vector(from, "self_attn.q_norm", block.head_size);
    block.key_norm = load_vector(from, "self_attn.k_norm", block.head_size);
  }
  describe_rope(from, &block);
  return block;
}

gating config_gate(loader *from, const char *key, const char *absent) {
  const char *name = config_text_or(from, key, absent);
  if (!strcmp(name, "gelu_pytorch_tanh") || !strcmp(name, "gelu_new"))
    return (gating){.kind = GATE_GELU_TANH};
  if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0) {
    config_refuse(from, STATUS_UNIMPLEMENTED, key, "is %s, which is not supported", name);
  }
  return (gating){.kind = GATE_SILU};
}

feed_forward_block load_dense(loader *from, const char *norm, gating gate, bool biased) {
  int hidden = from->model->hidden;
  int width = config_size(from, "intermediate_size", WIDTH_LIMIT);
  feed_forward_block block = {.input_norm = load_vector(from, norm, hidden)};
  block.gate_up = load_matrix(from, (matrix_plan){
                                        .scope = "mlp.",
                                        .parts = {{"gate_proj", width}, {"up_proj", width}},
                                        .columns = hidden,
                                        .biased = biased,
                                        .gate = gate,
                                    });
  block.down = load_linear(from, "mlp.down_proj", hidden, width, biased);
  return block;
}
