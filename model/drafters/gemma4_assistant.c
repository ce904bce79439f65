// Gemma 4's assistant: a few dense Gemma layers that have only queries, and read the target's keys
// and values. For each draft, from the last token x and the state g that predicted it:
//
//     y = N(layers(pre_projection [embedding(x) ; g]));  x = choose(head y);  g = post_projection y
//
// All drafts see the same keys, from the position of the target's last row. Nothing is stored.
//
// The assistants of E2B and E4B choose only among the tokens of the best few clusters. Their head
// is so small that all of it is still computed.
#include <string.h>

#include "base/numbers.h"
#include "model/drafters/trained.h"

typedef struct {
  trained base;
  matrix *pre_projection;
  matrix *post_projection;
} assistant;

static void record(drafter *base, const pass *target, int count) {
  if (!count) return;
  assistant *self = (assistant *)base;
  pass own = trained_begin(&self->base, target, (draft_rows_op){.rows_each = 1});
  float *projected = pass_take_for_step(&own, sizeof(float) * own.rows * target->model->hidden);
  gather_part state = {target->hidden, target->rows, self->base.made.last_rows,
                       .norm = target->model->final_norm};
  for (int i = 0; i < count; i++) {
    const operand *joined = trained_join(&self->base, target, &own, NULL, state);
    pass_multiply_into(&own, self->pre_projection, joined, own.hidden);
    const operand *normalized = forward_layers(&own);
    if (i + 1 < count) {
      pass_multiply_into(&own, self->post_projection, normalized, projected);
    }
    trained_choose_next(&self->base, &own, normalized, i);
    state = (gather_part){projected, .from_rows = own.rows};
  }
}

// Compares with a tolerance, since GGUF gives unrotated dimensions a frequency just above 0.
static bool rotates_alike(const rope_spec *a, const rope_spec *b) {
  bool alike = a->size == b->size && a->frequencies->length == b->frequencies->length;
  for (int i = 0; alike && i < a->frequencies->length; i++) {
    float own = a->frequencies->values[i];
    alike = fabsf(own - b->frequencies->values[i]) <= 1e-5F * own + 1e-20F;
  }
  return alike;
}

// The target's last attention block of the same kind, sliding or global, as told by its RoPE.
// Failing that, the last that has a window if and only if `own` has.
static const attention_block *find_keys(const model_description *target,
                                        const attention_spec *own) {
  const attention_block *alike = NULL, *near = NULL;
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(target, &at));) {
    if (each->kind != &attention_kind) continue;
    const attention_block *block = (const attention_block *)each;
    if (rotates_alike(&block->spec.rope, &own->rope)) alike = block;
    if (!near || !block->spec.window == !own->window) near = block;
  }
  return alike ? alike : near;
}

static void share_keys(loader *from, const model_description *target, attention_block *own) {
  const attention_block *source = find_keys(target, &own->spec);
  const attention_spec *spec = &own->spec;
  require_equal(from, "sliding_window", spec->window, source->spec.window);
  require_equal(from, spec->window ? "head_dim" : "global_head_dim", spec->head_size,
                source->spec.head_size);
  require_equal(from, spec->window ? "num_key_value_heads" : "num_global_key_value_heads",
                spec->kv_heads, source->spec.kv_heads);
  if (!rotates_alike(&spec->rope, &source->spec.rope)) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "rope_parameters", "differ from the target's");
  }
  own->base.state = source->base.state;
}

// A rank has only some of the target's KV heads, so it takes the queries of those.
static status shard(drafter *base, const model_description *share, int rank, int ranks) {
  trained *self = (trained *)base;
  bool *whole_states = NEW_ARRAY(bool, share->state_count);
  self->cutter = (sharder){rank, ranks, .whole_states = whole_states};
  bool agrees = true;
  for (int i = 0; i < self->model.layer_count; i++) {
    attention_block *own = (attention_block *)self->model.layers[i].blocks[0];
    if (!find_keys(share, &own->spec)->base.split) continue;
    trained_drop(self, own->qkv);
    trained_drop(self, own->output);
    attention_kind.shard(&own->base, &self->cutter);
    agrees &= own->base.split;
  }
  free(whole_states);
  ARRAY_APPEND(&self->matrices, self->cutter.matrices.items, self->cutter.matrices.count);
  self->model.matrices = self->matrices.items;
  if (agrees) return ok();
  return failure(STATUS_INVALID_ARGUMENT,
                 "the drafter's num_attention_heads can't be shared among %d ranks", ranks);
}

