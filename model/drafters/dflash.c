// DFlash: drafts a whole block in one pass. Its layers attend to keys and values that come straight
// from some of the target's layers, and to the block, which is the new sample and then mask tokens.
//
//     c = N(fc [the target's residual streams]);  each layer stores its K and V of c
//     logits = head N(layers(embedding [sample, mask, mask, ...]))
//
// The block's own K and V lie past the sequence's end, where the next step's overwrite them.
//
// Two variants choose their drafts from left to right, and add to the logits a term for the token
// before. In DSpark that term is a low-rank product. DFlash2 weighs the product by the row's state,
// chooses only among the row's best tokens, and also wraps each attention and MLP in convolutions
// along the block.
#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "model/drafters/trained.h"

typedef struct {
  matrix *projection;  // gives the part of the weights that varies by row: [side][tap][group]
  vector *base;        // [side][tap][hidden]
} convolution;

typedef struct {
  trained base;
  matrix *fc;
  vector *context_norm;
  int32_t mask_token;
  int first_draft_row;  // 0 if a row predicts the token after it; 1 if it predicts its own

  // The low-rank term of DSpark and DFlash2; NULL in plain DFlash.
  matrix *predecessors;  // [vocabulary][rank]
  matrix *successors;    // [the head's rows][rank]

  // Of DFlash2.
  matrix *selector;  // [rank][hidden]
  int candidate_count;
  convolution *convolutions;  // for each block
  int tap_count, group_size;
} dflash;

static attention_block *attention_of(const model_description *model, int layer) {
  return (attention_block *)model->layers[layer].blocks[0];
}

static void store_context(dflash *self, const pass *target) {
  const model_description *model = &self->base.model;
  pass context = pass_begin(target->shared, model, target->work);
  trained_project_taps(&self->base, &context, self->fc);
  pass_add_norm(&context, (add_norm_op){.rows = context.rows});
  const operand *normalized = pass_normalize(&context, self->context_norm);
  for (int i = 0; i < model->layer_count; i++) {
    attention_store(attention_of(model, i), &context, normalized);
  }
}

static add_norm_branch apply_block(const layer_block *block, pass *p, const operand *input) {
  if (block->kind == &attention_kind)
    return attention_apply((const attention_block *)block, p, input);
  const mlp_block *mlp = (const mlp_block *)block;
  return pass_project_out(p, mlp->down, pass_multiply(p, mlp->gate_up, input));
}

static add_norm_branch run_convolved(const dflash *self, const convolution *around,
                                     const layer_block *block, pass *p) {
  int width = p->model->hidden;
  float *normalized = pass_scratch(p, sizeof(float) * width);
  mix_rows_op mix = {
      .rows = p->rows,
      .rows_each = self->base.made.rows_each,
      .width = width,
      .tap_count = self->tap_count,
      .group_size = self->group_size,
      .from = normalized,
      .base = around->base,
      .own = pass_multiply(p, around->projection, pass_normalize(p, block->input_norm)),
      .own_stride = around->projection->rows,
      .operands = pass_operands(p, width),
  };
  trained_gather(p, (gather_part){p->hidden, p->rows, .norm = block->input_norm}, normalized);
  pass_record(p, op_mix_rows(mix));
  mix.from = apply_block(block, p, mix.operands).sums;
  mix.first_base = self->tap_count * width;
  mix.first_own = mix.own_stride / 2;
  mix.operands = NULL;
  mix.floats = pass_sums(p);
  pass_record(p, op_mix_rows(mix));
  return (add_norm_branch){mix.floats, .addends = 1};
}

static const operand *run_layers(const dflash *self, pass *p) {
  if (!self->convolutions) return forward_layers(p);
  const convolution *around = self->convolutions;
  pass_add_norm(p, (add_norm_op){.rows = p->rows});
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(p->model, &at));) {
    trained_add(p, run_convolved(self, around++, each, p));
  }
  return pass_normalize(p, p->model->final_norm);
}

