// Loads trained drafters, and quantizes their weights.
#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "model/drafters/trained.h"
#include "model/families/describe.h"

extern const trained_kind dflash_kind, eagle3_kind, gemma4_assistant_kind, mtp_kind;
static const trained_kind *const kinds[] = {&gemma4_assistant_kind, &eagle3_kind, &dflash_kind,
                                            &mtp_kind};

void require_equal(loader *from, const char *key, int own, int targets) {
  if (own == targets) return;
  config_refuse(from, STATUS_INVALID_ARGUMENT, key, "is %d, but the target needs %d", own, targets);
}

void trained_describe_sizes(trained *self, loader *from) {
  static const char *const sections[] = {"transformer_layer_config", "dflash_config",
                                         "eagle_config"};
  for (size_t i = 0; i < COUNT_OF(sections); i++) {
    json_t *section = json_object_get(self->from.source->config.keys, sections[i]);
    if (json_is_object(section)) json_object_update(from->config, section);
  }
  if (!config_get(from, "rope_theta"))
    json_object_set_new(from->config, "rope_theta", json_real(1e4));
  const model_description *target = self->from.target;
  model_description *model = &self->stored;
  require_equal(from, "vocab_size", config_size(from, "vocab_size", VOCABULARY_LIMIT),
                target->vocabulary);
  require_equal(from, "hidden_size", config_size(from, "hidden_size", WIDTH_LIMIT), target->hidden);
  *model = (model_description){
      .vocabulary =
          config_size_or(from, "draft_vocab_size", target->vocabulary, target->vocabulary),
      .hidden = target->hidden,
      .context = target->context,
      .epsilon = (float)config_number_or(from, "rms_norm_eps", 1e-6),
      .branch_scale = 1,
      .embedding_scale = 1,
      .layer_count = config_size(from, "num_hidden_layers", LAYER_LIMIT),
      .state_count = target->state_count,
      .logit_scale = 1,
  };
}

static const tensor *take_tensor(loader *from, const char *name) {
  char key[128];
  snprintf(key, sizeof key, "%s%s", from->scope, name);
  const tensor *found = checkpoint_find(from->tensors.source, key);
  if (found) tensor_index_mark_used(&from->tensors, found);
  return found;
}

vector *load_flat(loader *from, const char *name, int length) {
  vector *values = new_vector(from, length);
  const tensor *stored = take_tensor(from, name);
  tensor_kind kind = stored ? stored->type->kind : TENSOR_OTHER;
  number_type type = kind == TENSOR_BF16  ? NUMBER_BF16
                     : kind == TENSOR_F16 ? NUMBER_F16
                                          : NUMBER_F32;
  if ((type == NUMBER_F32 && kind != TENSOR_F32) ||
      stored->size_bytes != (size_t)length * stored->type->block_bytes) {
    loader_note(from, failure(STATUS_INVALID_ARGUMENT, "%s%s must be a tensor of %d floats",
                              from->scope, name, length));
  } else {
    encoding_widen(type, stored->bytes, length, values->values);
  }
  return values;
}

int64_t *read_integers(loader *from, const char *name, int count) {
  const tensor *stored = take_tensor(from, name);
  const char *type = stored ? stored->type->name : "";
  size_t item_bytes = !strcmp(type, "I64") ? sizeof(int64_t) : sizeof(int32_t);
  if (type[0] != 'I' || stored->type->block_bytes != (int)item_bytes ||
      stored->size_bytes != count * item_bytes) {
    return NULL;
  }
  int64_t *values = NEW_ARRAY(int64_t, count);
  for (int i = 0; i < count; i++) {
    int32_t low;
    memcpy(&low, stored->bytes + i * item_bytes, sizeof low);
    values[i] = low;
    if (item_bytes > sizeof low) memcpy(&values[i], stored->bytes + i * item_bytes, item_bytes);
  }
  return values;
}

// Row j of the head stands for the token j + d2t[j].
static void load_token_map(trained *self, loader *from) {
  int rows = self->stored.vocabulary, vocabulary = self->from.target->vocabulary;
  if (!take_tensor(from, "d2t") && rows == vocabulary) return;
  int64_t *offsets = read_integers(from, "d2t", rows);
  bool is_valid = offsets;
  self->token_map = new_vector(from, rows);
  for (int i = 0; is_valid && i < rows; i++) {
    is_valid = offsets[i] >= -i && offsets[i] < vocabulary - i;
    if (is_valid) self->token_map->values[i] = (float)(i + offsets[i]);
  }
  free(offsets);
  if (is_valid) return;
  config_refuse(from, STATUS_INVALID_ARGUMENT, "draft_vocab_size",
                "is %d, so d2t must give as many of the target's tokens, as integers", rows);
}

void trained_describe_ends(trained *self, loader *from) {
  model_description *model = &self->stored;
  int vocabulary = self->from.target->vocabulary;
  model->final_norm = load_norm(from, "norm", model->hidden);
  if (has_module(from, "embed_tokens")) {
    model->embedding = load_linear(from, "embed_tokens", vocabulary, model->hidden, false);
  }
  if (model->vocabulary < vocabulary || has_module(from, "lm_head")) {
    model->head = load_linear(from, "lm_head", model->vocabulary, model->hidden, false);
  }
  load_token_map(self, from);

  // These serve training, or another way to choose the number of drafts.
  static const char *const idle[] = {"t2d", "verifier_norm.weight", "verifier_lm_head.weight",
                                     "confidence_head.proj.weight", "confidence_head.proj.bias"};
  for (size_t i = 0; i < COUNT_OF(idle); i++) take_tensor(from, idle[i]);
}