static bool matches(const checkpoint *source) {
  const json_t *config = source->config.keys;
  const char *type = json_string_value(json_object_get(config, "model_type"));
  return type && (!strcmp(type, "gemma4_assistant") || !strcmp(type, "gemma4_unified_assistant"));
}

// token_ordering lists the tokens cluster by cluster.
static void describe_clusters(trained *self, loader *from) {
  int vocabulary = self->stored.vocabulary;
  int count = config_size_or(from, "num_centroids", vocabulary, 2048);
  self->kept_clusters = config_size_or(from, "centroid_intermediate_top_k",
                                       MIN(count, FLOOR_CLASSES), MIN(count, 32));
  self->centroids =
      load_linear(from, "masked_embedding.centroids", count, self->stored.hidden, false);
  self->cluster_map = new_vector(from, vocabulary);
  int64_t *tokens = read_integers(from, "masked_embedding.token_ordering", vocabulary);
  bool is_valid = tokens && vocabulary % count == 0;
  for (int i = 0; is_valid && i < vocabulary; i++) {
    int cluster = i / (vocabulary / count);
    is_valid = tokens[i] >= 0 && tokens[i] < vocabulary;
    if (is_valid) self->cluster_map->values[tokens[i]] = (float)cluster;
  }
  free(tokens);
  if (is_valid) return;
  config_refuse(from, STATUS_INVALID_ARGUMENT, "num_centroids",
                "is %d, so token_ordering must list the %d tokens in as many equal clusters", count,
                vocabulary);
}

static void describe(trained *base, loader *from) {
  assistant *self = (assistant *)base;
  const model_description *target = base->from.target;
  model_description *model = &base->stored;
  base->base = (drafter){.draft_limit = DECODE_ROW_LIMIT - 1,
                         .record = record,
                         .name = "Gemma 4 assistant",
                         .costs.per_draft = 0.08F,
                         .sequence_limit = 256,
                         .shard = shard};
  from->section = base->from.source->config.keys;
  require_equal(from, "backbone_hidden_size",
                config_size(from, "backbone_hidden_size", WIDTH_LIMIT), target->hidden);
  from->section = NULL;
  require_equal(from, "vocab_size", config_size(from, "vocab_size", VOCABULARY_LIMIT),
                target->vocabulary);
  json_object_set_new(from->config, "max_position_embeddings", json_integer(target->context));
  json_object_set_new(from->config, "num_kv_shared_layers", json_true());
  describe_as(from, &gemma4_assistant_family, model);
  self->pre_projection =
      load_linear(from, "pre_projection", model->hidden, 2 * target->hidden, false);
  self->post_projection =
      load_linear(from, "post_projection", target->hidden, model->hidden, false);
  from->section = base->from.source->config.keys;
  if (config_flag(from, "use_ordered_embeddings")) describe_clusters(base, from);
  from->section = NULL;
  model->state_count = target->state_count;
  model->embedding_scale = target->embedding_scale;
  for (int i = 0; i < model->layer_count && from->result.code == STATUS_OK; i++) {
    share_keys(from, target, (attention_block *)model->layers[i].blocks[0]);
  }
}

static void round_projections(trained *base) {
  assistant *self = (assistant *)base;
  if (base->model.embedding != base->model.head) trained_drop(base, base->model.embedding);
  base->model.embedding = NULL;  // It embeds with the target's; its own is only its head.
  trained_round(base, &self->pre_projection, NARROW_INT8);
  trained_round(base, &self->post_projection, NARROW_INT8);
}

const trained_kind gemma4_assistant_kind = {sizeof(assistant), matches, describe,
                                            round_projections};