static void choose_in_turn(dflash *self, pass *own, const operand *normalized,
                           choose_draft_op choice, int count) {
  int rank = self->predecessors->columns, rows_each = choice.rows_each;
  const float *weights = self->selector ? pass_multiply(own, self->selector, normalized) : NULL;
  if (self->selector) {
    choice.floors = trained_find_floors(own, choice.sums, choice.width, self->candidate_count);
  }
  pass turn = trained_begin_single(&self->base, own);
  float *before = pass_scratch(&turn, sizeof(float) * rank);
  operand *weighed = pass_operands(&turn, rank);
  float *addends = pass_scratch(&turn, sizeof(float) * choice.width);
  choice.addends = addends;
  choice.next_rows = turn.work->tokens;
  choice.drafts_each = 1;
  for (; choice.first_draft < count; choice.first_draft++, choice.first_row++) {
    pass_record(&turn, op_embed((embed_op){turn.work, self->predecessors, 1, .hidden = before}));
    pass_record(
        &turn, op_mix_rows((mix_rows_op){
                   turn.rows, 1, rank, 1, 1, before, .own = weights, .own_stride = rows_each * rank,
                   .first_own = choice.first_row * rank, .operands = weighed}));
    pass_multiply_into(&turn, self->successors, weighed, addends);
    pass_record(&turn, op_choose_draft(choice));
  }
}

static void record(drafter *base, const pass *target, int count) {
  dflash *self = (dflash *)base;
  store_context(self, target);
  if (!count) return;
  pass own = trained_begin(&self->base, target,
                           (draft_rows_op){.rows_each = self->first_draft_row + count,
                                           .shift = 1,
                                           .idle_shift = 1,
                                           .filler = self->mask_token});
  trained_embed(&self->base, target, own.work, own.hidden);
  const operand *normalized = run_layers(self, &own);
  choose_draft_op choice = trained_score(&self->base, &own, normalized);
  choice.first_row = self->first_draft_row;
  if (self->predecessors) {
    choose_in_turn(self, &own, normalized, choice, count);
    return;
  }
  choice.drafts_each = count;
  pass_record(&own, op_choose_draft(choice));
}

static bool matches(const checkpoint *source) {
  const json_t *config = source->config.keys;
  const char *type = json_string_value(json_object_get(config, "speculators_model_type"));
  if (type) return !strcmp(type, "dflash") || !strcmp(type, "dflash2") || !strcmp(type, "dspark");
  return json_object_get(config, "dflash_config") || json_object_get(config, "mask_token_id");
}

static void describe_layer(loader *from, int index, layer_description *layer) {
  bool slides = layer_slides(from, index, false), biased = config_flag(from, "attention_bias");
  attention_plan plan = {slides ? config_size(from, "sliding_window", CONTEXT_LIMIT) : 0, biased,
                         biased, .head_norms = true};
  bool is_causal = config_get(from, "is_causal")
                       ? config_flag(from, "is_causal")
                       : slides && !config_flag(from, "sliding_window_non_causal");
  add_attention(from, layer, plan)->spec.sees_block = !is_causal;
  add_usual_mlp(from, layer, false);
}

static void describe_dspark(dflash *self, loader *from) {
  if (strcmp(config_text_or(from, "markov_head_type", "vanilla"), "vanilla") != 0) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "markov_head_type", "is supported only as vanilla");
  }
  int rank = config_size(from, "markov_rank", WIDTH_LIMIT);
  self->predecessors =
      load_linear(from, "markov_head.markov_w1", self->base.from.target->vocabulary, rank, false);
  self->successors =
      load_linear(from, "markov_head.markov_w2", self->base.stored.vocabulary, rank, false);
}

