// The multi-token prediction layer that the checkpoints of Qwen3.5, DeepSeek, GLM and Nemotron
// bring: one of the model's own layers of full or latent attention, with keys and values of its
// own. Position i takes a state g and the token x that follows position i:
//
//     y = N(layer(fc [N(embedding(x)) ; N(g)]));  logits = head y
//
// Where the target has run, g is its state after its final norm. For later drafts it is y.
#include <stdio.h>

#include "model/drafters/trained.h"

typedef struct {
  trained base;
  matrix *fc;
  vector *embedding_norm, *state_norm;
} mtp;

static bool is_latent(const model_description *model) {
  return model->layers->blocks[0]->kind == &latent_kind;
}

// g is the source's residual stream, under its final norm.
static void project_inputs(mtp *self, const pass *target, pass *p, const pass *source) {
  gather_part state = {source->hidden, source->rows, .norm = self->state_norm,
                       .inner_norm = source->model->final_norm};
  const operand *joined = trained_join(&self->base, target, p, self->embedding_norm, state);
  pass_multiply_into(p, self->fc, joined, p->hidden);
}

static void record(drafter *base, const pass *target, int count) {
  mtp *self = (mtp *)base;
  const model_description *model = &self->base.model;
  const layer_block *attention = model->layers->blocks[0];
  pass context = trained_begin_shifted(&self->base, target);
  project_inputs(self, target, &context, target);
  pass_add_norm(&context, (add_norm_op){.rows = context.rows});
  const operand *input = pass_normalize(&context, attention->input_norm);
  if (is_latent(model)) {
    latent_store((const latent_block *)attention, &context, input);
  } else {
    attention_store((const attention_block *)attention, &context, input);
  }
  if (!count) return;

  pass own = trained_begin(&self->base, target, (draft_rows_op){.rows_each = 1, .idle_shift = 1});
  trained_gather(&own,
                 (gather_part){context.hidden, context.rows, .pick = self->base.made.last_rows},
                 own.hidden);
  for (int i = 0; i < count; i++) {
    if (i) project_inputs(self, target, &own, &own);
    trained_choose_next(&self->base, &own, forward_layers(&own), i);
  }
}

// Ranks split an MTP layer of latent attention as they split the target's layers. Left whole, it
// would take up to 20 GB on each rank, and its cache as much as that of eight split layers.
static status shard(drafter *base, const model_description *share, int rank, int ranks) {
  (void)share;
  trained *self = (trained *)base;
  block_matrix_list whole = list_block_matrices(&self->model);
  for (size_t i = 0; i < whole.count; i++) trained_drop(self, whole.items[i].weights);
  free(whole.items);
  sharder *cutter = &self->cutter;
  size_t earlier = cutter->matrices.count;
  cutter->rank = rank;
  cutter->ranks = ranks;
  cutter->whole_states = NEW_ARRAY(bool, self->model.state_count);
  block_iterator at = {0};
  for (layer_block *each; (each = next_block(&self->model, &at));) each->kind->shard(each, cutter);
  free(cutter->whole_states);
  ARRAY_APPEND(&self->matrices, cutter->matrices.items + earlier, cutter->matrices.count - earlier);
  self->model.matrices = self->matrices.items;
  return ok();
}

// The tensor names of the parts around the layer.
typedef struct {
  const char *scope;  // NULL: the layer's, which is numbered as if it followed the model's last
  const char *fc, *embedding_norm, *state_norm, *final_norm;
  const char *layers[2];  // within the scope. Nemotron's experts are a layer of their own.
} layout;

// Qwen's, Nemotron's, DeepSeek's and GLM's, and GGUF's.
static const layout layouts[] = {
    {"mtp.",
     "fc",
     "pre_fc_norm_embedding",
     "pre_fc_norm_hidden",
     "norm",
     {"layers.0.", "layers.1."}},
    {"mtp.layers.", "0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm", {"0.", "1."}},
    {NULL, "eh_proj", "enorm", "hnorm", "shared_head.norm", {"", ""}},
    {NULL, "nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm", {"", ""}},
};

