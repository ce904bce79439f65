// GGUF's keys, as the config that the model has on Hugging Face. Values are passed on unchecked,
// since families check them as they would any config's.

#include <math.h>
#include <string.h>

#include "checkpoint/container.h"
#include "checkpoint/unsupported.h"

typedef struct {
  const char *gguf;
  const char *hub;
} key_pair;

typedef struct {
  checkpoint *source;
  const char *architecture;
  json_t *config;
} translation;

// The value of ARCHITECTURE.NAME.
static json_t *get(const translation *self, const char *name) {
  char *key = format_string("%s.%s", self->architecture, name);
  json_t *value = json_object_get(self->source->gguf.keys, key);
  free(key);
  return value;
}

// `pairs` end with an empty one. A later one wins.
static void copy_keys(const translation *self, const key_pair *pairs, json_t *to) {
  for (; pairs->gguf; pairs++) json_object_set(to, pairs->hub, get(self, pairs->gguf));
}

const tensor *gguf_find_stored(const checkpoint *self, const char *name) {
  for (size_t i = 0; i < self->tensors.count; i++) {
    if (!strcmp(self->tensors.items[i].name, name)) return &self->tensors.items[i];
  }
  return NULL;
}

static const tensor *find_stored(const translation *self, const char *name) {
  return gguf_find_stored(self->source, name);
}

// Files store a flag as a boolean or as an integer.
static bool is_set(const json_t *flag) {
  return json_is_true(flag) || json_integer_value(flag);
}

static void set_flag(const translation *self, const char *key, bool value) {
  json_object_set_new(self->config, key, json_boolean(value));
}

// Values that are not finite F32 are left out, so that the family refuses the list as too short.
static json_t *list_divisors(const tensor *stored) {
  enum { LIMIT = 4096 };
  json_t *list = json_array();
  if (!stored || stored->type->kind != TENSOR_F32 || stored->size_bytes > LIMIT) return list;
  for (size_t at = 0; at < stored->size_bytes; at += sizeof(float)) {
    float divisor;
    memcpy(&divisor, stored->bytes + at, sizeof divisor);
    json_array_append_new(list, json_real(divisor));
  }
  return list;
}

static double width_per_head(const translation *self) {
  double heads = json_number_value(get(self, "attention.head_count"));
  return heads > 0 ? json_number_value(get(self, "embedding_length")) / heads : 0;
}

static double head_size(const translation *self) {
  const json_t *stated = get(self, "attention.key_length");
  return stated ? json_number_value(stated) : width_per_head(self);
}

static json_t *translate_rope(const translation *self) {
  static const key_pair pairs[] = {
      {"rope.freq_base", "rope_theta"},
      {"rope.dimension_sections", "mrope_section"},
      {"rope.scale_linear", "factor"},
      {"rope.scaling.type", "rope_type"},
      {"rope.scaling.factor", "factor"},
      {"rope.scaling.original_context_length", "original_max_position_embeddings"},
      {"rope.scaling.yarn_attn_factor", "attention_factor"},
      {"rope.scaling.yarn_beta_fast", "beta_fast"},
      {"rope.scaling.yarn_beta_slow", "beta_slow"},
      {"rope.scaling.yarn_log_multiplier", "mscale_all_dim"},
      {"attention.temperature_scale", "llama_4_scaling_beta"},
      {"rope.scaling.yarn_truncate", "truncate"},
      {0},
  };
  json_t *rope = json_pack("{sf sf}", "rope_theta", 1e4, "mscale", 1.0);
  copy_keys(self, pairs, rope);
  const char *type = json_string_value(json_object_get(rope, "rope_type"));
  if (!type || !strcmp(type, "none")) {
    json_object_set_new(rope, "rope_type", json_string(type ? "default" : "linear"));
  }
  if (json_number_value(json_object_get(rope, "factor")) == 0) {
    json_object_set_new(rope, "factor", json_real(1));
  }
  double turning = json_number_value(get(self, "rope.dimension_count"));
  if (turning > 0 && head_size(self) > 0) {
    json_object_set_new(rope, "partial_rotary_factor", json_real(turning / head_size(self)));
  }
  const tensor *divisors = find_stored(self, "rope_freqs.weight");
  if (divisors) json_object_set_new(rope, "frequency_divisors", list_divisors(divisors));
  return rope;
}

