// A family of models, and the blocks that families are made of. Names are Hugging Face's.
#pragma once

#include "model/families/loader.h"

enum { MODEL_TYPE_LIMIT = 2 };

typedef struct {
  const char *model_types[MODEL_TYPE_LIMIT];  // the first is the family's name
  const config_default *defaults;             // those of transformers' config class

  // NULL, or sets what is special outside the layers. It runs before any tensor is read.
  void (*describe_model)(loader *from, model_description *model);

  // The loader's scope is the layer's, and `layer->scalar` starts as 1.
  void (*describe_layer)(loader *from, int index, layer_description *layer);
} family;

extern const family gemma4_family, gemma4_unified_family, gpt_oss_family, granite_moe_family,
    llama_family, mistral_family, mixtral_family, qwen2_family, qwen3_family, qwen3_moe_family;

// Whether the layer has a sliding window: from layer_types if the config has them.
bool layer_slides(loader *from, int index, bool without_layer_types);

typedef struct {
  int window;
  bool qkv_bias;
  bool output_bias;
  bool head_norms;
  bool value_from_key;
  int head_size;  // 0: the config's
  int kv_heads;   // 0: the config's
} attention_plan;

// Self-attention after input_layernorm, with the usual scale.
attention_block load_attention(loader *from, attention_plan plan);

// Sets a block's `frequencies` and `rope_scale` from the config.
void describe_rope(loader *from, attention_block *block);

// The gate that a key such as hidden_act names.
gating config_gate(loader *from, const char *key, const char *absent);

// The mlp of intermediate_size, after the norm of that name.
feed_forward_block load_dense(loader *from, const char *norm, gating gate, bool biased);

typedef struct {
  const char *norm;
  int count;
  int width;
  gating gate;
  bool biased;
  bool interleaved;  // a fused bank is transposed, with gate and up in turn
} experts_plan;

// A layer's experts and their router, under any of the names and layouts that they are published
// in.
feed_forward_block load_experts(loader *from, experts_plan plan);
router_block load_router(loader *from, experts_plan plan, const char *top_k_key);

// Mixtral's experts and router, which others share.
void load_mixture(loader *from, experts_plan plan, layer_description *layer);
