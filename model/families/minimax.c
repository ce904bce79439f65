// MiniMax M2 and its successors up to M2.7. Every layer has experts, chosen by sigmoid, and the
// norms of queries and keys span all heads.

#include "model/families/family.h"

static const config_default defaults[] = {
    {"head_dim", 128},
    {"max_position_embeddings", 196608},
    {"num_experts_per_tok", 8},
    {"num_key_value_heads", 8},
    {"rms_norm_eps", 1e-6},
    {"rope_theta", 5e6},
    {0},
};

// MiniMax's own configs give the rotated part of a head as rotary_dim.
static void describe_minimax(loader *from, model_description *model) {
  (void)model;
  from->partial_rope = true;
  if (config_get(from, "partial_rotary_factor")) return;
  int head_size = config_size(from, "head_dim", HEAD_SIZE_LIMIT);
  double turning = config_size_or(from, "rotary_dim", head_size, head_size);
  json_object_set_new(from->config, "partial_rotary_factor", json_real(turning / head_size));
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  (void)index;
  attention_block *attention = add_attention(from, layer, (attention_plan){0});
  const attention_spec *spec = &attention->spec;
  add_qk_norm(attention, load_norm(from, "self_attn.q_norm", spec->heads * spec->head_size),
              load_norm(from, "self_attn.k_norm", spec->kv_heads * spec->head_size));
  experts_plan plan = {.gate = config_gate(from, "hidden_act", "silu")};
  route_by_sigmoid(from, &add_usual_moe(from, layer, plan)->routing);
}

const family minimax_m2_family = {{"minimax_m2"}, defaults, describe_minimax, describe_layer};
