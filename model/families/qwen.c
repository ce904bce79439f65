// Qwen2 has biases on Q, K and V. Qwen3 has norms on Q and K instead, and Qwen3-MoE adds experts.
// Qwen3-Next and Qwen3.5 make most layers gated delta nets, gate the attention of the others, and
// add a gated shared expert. Qwen3.6 and 3.8 have the model types of 3.5.

#include <string.h>

#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                  \
  {"max_position_embeddings", 32768}, {"max_window_layers", 28}, {"rms_norm_eps", 1e-6}, \
      {"rope_theta", 1e4}, {"sliding_window", 4096}

static const config_default qwen2_defaults[] = {SHARED_DEFAULTS, {0}};
static const config_default qwen3_defaults[] = {SHARED_DEFAULTS, {"head_dim", 128}, {0}};
static const config_default qwen3_moe_defaults[] = {
    SHARED_DEFAULTS,
    {"decoder_sparse_step", 1},
    {"num_experts_per_tok", 8},
    {"num_key_value_heads", 4},
    {0},
};

#define HYBRID_DEFAULTS                                                                          \
  SHARED_DEFAULTS, {"full_attention_interval", 4}, {"head_dim", 256},                            \
      {"linear_conv_kernel_dim", 4}, {"linear_key_head_dim", 128}, {"linear_num_key_heads", 16}, \
      {"linear_num_value_heads", 32}, {"linear_value_head_dim", 128},                            \
      {"partial_rotary_factor", 0.25}

static const config_default qwen3_5_defaults[] = {HYBRID_DEFAULTS, {"num_key_value_heads", 4}, {0}};
static const config_default qwen3_5_moe_defaults[] = {
    HYBRID_DEFAULTS, {"num_experts_per_tok", 8}, {"num_key_value_heads", 2}, {0}};
static const config_default qwen3_next_defaults[] = {
    HYBRID_DEFAULTS,
    {"decoder_sparse_step", 1},
    {"norm_topk_prob", 1},
    {"num_experts_per_tok", 10},
    {"num_key_value_heads", 2},
    {0},
};

static int window_if(loader *from, bool slides) {
  if (!slides || !config_flag(from, "use_sliding_window")) return 0;
  return config_size_or(from, "sliding_window", CONTEXT_LIMIT, 0);
}

static int dense_window(loader *from, int index) {
  bool late = index >= json_number_value(config_get(from, "max_window_layers"));
  return window_if(from, layer_slides(from, index, late));
}

static attention_block *add_qwen3_attention(loader *from, layer_description *layer,
                                            attention_plan plan) {
  plan.qkv_bias = plan.output_bias = config_flag(from, "attention_bias");
  plan.head_norms = true;
  return add_attention(from, layer, plan);
}

static void describe_qwen2_layer(loader *from, int index, layer_description *layer) {
  add_attention(from, layer,
                (attention_plan){.window = dense_window(from, index), .qkv_bias = true});
  add_usual_mlp(from, layer, false);
}

static void describe_qwen3_layer(loader *from, int index, layer_description *layer) {
  add_qwen3_attention(from, layer, (attention_plan){.window = dense_window(from, index)});
  add_usual_mlp(from, layer, false);
}

static bool has_experts(loader *from, int index) {
  const json_t *dense_layers = config_get(from, "mlp_only_layers");
  for (size_t i = 0; i < json_array_size(dense_layers); i++) {
    if (json_integer_value(json_array_get(dense_layers, i)) == index) return false;
  }
  return (index + 1) % config_size(from, "decoder_sparse_step", LAYER_LIMIT) == 0;
}

static moe_block *add_qwen_experts(loader *from, layer_description *layer, bool renormalize) {
  experts_plan plan = {
      .width = config_size(from, "moe_intermediate_size", WIDTH_LIMIT),
      .gate = config_gate(from, "hidden_act", "silu"),
  };
  moe_block *experts = add_usual_moe(from, layer, plan);
  experts->routing.renormalize = renormalize;
  return experts;
}

static void describe_qwen3_moe_layer(loader *from, int index, layer_description *layer) {
  add_qwen3_attention(from, layer, (attention_plan){.window = window_if(from, true)});
  if (has_experts(from, index)) {
    add_qwen_experts(from, layer, config_flag(from, "norm_topk_prob"));
  } else {
    add_usual_mlp(from, layer, false);
  }
}

// ---- Hybrids

