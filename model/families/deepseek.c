// DeepSeek V3 and the models of its design: R1, V3.1, Kimi K2 and GLM-4.7-Flash. They have latent
// attention, a few dense layers, and then experts. DeepSeek V3.2 and GLM-5 add an indexer.

#include <string.h>

#include "model/families/family.h"

// The first entry for a key wins, so a family lists its own defaults before these.
#define COMMON_DEFAULTS                                                                          \
  {"index_head_dim", 128}, {"index_topk", 2048}, {"kv_lora_rank", 512}, {"n_shared_experts", 1}, \
      {"norm_topk_prob", 1}, {"num_experts_per_tok", 8}, {"num_nextn_predict_layers", 1},        \
      {"qk_rope_head_dim", 64}, {"rope_interleave", 1}, {"rope_theta", 1e4},                     \
      {"first_k_dense_replace", 3}, {"routed_scaling_factor", 2.5}, {0}

#define DEEPSEEK_DEFAULTS                                                                  \
  {"index_n_heads", 64}, {"n_group", 8}, {"q_lora_rank", 1536}, {"qk_nope_head_dim", 128}, \
      {"rms_norm_eps", 1e-6}, {"topk_group", 4}, {"v_head_dim", 128}, COMMON_DEFAULTS

#define GLM_DEFAULTS                                                                          \
  {"index_n_heads", 32}, {"indexer_rope_interleave", 1}, {"max_position_embeddings", 202752}, \
      {"n_group", 1}, {"qk_nope_head_dim", 192}, {"rms_norm_eps", 1e-5}, {"topk_group", 1},   \
      {"v_head_dim", 256}, COMMON_DEFAULTS

static const config_default v3_defaults[] = {{"max_position_embeddings", 4096}, DEEPSEEK_DEFAULTS};
static const config_default v32_defaults[] = {{"max_position_embeddings", 163840},
                                              DEEPSEEK_DEFAULTS};
static const config_default glm5_defaults[] = {{"q_lora_rank", 2048}, GLM_DEFAULTS};
static const config_default flash_defaults[] = {
    {"first_k_dense_replace", 1},
    {"num_experts_per_tok", 4},
    {"q_lora_rank", 768},
    {"routed_scaling_factor", 1.8},
    GLM_DEFAULTS,
};

// The key lists `usual` or `other` for each layer. Returns whether this layer has `other`.
static bool layer_has(loader *from, const char *key, int index, const char *usual,
                      const char *other) {
  const json_t *list = config_get(from, key);
  const char *word = json_string_value(json_array_get(list, index));
  if (word && json_array_size(list) >= (size_t)from->model->layer_count) {
    if (!strcmp(word, other)) return true;
    if (!strcmp(word, usual)) return false;
  }
  config_refuse(from, STATUS_INVALID_ARGUMENT, key, "must say %s or %s for each of the %d layers",
                usual, other, from->model->layer_count);
  return false;
}

// The MTP layer follows the last, and no list covers it.
static bool is_mtp_layer(const loader *from, int index) {
  return index >= from->model->layer_count;
}

static bool is_dense(loader *from, int index) {
  if (is_mtp_layer(from, index)) return false;
  if (config_get(from, "mlp_layer_types")) {
    return layer_has(from, "mlp_layer_types", index, "sparse", "dense");
  }
  if (config_size_or(from, "moe_layer_freq", LAYER_LIMIT, 1) != 1) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "moe_layer_freq", "is supported only as 1");
  }
  return index < config_count(from, "first_k_dense_replace", LAYER_LIMIT);
}

// From GLM-5.2 on, most layers attend to the tokens that the layer before them did. A config says
// which by a list, by a letter for each layer, or by a period.
static bool follows_earlier_indexer(loader *from, int index) {
  if (is_mtp_layer(from, index)) return false;
  const char *key = config_get(from, "indexer_types") ? "indexer_types" : "index_topk_pattern";
  const json_t *pattern = config_get(from, key);
  bool follows;
  if (json_is_string(pattern)) {
    const char *letters = json_string_value(pattern);
    bool is_valid = strspn(letters, "FS") >= (size_t)from->model->layer_count;
    if (!is_valid) config_refuse(from, STATUS_INVALID_ARGUMENT, key, "needs F or S for each layer");
    follows = is_valid && letters[index] == 'S';
  } else if (pattern) {
    follows = layer_has(from, key, index, "full", "shared");
  } else {
    key = "index_skip_topk_offset";
    int since = index + 1 - (config_get(from, key) ? config_count(from, key, LAYER_LIMIT) : 2);
    int period = config_count(from, "index_topk_freq", LAYER_LIMIT);
    follows = since > 0 && period && since % period;
  }
  if (follows && index == 0) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, key, "leaves the first layer without an indexer");
  }
  return follows && index > 0;
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  add_latent_attention(from, layer, ALL_TOKENS);
  add_mlp_or_experts(from, layer, is_dense(from, index));
}

static void describe_sparse_layer(loader *from, int index, layer_description *layer) {
  add_latent_attention(from, layer,
                       follows_earlier_indexer(from, index) ? EARLIER_INDEXER : OWN_INDEXER);
  add_mlp_or_experts(from, layer, is_dense(from, index));
}

const family deepseek_v3_family = {{"deepseek_v3"}, v3_defaults, NULL, describe_layer};
const family kimi_k2_family = {{"kimi_k2", "kimi_k25"}, v3_defaults, NULL, describe_layer};
const family glm4_moe_lite_family = {{"glm4_moe_lite"}, flash_defaults, NULL, describe_layer};
const family deepseek_v32_family = {{"deepseek_v32"}, v32_defaults, NULL, describe_sparse_layer};
const family glm_moe_dsa_family = {{"glm_moe_dsa"}, glm5_defaults, NULL, describe_sparse_layer};
