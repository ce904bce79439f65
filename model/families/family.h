// A family of models, and the blocks that families are made of. Names are Hugging Face's.
#pragma once

#include "model/blocks/attention.h"
#include "model/blocks/delta_net.h"
#include "model/blocks/latent.h"
#include "model/blocks/mlp.h"
#include "model/blocks/moe.h"
#include "model/families/loader.h"

enum { MODEL_TYPE_LIMIT = 2 };

typedef struct {
  const char *model_types[MODEL_TYPE_LIMIT];  // the first is the family's name
  const config_default *defaults;             // those of transformers' config class

  // NULL, or sets what is special outside the layers. It runs before any tensor is read.
  void (*describe_model)(loader *from, model_description *model);

  // Adds the layer's blocks. The loader's scope is the layer's.
  void (*describe_layer)(loader *from, int index, layer_description *layer);
} family;

// The layers of Gemma 4's assistant, which is only ever a drafter.
extern const family gemma4_assistant_family;

// The parts of `describe_model`, for drafters. `out` starts zeroed, and after `loader_end` owns all
// that was loaded.
loader loader_begin(const checkpoint *source, model_description *out);
MUST_USE status loader_end(loader *from);
const family *find_family(loader *from);  // NULL after a failure
void describe_sizes(loader *from, const family *kind, model_description *model);
void describe_layers(loader *from, const family *kind, model_description *model);

// Both of those, with the embedding, the final norm and the head.
void describe_as(loader *from, const family *kind, model_description *model);

// `scopes` is a NULL-terminated list of name prefixes. Moves the loader to the first one that has
// this module, and returns it. If none has, moves to scopes[0] and returns NULL.
const char *enter_scope_of(loader *from, const char *name, const char *const *scopes);

// Whether layer_types gives this layer `other_type`, the one type that the family has besides
// full_attention. Returns `without_layer_types` if the config has no such list.
bool layer_is(loader *from, int index, const char *other_type, bool without_layer_types);
bool layer_slides(loader *from, int index, bool without_layer_types);

typedef struct {
  int window;
  bool qkv_bias;
  bool output_bias;
  bool head_norms;
  bool value_from_key;
  bool gated;       // q_proj also gives the result's gates
  bool shares_kv;   // it has only queries
  int input_width;  // 0: the model's
  bool without_rope;
  const char *scope;  // NULL: self_attn.
  const char *norm;   // NULL: input_layernorm
  int head_size;      // 0: the config's
  int kv_heads;       // 0: the config's
} attention_plan;

// Self-attention with the usual scale.
attention_block *add_attention(loader *from, layer_description *layer, attention_plan plan);

// The same with Llama's options: no window, and biases on all four projections or on none.
attention_block *add_llama_attention(loader *from, layer_description *layer);

// Which tokens latent attention reads. EARLIER_INDEXER: those that the layer before it does.
typedef enum { ALL_TOKENS, OWN_INDEXER, EARLIER_INDEXER } token_choice;

// Latent attention after input_layernorm.
void add_latent_attention(loader *from, layer_description *layer, token_choice choice);

// A gated delta net after input_layernorm. `tiled`: all its tensors have their value heads in the
// order of `tiled_output`.
void add_delta_net(loader *from, layer_description *layer, bool tiled);

// Mamba-2, under Nemotron's names.
void add_mamba(loader *from, layer_description *layer);

// The config's RoPE for heads of this size, in sliding or in global layers.
rope_spec describe_rope(loader *from, int head_size, bool slides);

// What DeepSeek's form of YaRN multiplies all attention scores by; else 1.
double rope_score_factor(loader *from);

// The key that holds the config's RoPE parameters.
const char *rope_key(loader *from);

// The context length before RoPE scaling. The loader's `section` must be the RoPE parameters.
int rope_original_context(loader *from);

// The gate that a key such as hidden_act names.
gating config_gate(loader *from, const char *key, const char *absent);

// An MLP with no norm yet, and for GATE_NONE with no gate_proj. The scope ends in a dot.
mlp_block *add_bare_mlp(loader *from, layer_description *layer, const char *scope, int width,
                        gating gate, bool biased);

// The mlp of intermediate_size, after the norm of that name.
mlp_block *add_mlp(loader *from, layer_description *layer, const char *norm, gating gate,
                   bool biased);

// The same with Llama's name for the norm and its hidden_act, which other families share.
void add_usual_mlp(loader *from, layer_description *layer, bool biased);

typedef struct {
  const char *norm;
  const char *top_k_key;
  int count;
  int width;
  gating gate;
  bool biased;
  bool interleaved;  // a fused bank is transposed, and its gate and up rows alternate
} experts_plan;

// Experts and their router, under any of the names and layouts that they are published in.
moe_block *add_moe(loader *from, layer_description *layer, experts_plan plan);

// The same with Mixtral's names for the norm and the config's keys, which other families share.
moe_block *add_usual_moe(loader *from, layer_description *layer, experts_plan plan);

// Makes a router choose by sigmoid, with its e_score_correction_bias.
void route_by_sigmoid(loader *from, routing_spec *routing);

// The same with DeepSeek's keys: n_group, topk_group, norm_topk_prob and routed_scaling_factor.
void route_by_grouped_sigmoid(loader *from, routing_spec *routing);

// The second half of DeepSeek's and GLM's layers: a dense MLP, or routed and shared experts.
void add_mlp_or_experts(loader *from, layer_description *layer, bool dense);

// Gemma's factor on its embedding: the root of the width, rounded to BF16 as in training.
float gemma_embedding_scale(int hidden);
