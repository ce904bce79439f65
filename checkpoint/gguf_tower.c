// An mmproj file, which holds a GGUF model's vision tower, as the config and the tensor names that
// the tower has on Hugging Face.

#include <string.h>

#include "checkpoint/container.h"

// The first entry whose GGUF name is a prefix of the tensor's applies. A `#` stands for the number
// of a layer.
typedef struct {
  const char *gguf;
  const char *hub;
} renaming;

#define GEMMA_LAYER "model.vision_tower.encoder.layers.#."
#define CLIPPED(gguf, hub)                                       \
  {"v.blk.#." gguf ".weight", GEMMA_LAYER hub ".linear.weight"}, \
      {"v.blk.#." gguf ".", GEMMA_LAYER hub "."}

static const renaming gemma4_names[] = {
    {"v.patch_embd.", "model.vision_tower.patch_embedder.input_proj."},
    {"v.position_embd.", "model.vision_tower.patch_embedder.position_embedding_table."},
    {"v.std_", "model.vision_tower.std_"},
    {"mm.input_projection.", "model.embed_vision.embedding_projection."},
    {"v.blk.#.ln1.", GEMMA_LAYER "input_layernorm."},
    {"v.blk.#.attn_post_norm.", GEMMA_LAYER "post_attention_layernorm."},
    {"v.blk.#.ln2.", GEMMA_LAYER "pre_feedforward_layernorm."},
    {"v.blk.#.ffn_post_norm.", GEMMA_LAYER "post_feedforward_layernorm."},
    {"v.blk.#.attn_q_norm.", GEMMA_LAYER "self_attn.q_norm."},
    {"v.blk.#.attn_k_norm.", GEMMA_LAYER "self_attn.k_norm."},
    CLIPPED("attn_q", "self_attn.q_proj"),
    CLIPPED("attn_k", "self_attn.k_proj"),
    CLIPPED("attn_v", "self_attn.v_proj"),
    CLIPPED("attn_out", "self_attn.o_proj"),
    CLIPPED("ffn_gate", "mlp.gate_proj"),
    CLIPPED("ffn_up", "mlp.up_proj"),
    CLIPPED("ffn_down", "mlp.down_proj"),
    {0},
};

static const renaming gemma4_unified_names[] = {
    {"v.patch_norm.1.", "model.vision_embedder.patch_ln1."},
    {"v.patch_embd.", "model.vision_embedder.patch_dense."},
    {"v.patch_norm.2.", "model.vision_embedder.patch_ln2."},
    {"v.position_embd.", "model.vision_embedder.pos_embedding."},
    {"v.patch_norm.3.", "model.vision_embedder.pos_norm."},
    {"mm.input_projection.", "model.embed_vision.embedding_projection."},
    {0},
};

static const renaming qwen_names[] = {
    {"v.patch_embd.weight.1", "model.visual.patch_embed.second_frame.weight"},
    {"v.patch_embd.", "model.visual.patch_embed.proj."},
    {"v.position_embd.", "model.visual.pos_embed."},
    {"v.post_ln.", "model.visual.merger.norm."},
    {"mm.0.", "model.visual.merger.linear_fc1."},
    {"mm.2.", "model.visual.merger.linear_fc2."},
    {"v.blk.#.ln1.", "model.visual.blocks.#.norm1."},
    {"v.blk.#.ln2.", "model.visual.blocks.#.norm2."},
    {"v.blk.#.attn_qkv.", "model.visual.blocks.#.attn.qkv."},
    {"v.blk.#.attn_out.", "model.visual.blocks.#.attn.proj."},
    {"v.blk.#.ffn_up.", "model.visual.blocks.#.mlp.linear_fc1."},
    {"v.blk.#.ffn_down.", "model.visual.blocks.#.mlp.linear_fc2."},
    {0},
};

// NULL unless the renaming applies.
static char *rename_by(const renaming *rule, const char *name) {
  const char *pattern = rule->gguf, *number = name;
  int digits = 0;
  for (; *pattern; pattern++) {
    if (*pattern == '#') {
      number = name;
      name += digits = (int)strspn(name, "0123456789");
    } else if (*pattern != *name++) {
      return NULL;
    }
  }
  int before = (int)strcspn(rule->hub, "#");
  const char *after = rule->hub + before + (rule->hub[before] == '#');
  return format_string("%.*s%.*s%s%s", before, rule->hub, digits, number, after, name);
}