static void describe_dflash2(dflash *self, loader *from) {
  const model_description *model = &self->base.stored;
  int rank = config_size(from, "selector_rank", WIDTH_LIMIT);
  self->candidate_count =
      config_size(from, "selector_top_k", MIN(FLOOR_CLASSES, model->vocabulary));
  self->predecessors = load_linear(from, "candidate_selector.predecessor_codebook",
                                   self->base.from.target->vocabulary, rank, false);
  self->successors =
      load_linear(from, "candidate_selector.successor_codebook", model->vocabulary, rank, false);
  self->selector =
      load_linear(from, "candidate_selector.hidden_projection", rank, model->hidden, false);
  self->tap_count = config_size(from, "conv_kernel_size", DECODE_ROW_LIMIT);
  self->group_size = config_size(from, "conv_group_size", model->hidden);
  if (model->hidden % self->group_size) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "conv_group_size", "does not divide hidden_size");
  }
  int size = 2 * self->tap_count * model->hidden;
  self->base.owned = self->convolutions = NEW_ARRAY(convolution, 2 * (size_t)model->layer_count);
  for (int i = 0; i < 2 * model->layer_count; i++) {
    snprintf(from->scope, sizeof from->scope, "layers.%d.%s_conv.", i / 2,
             i % 2 ? "mlp" : "attention");
    self->convolutions[i] = (convolution){
        load_linear(from, "kernel_projection", size / self->group_size, model->hidden, false),
        load_flat(from, "base_kernel", size)};
  }
}

// Which of the target's layers are read if the config names none, as in z-lab's own code.
static void spread_taps(trained *self) {
  int count = self->tap_count = MIN(self->stored.layer_count, TAP_LIMIT),
      layers = self->from.target->layer_count;
  for (int i = 0; i < count; i++) {
    self->taps[i] =
        1 + (count == 1 ? layers / 2 : (int)rint(1 + (double)i * (layers - 4) / (count - 1)));
  }
}

static void describe(trained *base, loader *from) {
  dflash *self = (dflash *)base;
  const model_description *target = base->from.target;
  model_description *model = &base->stored;
  bool of_speculators = config_get(from, "speculators_model_type");
  trained_describe_sizes(base, from);
  if (config_get(from, "num_target_layers")) {
    require_equal(from, "num_target_layers", config_size(from, "num_target_layers", LAYER_LIMIT),
                  target->layer_count);
  }
  spread_taps(base);
  trained_read_taps(base, from, of_speculators ? "aux_hidden_state_layer_ids" : "target_layer_ids",
                    !of_speculators);
  model->embedding_scale = (float)config_number_or(from, "input_embedding_scale",
                                                   of_speculators ? 1 : target->embedding_scale);
  model->logit_scale = (float)config_number_or(from, "output_multiplier", 1);
  model->logit_cap = config_flag(from, "final_logit_softcapping")
                         ? (float)config_number(from, "final_logit_softcapping")
                         : 0;
  const json_t *mask = config_get(from, "mask_token_id");
  if (!json_is_integer(mask) || json_integer_value(mask) < 0 ||
      json_integer_value(mask) >= target->vocabulary) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "mask_token_id", "must be a token of the target");
  }
  self->mask_token = (int32_t)json_integer_value(mask);
  bool is_dspark = config_get(from, "markov_rank");
  bool from_anchor =
      config_get(from, "sample_from_anchor") ? config_flag(from, "sample_from_anchor") : is_dspark;
  self->first_draft_row = !from_anchor;
  int limit = config_size_or(from, "block_size", CONTEXT_LIMIT, 16) - self->first_draft_row;
  base->base = (drafter){.draft_limit = MIN(limit, DECODE_ROW_LIMIT - 1),
                         .record = record,
                         .name = "DFlash",
                         .costs.per_step = 0.15F,
                         .sequence_limit = 80,
                         .stores = true};

  trained_describe_ends(base, from);
  self->fc = load_linear(from, "fc", model->hidden, base->tap_count * target->hidden, false);
  self->context_norm = load_norm(from, "hidden_norm", model->hidden);
  if (is_dspark && config_flag(from, "markov_rank")) describe_dspark(self, from);
  if (config_get(from, "selector_rank")) describe_dflash2(self, from);
  from->scope[0] = 0;
  describe_layers(from, &(family){.describe_layer = describe_layer}, model);
}

static void round_others(trained *base) {
  dflash *self = (dflash *)base;
  trained_round(base, &self->fc, NARROW_INT8);
  if (self->successors) trained_round(base, &self->successors, NARROW_INT8);
}

const trained_kind dflash_kind = {sizeof(dflash), matches, describe, round_others};