enum { SCOPE_BYTES = sizeof((loader *)NULL)->scope };

static void write_scope(const checkpoint *source, const layout *names, const char *inner,
                        char scope[SCOPE_BYTES]) {
  double layers = json_number_value(json_object_get(source->config.keys, "num_hidden_layers"));
  if (names->scope) {
    snprintf(scope, SCOPE_BYTES, "%s%s", names->scope, inner);
  } else {
    snprintf(scope, SCOPE_BYTES, "model.layers.%g.%s", layers, inner);
  }
}

static const layout *find_layout(const checkpoint *source) {
  for (const layout *names = layouts; names < layouts + COUNT_OF(layouts); names++) {
    char scope[SCOPE_BYTES], key[2 * SCOPE_BYTES];
    write_scope(source, names, "", scope);
    snprintf(key, sizeof key, "%s%s.weight", scope, names->state_norm);
    if (checkpoint_find(source, key)) return names;
  }
  return NULL;
}

static bool matches(const checkpoint *source) {
  return find_layout(source);
}

// The number of the target's layer whose settings the MTP layer takes: the last that starts with a
// block of this kind, or else 0. Families with latent attention get the MTP layer's own number.
static int find_layer(const model_description *target, const block_kind *kind) {
  if (is_latent(target)) return target->layer_count;
  int layer = target->layer_count - 1;
  while (layer && target->layers[layer].blocks[0]->kind != kind) layer--;
  return layer;
}

static void describe(trained *base, loader *from) {
  mtp *self = (mtp *)base;
  const model_description *target = base->from.target;
  model_description *model = &base->stored;
  base->base = (drafter){.draft_limit = DECODE_ROW_LIMIT - 1,
                         .record = record,
                         .name = "MTP",
                         .costs.per_draft = 0.06F,
                         .sequence_limit = 256,
                         .stores = true};
  const family *kind = find_family(from);
  if (!kind) return;
  describe_sizes(from, kind, model);
  if (config_flag(from, "mtp_use_dedicated_embeddings")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "mtp_use_dedicated_embeddings", "is not supported");
  }
  require_equal(from, "hidden_size", model->hidden, target->hidden);
  require_equal(from, "vocab_size", model->vocabulary, target->vocabulary);
  model->state_count = target->state_count;
  model->layers = NEW_ARRAY(layer_description, model->layer_count);
  const layout *names = find_layout(base->from.source);
  const block_kind *const starts[] = {&attention_kind, &moe_kind};
  for (size_t i = 0; i < COUNT_OF(starts) && model->layers->block_count < 2; i++) {
    write_scope(base->from.source, names, names->layers[i], from->scope);
    kind->describe_layer(from, find_layer(target, starts[i]), model->layers);
  }
  model->layer_count = 1;
  if (is_latent(model)) {
    base->base.shard = shard;
  } else if (model->layers->blocks[0]->kind != &attention_kind) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "layer_types",
                  "gives the MTP layer no full attention");
  }
  write_scope(base->from.source, names, "", from->scope);
  self->fc = load_linear(from, names->fc, model->hidden, 2 * model->hidden, false);
  self->embedding_norm = load_norm(from, names->embedding_norm, model->hidden);
  self->state_norm = load_norm(from, names->state_norm, model->hidden);
  model->final_norm = load_norm(from, names->final_norm, model->hidden);

  // The checkpoint's other tensors are its model's, or copies of its embedding and head.
  for (size_t i = 0; i < base->from.source->tensors.count; i++) from->tensors.used[i] = true;
}

static void round_own(trained *base) {
  trained_round(base, &((mtp *)base)->fc, NARROW_INT8);
  if (!is_latent(&base->model)) return;
  latent_block *attention = (latent_block *)base->model.layers->blocks[0];
  trained_round(base, &attention->queries, NARROW_INT8);
  trained_round(base, &attention->output, NARROW_INT8);
}

const trained_kind mtp_kind = {sizeof(mtp), matches, describe, round_own};