static char *rename_tensor(const renaming *rules, const char *name) {
  char *key = NULL;
  for (; rules->gguf && !key; rules++) key = rename_by(rules, name);
  return key ? key : format_string("%s", name);
}

// The size of one of a tensor's axes, or NULL if there is no such tensor or axis.
static json_t *size_of(const checkpoint *self, const char *name, int axis) {
  const tensor *found = gguf_find_stored(self, name);
  return found && axis < found->shape.rank ? json_integer(found->shape.sizes[axis]) : NULL;
}

// Each family reads only its own of these keys.
static json_t *translate_config(const checkpoint *self) {
  static const renaming keys[] = {
      {"clip.vision.attention.head_count", "num_attention_heads"},
      {"clip.vision.attention.head_count", "num_heads"},
      {"clip.vision.attention.head_count", "num_key_value_heads"},
      {"clip.vision.attention.layer_norm_epsilon", "rms_norm_eps"},
      {"clip.vision.block_count", "depth"},
      {"clip.vision.block_count", "num_hidden_layers"},
      {"clip.vision.embedding_length", "hidden_size"},
      {"clip.vision.embedding_length", "mm_embed_dim"},
      {"clip.vision.feed_forward_length", "intermediate_size"},
      {"clip.vision.patch_size", "patch_size"},
      {"clip.vision.spatial_merge_size", "spatial_merge_size"},
  };
  json_t *config = json_pack("{sb sb so* so* so* so*}", "standardize",
                             gguf_find_stored(self, "v.std_bias") != NULL, "use_clipped_linears",
                             gguf_find_stored(self, "v.blk.0.attn_q.input_max") != NULL, "head_dim",
                             size_of(self, "v.blk.0.attn_q_norm.weight", 0),
                             "num_position_embeddings", size_of(self, "v.position_embd.weight", 0),
                             "position_embedding_size", size_of(self, "v.position_embd.weight", 1),
                             "mm_posemb_size", size_of(self, "v.position_embd.weight", 1));
  for (size_t i = 0; i < COUNT_OF(keys); i++) {
    json_object_set(config, keys[i].hub, json_object_get(self->gguf.keys, keys[i].gguf));
  }
  json_t *stacked = json_array(), *flag;
  size_t layer;
  json_array_foreach(json_object_get(self->gguf.keys, "clip.vision.is_deepstack_layers"), layer,
                     flag) {
    if (json_is_true(flag)) json_array_append_new(stacked, json_integer((json_int_t)layer));
  }
  json_object_set_new(config, "deepstack_visual_indexes", stacked);
  return config;
}

status gguf_translate_tower(checkpoint *self) {
  static const struct {
    const char *projector;
    const char *model_type;
    const renaming *names;
  } kinds[] = {
      {"gemma4v", "gemma4", gemma4_names},
      {"gemma4uv", "gemma4_unified", gemma4_unified_names},
      {"qwen3vl_merger", "qwen3_5", qwen_names},
  };
  const json_t *stated = json_object_get(self->gguf.keys, "clip.vision.projector_type");
  if (!stated) stated = json_object_get(self->gguf.keys, "clip.projector_type");
  const char *projector = json_is_string(stated) ? json_string_value(stated) : "missing";
  for (size_t i = 0; i < COUNT_OF(kinds); i++) {
    if (strcmp(projector, kinds[i].projector) != 0) continue;
    json_t *config = json_pack("{ss so}", "model_type", kinds[i].model_type, "vision_config",
                               translate_config(self));
    self->config = (document){config, self->gguf.file};
    for (size_t j = 0; j < self->tensors.count; j++) {
      tensor *each = &self->tensors.items[j];
      each->key = rename_tensor(kinds[i].names, each->name);
    }
    return ok();
  }
  return failure(STATUS_UNIMPLEMENTED, "%s: clip.projector_type is %.64s, which is not supported",
                 self->gguf.file, projector);
}