void trained_read_taps(trained *self, loader *from, const char *key, int offset) {
  const json_t *listed = config_get(from, key);
  int layers = self->from.target->layer_count;
  bool fits = !listed || (json_array_size(listed) && json_array_size(listed) <= TAP_LIMIT);
  if (listed && fits) self->tap_count = (int)json_array_size(listed);
  for (int i = 0; fits && i < self->tap_count; i++) {
    const json_t *id = json_array_get(listed, i);
    double tap = !listed               ? self->taps[i]
                 : json_is_integer(id) ? json_number_value(id) + offset
                                       : -1;
    fits = tap >= 0 && tap <= layers;
    if (fits) self->taps[i] = (int)tap;
  }
  if (fits) return;
  config_refuse(from, STATUS_INVALID_ARGUMENT, key, "must list up to %d of the target's %d layers",
                TAP_LIMIT, layers);
}

void trained_drop(trained *self, const matrix *weights) {
  for (size_t i = 0; i < self->matrices.count; i++) {
    if (self->matrices.items[i] != weights) continue;
    self->matrices.items[i] = self->matrices.items[--self->matrices.count];
    return;
  }
}

void trained_round(trained *self, matrix **weights, narrowing how) {
  const matrix *stored = *weights;
  bool shrinks = !self->from.keeps_weights;
  for (const matrix_part *part = stored->parts; part < stored->parts + stored->part_count; part++) {
    shrinks &= part->encoding.code_bits > (how == NARROW_INT4 ? 4 : 8) && !part->order;
  }
  if (!shrinks) return;
  trained_drop(self, *weights);
  *weights = narrow_create(*weights, how, NULL);
  ARRAY_PUSH(&self->matrices, *weights);
  ARRAY_PUSH(&self->rounded, *weights);
}

// The head is most of what a draft reads, so it gets 4 bits. The layers are so small that fewer
// than 8 would save little.
static void round_weights(trained *self) {
  model_description *model = &self->model;
  if (!model->head) {
    // The target's head may be sharded or replaced by its plan, so the drafter places a copy.
    model->head = self->from.target->head;
    sharder_cut(&self->cutter, &model->head, (slice_bounds){0});
    ARRAY_PUSH(&self->matrices, model->head);
  }
  trained_round(self, &model->head, NARROW_INT4);
  if (model->embedding) trained_round(self, &model->embedding, NARROW_INT8);
  block_iterator at = {0};
  for (layer_block *each; (each = next_block(&self->model, &at));) {
    if (each->kind == &attention_kind) {
      trained_round(self, &((attention_block *)each)->qkv, NARROW_INT8);
      trained_round(self, &((attention_block *)each)->output, NARROW_INT8);
    } else if (each->kind == &mlp_kind) {
      trained_round(self, &((mlp_block *)each)->gate_up, NARROW_INT8);
      trained_round(self, &((mlp_block *)each)->down, NARROW_INT8);
    }
  }
}

static void destroy(drafter *base) {
  trained *self = (trained *)base;
  sharder_clear(&self->cutter);
  for (size_t i = 0; i < self->rounded.count; i++) free(self->rounded.items[i]);
  free(self->rounded.items);
  free(self->matrices.items);
  free(self->owned);
  description_deinit(&self->stored);
  free(self);
}

static const trained_kind *find_kind(const checkpoint *source) {
  for (size_t i = 0; i < COUNT_OF(kinds); i++) {
    if (kinds[i]->matches(source)) return kinds[i];
  }
  return NULL;
}

bool drafter_is_built_in(const checkpoint *source) {
  return mtp_kind.matches(source);
}

status drafter_open(drafter_source from, drafter **out) {
  const trained_kind *kind = find_kind(from.source);
  if (!kind) {
    return failure(STATUS_UNIMPLEMENTED,
                   "%s describes no supported drafter; Sheaf has Gemma 4's assistant, EAGLE-3, "
                   "DFlash and MTP",
                   from.source->config.file);
  }
  trained *self = allocate(1, kind->size_bytes);
  self->from = from;
  loader reader = loader_begin(from.source, &self->stored);
  kind->describe(self, &reader);
  status result = loader_end(&reader);
  if (result.code != STATUS_OK) {
    destroy(&self->base);
    return result;
  }
  self->model = self->stored;
  ARRAY_APPEND(&self->matrices, self->stored.matrices, self->stored.matrix_count);
  kind->round(self);
  round_weights(self);
  self->model.matrices = self->matrices.items;
  self->model.matrix_count = (int)self->matrices.count;
  self->base.model = &self->model;
  self->base.tap = self->tap_count ? trained_tap : NULL;
  self->base.destroy = destroy;
  *out = &self->base;
  return ok();
}

void drafter_destroy(drafter *self) {
  if (self) self->destroy(self);
}
