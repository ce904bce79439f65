// The multi-token prediction layer that Qwen3.5's and GLM's checkpoints bring: one of the model's
// own layers of full attention, with keys and values of its own. Position i takes a state g and the
// token x that follows position i:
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

static void project_inputs(mtp *self, const pass *target, pass *p, gather_part state) {
  state.norm = self->state_norm;
  const operand *joined = trained_join(&self->base, target, p, self->embedding_norm, state);
  pass_record(p, op_linear((linear_op){p->rows, self->fc, joined, .output = p->hidden}));
}

static void record(drafter *base, const pass *target, int count) {
  mtp *self = (mtp *)base;
  const model_description *model = &self->base.model;
  const layer_block *attention = model->layers->blocks[0];
  pass context = trained_begin_shifted(&self->base, target);
  gather_part state = {target->hidden, target->rows, .norm = target->model->final_norm};
  trained_gather(&context, state, context.hidden);
  project_inputs(self, target, &context, (gather_part){context.hidden, .from_rows = context.rows});
  pass_add_norm(&context, (add_norm_op){.rows = context.rows});
  attention_store((const attention_block *)attention, &context,
                  pass_normalize(&context, attention->input_norm));
  if (!count) return;

  pass own = trained_begin(&self->base, target, (draft_rows_op){.rows_each = 1, .idle_shift = 1});
  state.pick = self->base.made.last_rows;
  for (int i = 0; i < count; i++) {
    trained_gather(&own, state, own.hidden);
    project_inputs(self, target, &own, (gather_part){own.hidden, .from_rows = own.rows});
    trained_choose_next(&self->base, &own, forward_layers(&own), i);
    state = (gather_part){own.hidden, own.rows, .norm = model->final_norm};
  }
}

// The names of the parts around the layer.
typedef struct {
  const char *scope;  // NULL: the layer's, which is numbered as if it followed the model's last
  const char *fc, *embedding_norm, *state_norm, *final_norm;
} layout;

// Qwen's, GLM's and GGUF's.
static const layout layouts[] = {
    {"mtp.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"},
    {NULL, "eh_proj", "enorm", "hnorm", "shared_head.norm"},
    {NULL, "nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"},
};

enum { SCOPE_BYTES = sizeof((loader *)NULL)->scope };

static void write_scope(const checkpoint *source, const layout *names, char scope[SCOPE_BYTES]) {
  double layers = json_number_value(json_object_get(source->config.keys, "num_hidden_layers"));
  if (names->scope) {
    snprintf(scope, SCOPE_BYTES, "%s", names->scope);
  } else {
    snprintf(scope, SCOPE_BYTES, "model.layers.%g.", layers);
  }
}

static const layout *find_layout(const checkpoint *source) {
  for (const layout *names = layouts; names < layouts + COUNT_OF(layouts); names++) {
    char scope[SCOPE_BYTES], key[2 * SCOPE_BYTES];
    write_scope(source, names, scope);
    snprintf(key, sizeof key, "%s%s.weight", scope, names->state_norm);
    if (checkpoint_find(source, key)) return names;
  }
  return NULL;
}

static bool matches(const checkpoint *source) {
  return find_layout(source);
}

// A layer that the config gives full attention.
static int find_full_attention(const model_description *target) {
  int layer = target->layer_count - 1;
  while (layer && target->layers[layer].blocks[0]->kind != &attention_kind) layer--;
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
  write_scope(base->from.source, names, from->scope);
  if (names->scope) snprintf(from->scope, sizeof from->scope, "%slayers.0.", names->scope);
  kind->describe_layer(from, find_full_attention(target), model->layers);
  model->layer_count = 1;
  if (model->layers->blocks[0]->kind != &attention_kind) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "layer_types",
                  "gives the MTP layer no full attention");
  }
  write_scope(base->from.source, names, from->scope);
  self->fc = load_linear(from, names->fc, model->hidden, 2 * model->hidden, false);
  self->embedding_norm = load_norm(from, names->embedding_norm, model->hidden);
  self->state_norm = load_norm(from, names->state_norm, model->hidden);
  model->final_norm = load_norm(from, names->final_norm, model->hidden);

  // The checkpoint's other tensors are its model's, or copies of its embedding and head.
  for (size_t i = 0; i < base->from.source->tensors.count; i++) from->tensors.used[i] = true;
}

static void round_fc(trained *base) {
  trained_round(base, &((mtp *)base)->fc, NARROW_INT8);
}

const trained_kind mtp_kind = {sizeof(mtp), matches, describe, round_fc};