// The hybrids' norms multiply by 1 + weight. The converters to GGUF and to MLX have already added
// that 1. Their files are recognized by a convolution whose shape is not [channels, 1, taps].
static void describe_hybrid(loader *from, model_description *model) {
  (void)model;
  from->partial_rope = true;
  from->norm_offset = 1;
  const checkpoint *source = from->tensors.source;
  for (size_t i = 0; i < source->tensors.count; i++) {
    const tensor *each = &source->tensors.items[i];
    if (!strstr(each->key, "linear_attn.conv1d.weight")) continue;
    from->norm_offset = each->shape.rank == 3 && each->shape.sizes[1] == 1;
    break;
  }
  if (config_get(from, "attn_output_gate") && !config_flag(from, "attn_output_gate")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "attn_output_gate",
                  "is false, which is not supported");
  }
}

// Interleaved M-RoPE: of each three pairs, the second rotates by an image's row and the third by
// its column, until each axis has as many pairs as mrope_section gives it.
static rope_axes interleave_axes(loader *from) {
  const json_t *counts = json_object_get(config_get(from, rope_key(from)), "mrope_section");
  double rows = counts ? json_number_value(json_array_get(counts, 1)) : 11;
  double columns = counts ? json_number_value(json_array_get(counts, 2)) : 10;
  if (3 * MAX(rows, columns) > AXIS_PAIR_LIMIT) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "mrope_section", "reaches past %d pairs",
                  AXIS_PAIR_LIMIT);
  }
  rope_axes axes = {0};
  for (int i = 0; i < AXIS_PAIR_LIMIT; i++) {
    axes.by_row |= (uint64_t)(i % 3 == 1 && i < 3 * rows) << i;
    axes.by_column |= (uint64_t)(i % 3 == 2 && i < 3 * columns) << i;
  }
  return axes;
}

static void add_hybrid_mixer(loader *from, int index, layer_description *layer) {
  int interval = config_size(from, "full_attention_interval", LAYER_LIMIT);
  if (layer_is(from, index, "linear_attention", (index + 1) % interval)) {
    add_delta_net(from, layer, config_flag(from, "tiled_value_heads"));
  } else {
    add_qwen3_attention(from, layer, (attention_plan){.gated = true})->spec.rope.axes =
        interleave_axes(from);
  }
}

// With the shared expert first, a GPU applies its gate while the others' `down` is being fetched.
static void add_hybrid_experts(loader *from, layer_description *layer, bool renormalize) {
  mlp_block *shared =
      add_bare_mlp(from, layer, "mlp.shared_expert.",
                   config_size(from, "shared_expert_intermediate_size", WIDTH_LIMIT),
                   config_gate(from, "hidden_act", "silu"), false);
  shared->result_gate = load_flattened(from, "mlp.shared_expert_gate", from->model->hidden);
  layer_block *experts = &add_qwen_experts(from, layer, renormalize)->base;
  experts->parallel = true;
  shared->base.input_norm = experts->input_norm;
}

static void describe_qwen3_5_layer(loader *from, int index, layer_description *layer) {
  add_hybrid_mixer(from, index, layer);
  add_usual_mlp(from, layer, false);
}

static void describe_qwen3_5_moe_layer(loader *from, int index, layer_description *layer) {
  add_hybrid_mixer(from, index, layer);
  add_hybrid_experts(from, layer, true);
}

static void describe_qwen3_next_layer(loader *from, int index, layer_description *layer) {
  add_hybrid_mixer(from, index, layer);
  if (has_experts(from, index)) {
    add_hybrid_experts(from, layer, config_flag(from, "norm_topk_prob"));
  } else {
    add_usual_mlp(from, layer, false);
  }
}

const family qwen2_family = {{"qwen2"}, qwen2_defaults, NULL, describe_qwen2_layer};
const family qwen3_family = {{"qwen3"}, qwen3_defaults, NULL, describe_qwen3_layer};
const family qwen3_moe_family = {{"qwen3_moe"}, qwen3_moe_defaults, NULL, describe_qwen3_moe_layer};
const family qwen3_next_family = {
    {"qwen3_next"}, qwen3_next_defaults, describe_hybrid, describe_qwen3_next_layer};
const family qwen3_5_family = {
    {"qwen3_5", "qwen3_5_text"}, qwen3_5_defaults, describe_hybrid, describe_qwen3_5_layer};
const family qwen3_5_moe_family = {{"qwen3_5_moe", "qwen3_5_moe_text"},
                                   qwen3_5_moe_defaults,
                                   describe_hybrid,
                                   describe_qwen3_5_moe_layer};