// The blocks include those for multi-token prediction, which come last.
static void translate_mtp_layers(const translation *self) {
  json_t *extra = get(self, "nextn_predict_layers");
  json_object_set_new(self->config, "num_nextn_predict_layers",
                      extra ? json_incref(extra) : json_integer(0));
  if (json_number_value(extra) <= 0) return;
  double layers = json_number_value(get(self, "block_count")) - json_number_value(extra);
  json_object_set_new(self->config, "num_hidden_layers", json_real(layers));
}

static void translate_common(const translation *self) {
  static const key_pair pairs[] = {
      {"block_count", "num_hidden_layers"},
      {"context_length", "max_position_embeddings"},
      {"embedding_length", "hidden_size"},
      {"feed_forward_length", "intermediate_size"},
      {"attention.head_count", "num_attention_heads"},
      {"attention.head_count", "num_key_value_heads"},
      {"attention.head_count_kv", "num_key_value_heads"},
      {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
      {"attention.sliding_window", "sliding_window"},
      {"expert_count", "num_experts"},
      {"expert_used_count", "num_experts_per_tok"},
      {"expert_feed_forward_length", "moe_intermediate_size"},
      {0},
  };
  copy_keys(self, pairs, self->config);
  translate_mtp_layers(self);
  json_object_set_new(self->config, "head_dim", json_real(head_size(self)));
  json_object_set_new(self->config, "rope_parameters", translate_rope(self));
  set_flag(self, "tie_word_embeddings", !find_stored(self, "output.weight"));
  set_flag(self, "attention_bias", find_stored(self, "blk.0.attn_output.bias"));
  set_flag(self, "mlp_bias", find_stored(self, "blk.0.ffn_down.bias"));
}

// llama.cpp's converter has permuted the rows of Q and K, for RoPE on neighbouring pairs.
static void mark_paired_rows(const translation *self) {
  double size = head_size(self);
  for (size_t i = 0; i < self->source->tensors.count; i++) {
    tensor *next = &self->source->tensors.items[i];
    bool turns = strstr(next->name, ".attn_q.") || strstr(next->name, ".attn_k.");
    if (turns && size >= 2 && size <= UINT16_MAX) next->paired_head_size = (int)size;
  }
}

// Mistral and Mixtral are "llama" too.
static void finish_llama(const translation *self) {
  mark_paired_rows(self);
  const char *type = get(self, "attention.sliding_window") ? "mistral" : "llama";
  if (json_number_value(get(self, "expert_count")) > 0) type = "mixtral";
  json_object_set_new(self->config, "model_type", json_string(type));
}

static void finish_granite(const translation *self) {
  static const key_pair pairs[] = {
      {"attention.scale", "attention_multiplier"},
      {"embedding_scale", "embedding_multiplier"},
      {"residual_scale", "residual_multiplier"},
      {"logit_scale", "logits_scaling"},
      {0},
  };
  copy_keys(self, pairs, self->config);
  if (json_number_value(get(self, "attention.scale")) == 0) {
    json_object_set_new(self->config, "attention_multiplier", json_real(1 / sqrt(head_size(self))));
  }
  mark_paired_rows(self);
}

static void finish_qwen3_moe(const translation *self) {
  set_flag(self, "norm_topk_prob", true);
}

static void translate_sigmoid_routing(const translation *self) {
  static const key_pair pairs[] = {
      {"expert_count", "n_routed_experts"},
      {"expert_group_count", "n_group"},
      {"expert_group_used_count", "topk_group"},
      {"expert_shared_count", "n_shared_experts"},
      {"expert_weights_norm", "norm_topk_prob"},
      {"expert_weights_scale", "routed_scaling_factor"},
      {"leading_dense_block_count", "first_k_dense_replace"},
      {0},
  };
  // These defaults are llama.cpp's, where transformers has others.
  json_object_update_new(
      self->config, json_pack("{sb si si}", "norm_topk_prob", false, "first_k_dense_replace", 0,
                              "partial_rotary_factor", 1));
  copy_keys(self, pairs, self->config);
  if (json_number_value(get(self, "expert_weights_scale")) == 0) {
    json_object_del(self->config, "routed_scaling_factor");
  }
}

static void finish_glm4_moe(const translation *self) {
  translate_sigmoid_routing(self);
  set_flag(self, "attention_bias", find_stored(self, "blk.0.attn_q.bias"));
  set_flag(self, "use_qk_norm", find_stored(self, "blk.0.attn_q_norm.weight"));
}

// The converter stores a tenth of mscale_all_dim, and no mscale: every model has the two equal.
static void translate_latent_rope(const translation *self) {
  json_t *rope = json_object_get(self->config, "rope_parameters");
  json_object_del(rope, "partial_rotary_factor");
  double weight = 10 * json_number_value(json_object_get(rope, "mscale_all_dim"));
  json_object_update_new(rope, json_pack("{sf sf}", "mscale", weight, "mscale_all_dim", weight));
}

// DeepSeek V3, Kimi K2 and GLM-4.7-Flash are all "deepseek2". So is DeepSeek V2, whose routers have
// no bias. Older files give the heads' sizes under the keys without "mla".
static void finish_latent(const translation *self) {
  static const key_pair pairs[] = {
      {"attention.indexer.head_count", "index_n_heads"},
      {"attention.indexer.key_length", "index_head_dim"},
      {"attention.indexer.top_k", "index_topk"},
      {"attention.key_length_mla", "head_dim"},
      {"attention.kv_lora_rank", "kv_lora_rank"},
      {"attention.q_lora_rank", "q_lora_rank"},
      {"attention.value_length", "v_head_dim"},
      {"attention.value_length_mla", "v_head_dim"},
      {"rope.dimension_count", "qk_rope_head_dim"},
      {0},
  };
  json_object_update_new(self->config,
                         json_pack("{si si sn}", "n_group", 1, "topk_group", 1, "q_lora_rank"));
  translate_sigmoid_routing(self);
  json_object_update_missing_new(self->config, json_pack("{si}", "routed_scaling_factor", 1));
  copy_keys(self, pairs, self->config);
  json_object_set_new(self->config, "qk_nope_head_dim",
                      json_real(json_number_value(json_object_get(self->config, "head_dim")) -
                                json_number_value(get(self, "rope.dimension_count"))));
  translate_latent_rope(self);
  bool is_biased = false;
  for (size_t i = 0; i < self->source->tensors.count; i++) {
    is_biased |= strstr(self->source->tensors.items[i].name, ".exp_probs_b.") != NULL;
  }
  if (!is_biased) json_object_set_new(self->config, "model_type", json_string("deepseek_v2"));
}

// Early files of GLM-5.2 don't say which layers have an indexer. Its context tells it from GLM-5.1.
static void finish_glm_dsa(const translation *self) {
  finish_latent(self);
  const json_t *flags = get(self, "attention.indexer.types");
  if (flags) {
    json_t *types = json_array();
    for (size_t i = 0; i < json_array_size(flags); i++) {
      bool is_full = is_set(json_array_get(flags, i));
      json_array_append_new(types, json_string(is_full ? "full" : "shared"));
    }
    json_object_set_new(self->config, "indexer_types", types);
  } else if (json_number_value(get(self, "context_length")) >= 1 << 20) {
    json_object_update_new(self->config,
                           json_pack("{si si}", "index_topk_freq", 4, "index_skip_topk_offset", 3));
  }
}

static void finish_qwen3_next(const translation *self) {
  static const key_pair pairs[] = {
      {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
      {"full_attention_interval", "full_attention_interval"},
      {"ssm.conv_kernel", "linear_conv_kernel_dim"},
      {"ssm.group_count", "linear_num_key_heads"},
      {"ssm.state_size", "linear_key_head_dim"},
      {"ssm.state_size", "linear_value_head_dim"},
      {"ssm.time_step_rank", "linear_num_value_heads"},
      {0},
  };
  copy_keys(self, pairs, self->config);
  // In place of the family's default, for when `rope_parameters` has no factor of its own.
  json_object_set_new(self->config, "partial_rotary_factor", json_real(1));
  const json_t *recurrent = get(self, "attention.recurrent_layers");
  if (!recurrent) return;
  json_t *types = json_array();
  double layers = json_number_value(json_object_get(self->config, "num_hidden_layers"));
  for (size_t i = 0; i < json_array_size(recurrent) && (double)i < layers; i++) {
    bool is_linear = is_set(json_array_get(recurrent, i));
    json_array_append_new(types, json_string(is_linear ? "linear_attention" : "full_attention"));
  }
  json_object_set_new(self->config, "layer_types", types);
}

// The converter has reordered the value heads, in the columns of the output's matrix too.
static void finish_qwen3_5(const translation *self) {
  finish_qwen3_next(self);
  set_flag(self, "tiled_value_heads", true);
}

// The pattern is a flag for each layer, or a period whose last layer sees everything.
static bool layer_slides(const json_t *pattern, size_t index) {
  json_int_t period = json_integer_value(pattern);
  if (json_is_integer(pattern)) return period <= 0 || (json_int_t)index % period < period - 1;
  return is_set(json_array_get(pattern, index));
}

static size_t count_layers(const translation *self) {
  return (size_t)fmin(fmax(json_number_value(get(self, "block_count")), 0), UINT16_MAX);
}

static void translate_layer_types(const translation *self, const json_t *pattern) {
  json_t *types = json_array();
  size_t count = json_is_integer(pattern) ? count_layers(self) : json_array_size(pattern);
  for (size_t i = 0; i < count; i++) {
    json_array_append_new(
        types, json_string(layer_slides(pattern, i) ? "sliding_attention" : "full_attention"));
  }
  json_object_set_new(self->config, "layer_types", types);
}

// Gives the sliding layers the RoPE parameters in `sliding`, which it takes over. The global layers
// keep the existing ones.
static void split_rope(const translation *self, json_t *sliding) {
  json_object_set(sliding, "rope_theta", get(self, "rope.freq_base_swa"));
  json_t *full = json_object_get(self->config, "rope_parameters");
  json_object_set_new(self->config, "rope_parameters",
                      json_pack("{sO so}", "full_attention", full, "sliding_attention", sliding));
}

static void finish_gpt_oss(const translation *self) {
  json_t *rope = json_object_get(self->config, "rope_parameters");
  json_object_update_missing_new(rope, json_pack("{sb}", "truncate", false));
  split_rope(self, json_copy(rope));
  const json_t *pattern = get(self, "attention.sliding_window_pattern");
  if (pattern) translate_layer_types(self, pattern);
}

// A cap of 0 is none.
static void translate_logit_cap(const translation *self, double absent) {
  const json_t *stated = get(self, "final_logit_softcapping");
  double cap = stated ? json_number_value(stated) : absent;
  if (cap != 0) json_object_set_new(self->config, "final_logit_softcapping", json_real(cap));
}

static void finish_gemma3(const translation *self) {
  // No key holds the scale of the scores, which differs in the 27B, known by its 62 layers.
  json_object_set_new(self->config, "query_pre_attn_scalar",
                      json_real(count_layers(self) == 62 ? width_per_head(self) : head_size(self)));
  translate_logit_cap(self, 0);
  split_rope(self, json_pack("{sf}", "rope_theta", 1e4));
  const json_t *pattern = get(self, "attention.sliding_window_pattern");
  if (json_number_value(get(self, "attention.sliding_window")) == 0) {
    json_object_set_new(self->config, "sliding_window_pattern", json_integer(1));
  } else if (pattern) {
    translate_layer_types(self, pattern);
  }
}

// The keys without "swa" are the global layers', and so are the divisors of the frequencies.
static void translate_gemma4_rope(const translation *self) {
  json_t *full = json_object_get(self->config, "rope_parameters");
  if (!json_object_get(full, "frequency_divisors")) {
    json_object_set_new(full, "frequency_divisors", json_array());
  }
  json_t *sliding = json_pack("{sf}", "rope_theta", 1e4);
  double turning = json_number_value(get(self, "rope.dimension_count_swa"));
  double size = json_number_value(get(self, "attention.key_length_swa"));
  if (turning > 0 && size > 0) {
    json_object_set_new(sliding, "partial_rotary_factor", json_real(turning / size));
  }
  split_rope(self, sliding);
}

static void translate_gemma4_layers(const translation *self) {
  const json_t *pattern = get(self, "attention.sliding_window_pattern");
  json_t *kv_heads = get(self, "attention.head_count_kv");
  json_t *layers = json_object();
  for (size_t i = 0; i < count_layers(self); i++) {
    bool slides = layer_slides(pattern, i);
    json_t *layer = json_object();
    json_object_set(layer, "head_dim",
                    get(self, slides ? "attention.key_length_swa" : "attention.key_length"));
    json_object_set(layer, "num_key_value_heads", json_array_get(kv_heads, i));
    json_object_set(layer, "intermediate_size",
                    json_array_get(get(self, "feed_forward_length"), i));
    char *key = format_string("%zu", i);
    json_object_set_new(layers, key, layer);
    free(key);
  }
  translate_layer_types(self, pattern);
  json_object_set_new(self->config, "per_layer_config", layers);
}

// Looks at the first global layer, as later ones may share its keys and values.
static bool lacks_global_values(const translation *self) {
  const json_t *pattern = get(self, "attention.sliding_window_pattern");
  size_t layer = 0;
  while (layer + 1 < count_layers(self) && layer_slides(pattern, layer)) layer++;
  char *name = format_string("blk.%zu.attn_v.weight", layer);
  bool lacks = !find_stored(self, name);
  free(name);
  return lacks;
}

static void finish_gemma4(const translation *self) {
  static const key_pair pairs[] = {
      {"attention.shared_kv_layers", "num_kv_shared_layers"},
      {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
      {"expert_used_count", "top_k_experts"},
      {0},
  };
  copy_keys(self, pairs, self->config);
  translate_logit_cap(self, 30);
  set_flag(self, "enable_moe_block", find_stored(self, "blk.0.ffn_gate_inp.weight"));
  set_flag(self, "attention_k_eq_v", lacks_global_values(self));
  // No key says so, but all sizes without per-layer embeddings were trained this way.
  if (json_number_value(get(self, "embedding_length_per_layer_input")) == 0) {
    json_object_set_new(self->config, "use_bidirectional_attention", json_string("vision"));
  }
  translate_gemma4_rope(self);
  translate_gemma4_layers(self);
}

// A layer's value of a key that is either one number for all layers, or a list.
static json_t *get_for_layer(const translation *self, const char *name, size_t layer) {
  json_t *value = get(self, name);
  return json_is_array(value) ? json_array_get(value, layer) : value;
}

// A layer with neither KV heads nor a feed-forward width is Mamba's. The converter has moved the
// rows of Q and K alike, which without RoPE changes nothing.
static void finish_nemotron(const translation *self) {
  static const key_pair pairs[] = {
      {"attention.layer_norm_epsilon", "layer_norm_epsilon"},
      {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon"},
      {"expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"},
      {"moe_latent_size", "moe_latent_size"},
      {"ssm.conv_kernel", "conv_kernel"},
      {"ssm.group_count", "n_groups"},
      {"ssm.state_size", "ssm_state_size"},
      {"ssm.time_step_rank", "mamba_num_heads"},
      {0},
  };
  copy_keys(self, pairs, self->config);
  translate_sigmoid_routing(self);
  if (!get(self, "expert_group_used_count")) json_object_del(self->config, "n_group");
  double heads = fmax(json_number_value(get(self, "ssm.time_step_rank")), 1);
  json_object_set_new(self->config, "mamba_head_dim",
                      json_real(json_number_value(get(self, "ssm.inner_size")) / heads));
  json_t *types = json_array();
  double layers = json_number_value(json_object_get(self->config, "num_hidden_layers"));
  for (size_t i = 0; i < count_layers(self) && (double)i < layers; i++) {
    json_t *width = get_for_layer(self, "feed_forward_length", i);
    json_t *kv_heads = get_for_layer(self, "attention.head_count_kv", i);
    const char *type = "mamba";
    if (json_number_value(width) > 0) {
      type = json_number_value(get(self, "expert_count")) > 0 ? "moe" : "mlp";
      json_object_set(self->config, "intermediate_size", width);
    } else if (json_number_value(kv_heads) > 0) {
      type = "attention";
      json_object_set(self->config, "num_key_value_heads", kv_heads);
    }
    json_array_append_new(types, json_string(type));
  }
  json_object_set_new(self->config, "layers_block_type", types);
}

static const struct {
  const char *name;
  const char *model_type;
  void (*finish)(const translation *self);
} architectures[] = {
    {"deepseek2", "deepseek_v3", finish_latent},
    {"deepseek32", "deepseek_v32", finish_latent},
    {"gemma3", "gemma3_text", finish_gemma3},
    {"gemma4", "gemma4", finish_gemma4},
    {"glm-dsa", "glm_moe_dsa", finish_glm_dsa},
    {"glm4moe", "glm4_moe", finish_glm4_moe},
    {"gpt-oss", "gpt_oss", finish_gpt_oss},
    {"granite", "granite", finish_granite},
    {"granitemoe", "granitemoe", finish_granite},
    {"llama", "llama", finish_llama},
    {"minimax-m2", "minimax_m2", NULL},
    {"mistral3", "ministral3", mark_paired_rows},
    {"nemotron_h", "nemotron_h", finish_nemotron},
    {"nemotron_h_moe", "nemotron_h", finish_nemotron},
    {"qwen2", "qwen2", NULL},
    {"qwen3", "qwen3", NULL},
    {"qwen35", "qwen3_5", finish_qwen3_5},
    {"qwen35moe", "qwen3_5_moe", finish_qwen3_5},
    {"qwen3next", "qwen3_next", finish_qwen3_next},
    {"qwen3moe", "qwen3_moe", finish_qwen3_moe},
};

// Keys with no counterpart in a config, and the one value of each that changes nothing.
static status check_neutral_keys(const translation *self) {
  enum { SIGMOID_GATING = 2 };
  static const struct {
    const char *name;
    double value;
    const char *architecture;  // NULL: any
  } neutral[] = {
      {"attention.causal", .value = 1},
      {"attention.clamp_kqv", .value = 0},
      {"attention.max_alibi_bias", .value = 0},
      {"attention.temperature_scale", 0, "deepseek2"},
      {"expert_gating_func", SIGMOID_GATING, "deepseek2"},
      {"expert_gating_func", SIGMOID_GATING, "deepseek32"},
      {"expert_gating_func", SIGMOID_GATING, "glm-dsa"},
      {"expert_gating_func", SIGMOID_GATING, "glm4moe"},
      {"expert_gating_func", SIGMOID_GATING, "minimax-m2"},
      {"rope.scaling.attn_factor", .value = 1},
      {"rope.scaling.finetuned", 1, "granite"},  // false turns its RoPE off
  };
  const char *file = self->source->gguf.file;
  for (size_t i = 0; i < COUNT_OF(neutral); i++) {
    if (neutral[i].architecture && strcmp(neutral[i].architecture, self->architecture) != 0) {
      continue;
    }
    const json_t *value = get(self, neutral[i].name);
    if (!value || json_is_true(value) + json_number_value(value) == neutral[i].value) continue;
    return failure(STATUS_UNIMPLEMENTED, "%s: %s.%s is not supported", file, self->architecture,
                   neutral[i].name);
  }
  if (json_number_value(get(self, "expert_group_count")) > 1 &&
      !json_object_get(self->config, "n_group")) {
    return failure(STATUS_UNIMPLEMENTED, "%s: %s.expert_group_count is not supported", file,
                   self->architecture);
  }
  if (json_object_get(self->source->gguf.keys, "prism.hadamard.version")) {
    return failure(STATUS_UNIMPLEMENTED,
                   "%s: prism.hadamard, which rotates the weights, is not supported", file);
  }
  return ok();
}

static status translate_as(checkpoint *source, size_t index) {
  translation self = {source, architectures[index].name,
                      json_pack("{ss}", "model_type", architectures[index].model_type)};
  source->config = (document){self.config, source->gguf.file};
  source->generation = (document){gguf_generation(source->gguf.keys), source->gguf.file};
  for (size_t i = 0; i < source->tensors.count; i++) {
    source->tensors.items[i].key =
        gguf_tensor_key(self.architecture, source->tensors.items[i].name);
  }
  const tensor *embedding = find_stored(&self, "token_embd.weight");
  if (!embedding) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: tensor token_embd.weight is missing",
                   source->path);
  }
  json_object_set_new(self.config, "vocab_size", json_integer(embedding->shape.sizes[0]));
  translate_common(&self);
  if (architectures[index].finish) architectures[index].finish(&self);
  return check_neutral_keys(&self);
}

status gguf_translate(checkpoint *self) {
  const char *name = json_string_value(json_object_get(self->gguf.keys, "general.architecture"));
  for (size_t i = 0; name && i < COUNT_OF(architectures); i++) {
    if (!strcmp(name, architectures[i].name)) return translate_as(self, i);
  }
  const char *cause = name ? unsupported_family_cause(name) : NULL;
  if (cause) {
    return failure(STATUS_UNIMPLEMENTED, "%s: general.architecture is %.64s: %s, which Sheaf lacks",
                   self->gguf.file, name, cause);
  }
  return failure(STATUS_UNIMPLEMENTED, "%s: general.architecture is %.64s, which is not supported",
                 self->gguf.file, name ? name : "missing");
}
