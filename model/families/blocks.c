// Attention and the dense MLP, from the tensors and keys that most families share.

#include <math.h>
#include <string.h>

#include "model/families/family.h"

bool layer_is(loader *from, int index, const char *other_type, bool without_layer_types) {
  const json_t *types = config_get(from, "layer_types");
  if (!types) return without_layer_types;
  const char *type = json_string_value(json_array_get(types, index));
  if (!type || json_array_size(types) != (size_t)from->model->layer_count) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "layer_types", "must name each of the %d layers",
                  from->model->layer_count);
    return false;
  }
  if (!strcmp(type, other_type)) return true;
  if (strcmp(type, "full_attention") != 0) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "layer_types", "has %s, which is not supported",
                  type);
  }
  return false;
}

bool layer_slides(loader *from, int index, bool without_layer_types) {
  return layer_is(from, index, "sliding_attention", without_layer_types);
}

static attention_spec size_attention(loader *from, attention_plan plan) {
  attention_spec spec = {
      .window = plan.window, .value_from_key = plan.value_from_key, .shares_kv = plan.shares_kv};
  spec.heads = config_size(from, "num_attention_heads", HEAD_LIMIT);
  spec.kv_heads = plan.kv_heads
                      ? plan.kv_heads
                      : config_size_or(from, "num_key_value_heads", HEAD_LIMIT, spec.heads);
  if (spec.heads % spec.kv_heads) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "num_key_value_heads",
                  "is %d, which does not divide the %d heads", spec.kv_heads, spec.heads);
  }
  spec.head_size = plan.head_size ? plan.head_size
                                  : config_size_or(from, "head_dim", HEAD_SIZE_LIMIT,
                                                   from->model->hidden / spec.heads);
  if (spec.head_size < 2 || spec.head_size > HEAD_SIZE_LIMIT || spec.head_size % 2) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "head_dim",
                  "comes to %d, not an even number from 2 to %d", spec.head_size, HEAD_SIZE_LIMIT);
    spec.head_size = 2;
  }
  spec.scale = (float)(1 / sqrt(spec.head_size));
  return spec;
}

// In a gated q_proj, each head's queries are followed by as many gates. The caller frees `row_map`.
static part_plan plan_half_of_heads(const attention_spec *spec, int half) {
  int rows = spec->heads * spec->head_size;
  int32_t *order = NEW_ARRAY(int32_t, rows);
  for (int i = 0; i < rows; i++) order[i] = i + (i / spec->head_size + half) * spec->head_size;
  return (part_plan){"q_proj", rows, 2 * rows, .row_map = order};
}

attention_block *add_attention(loader *from, layer_description *layer, attention_plan plan) {
  attention_block *self = layer_add_block(layer, &attention_kind);
  attention_spec *spec = &self->spec;
  *spec = size_attention(from, plan);
  int hidden = from->model->hidden;
  int query_rows = spec->heads * spec->head_size;
  int key_rows = spec->kv_heads * spec->head_size;
  self->base.state = from->model->state_count++;
  self->base.input_norm = load_norm(from, plan.norm ? plan.norm : "input_layernorm", hidden);
  matrix_plan qkv = {
      .scope = plan.scope ? plan.scope : "self_attn.",
      .parts = {{"q_proj", query_rows},
                {plan.shares_kv ? NULL : "k_proj", key_rows},
                {plan.shares_kv || plan.value_from_key ? NULL : "v_proj", key_rows}},
      .columns = plan.input_width ? plan.input_width : hidden,
      .biased = plan.qkv_bias,
  };
  if (plan.gated) {
    matrix_plan gate = {qkv.scope, {plan_half_of_heads(spec, 1)}, hidden, .biased = qkv.biased};
    self->gate = load_matrix(from, gate);
    free((void *)gate.parts[0].row_map);
    qkv.parts[0] = plan_half_of_heads(spec, 0);
  }
  self->qkv = load_matrix(from, qkv);
  free((void *)qkv.parts[0].row_map);
  self->output = load_matrix(
      from, (matrix_plan){
                qkv.scope, {{"o_proj", .rows = hidden}}, query_rows, .biased = plan.output_bias});
  if (plan.head_norms) {
    spec->query_norm = load_norm(from, "self_attn.q_norm", spec->head_size);
    if (!plan.shares_kv) spec->key_norm = load_norm(from, "self_attn.k_norm", spec->head_size);
  }
  spec->rope = plan.without_rope ? (rope_spec){.scale = 1}
                                 : describe_rope(from, spec->head_size, plan.window > 0);

  // A window that holds the whole context needs no pool of its own.
  if (spec->window >= from->model->context) spec->window = 0;
  return self;
}

attention_block *add_llama_attention(loader *from, layer_description *layer) {
  bool biased = config_flag(from, "attention_bias");
  return add_attention(from, layer, (attention_plan){.qkv_bias = biased, .output_bias = biased});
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

mlp_block *add_bare_mlp(loader *from, layer_description *layer, const char *scope, int width,
                        gating gate, bool biased) {
  int hidden = from->model->hidden;
  bool gated = gate.kind != GATE_NONE;
  mlp_block *self = layer_add_block(layer, &mlp_kind);
  self->gate_up = load_matrix(from, (matrix_plan){
                                        .scope = scope,
                                        .parts = {{gated ? "gate_proj" : "up_proj", width},
                                                  {gated ? "up_proj" : NULL, width}},
                                        .columns = hidden,
                                        .biased = biased,
                                        .gate = gate,
                                    });
  self->down = load_matrix(
      from, (matrix_plan){scope, {{"down_proj", .rows = hidden}}, width, .biased = biased});
  return self;
}

mlp_block *add_mlp(loader *from, layer_description *layer, const char *norm, gating gate,
                   bool biased) {
  int width = config_size(from, "intermediate_size", WIDTH_LIMIT);
  vector *input_norm = load_norm(from, norm, from->model->hidden);
  mlp_block *self = add_bare_mlp(from, layer, "mlp.", width, gate, biased);
  self->base.input_norm = input_norm;
  return self;
}

void add_usual_mlp(loader *from, layer_description *layer, bool biased) {
  add_mlp(from, layer, "post_attention_layernorm", config_gate(from, "hidden_act", "silu"), biased);
}
