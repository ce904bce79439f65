// EAGLE-3: one layer, with keys and values of its own. Position i takes a state g and the token x
// that follows position i:
//
//     h = g + attention([N(embedding(x)) ; N(g)]);  h += MLP(N(h));  logits = head N(h)
//
// Where the target has run, g = fc [three of its residual streams]. For later drafts it is h.
#include <stdio.h>
#include <string.h>

#include "model/drafters/trained.h"

typedef struct {
  trained base;
  matrix *fc;
  vector *state_norm;
  bool normalizes_residual;  // h = N(g) + attention
  bool normalizes_output;    // the next g is N(h)
} eagle3;

static const attention_block *attention_of(const eagle3 *self) {
  return (const attention_block *)self->base.model.layers->blocks[0];
}

static const operand *join_inputs(eagle3 *self, const pass *target, pass *p) {
  return trained_join(&self->base, target, p, attention_of(self)->base.input_norm,
                      (gather_part){p->hidden, p->rows, .norm = self->state_norm});
}

static void record(drafter *base, const pass *target, int count) {
  eagle3 *self = (eagle3 *)base;
  const model_description *model = &self->base.model;
  pass context = trained_begin_shifted(&self->base, target);
  trained_project_taps(&self->base, &context, self->fc);
  attention_store(attention_of(self), &context, join_inputs(self, target, &context));
  if (!count) return;

  pass own = trained_begin(&self->base, target, (draft_rows_op){.rows_each = 1, .idle_shift = 1});
  const layer_block *mlp = model->layers->blocks[1];
  trained_gather(&own,
                 (gather_part){context.hidden, context.rows, .pick = self->base.made.last_rows},
                 own.hidden);
  for (int i = 0; i < count; i++) {
    if (i && self->normalizes_output) {
      trained_gather(&own, (gather_part){own.hidden, own.rows, .norm = model->final_norm},
                     own.hidden);
    }
    const operand *input = join_inputs(self, target, &own);
    if (self->normalizes_residual) {
      trained_gather(&own, (gather_part){own.hidden, own.rows, .norm = self->state_norm},
                     own.hidden);
    }
    trained_add(&own, attention_apply(attention_of(self), &own, input));
    trained_add(&own, mlp->kind->run(mlp, &own));
    trained_choose_next(&self->base, &own, pass_normalize(&own, model->final_norm), i);
  }
}

static bool matches(const checkpoint *source) {
  const json_t *config = source->config.keys;
  const char *type = json_string_value(json_object_get(config, "speculators_model_type"));
  const char *name = json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
  return type ? !strcmp(type, "eagle3") : name && strstr(name, "Eagle3");
}

static void describe_layer(eagle3 *self, loader *from) {
  model_description *model = &self->base.stored;
  bool is_named = has_module(from, "midlayer.self_attn.q_proj");
  snprintf(from->scope, sizeof from->scope, is_named ? "midlayer." : "layers.0.");
  bool biased = config_flag(from, "attention_bias");
  attention_plan plan = {
      layer_slides(from, 0, false) ? config_size(from, "sliding_window", CONTEXT_LIMIT) : 0,
      biased,
      biased,
      .head_norms = !strcmp(config_text_or(from, "model_type", ""), "qwen3"),
      .input_width = 2 * model->hidden,
  };
  model->layers = NEW(layer_description);
  add_attention(from, model->layers, plan);
  add_usual_mlp(from, model->layers, config_flag(from, "mlp_bias"));
  self->state_norm = load_norm(from, "hidden_norm", model->hidden);
}

static void describe(trained *base, loader *from) {
  eagle3 *self = (eagle3 *)base;
  const model_description *target = base->from.target;
  model_description *model = &base->stored;
  base->base = (drafter){.draft_limit = DECODE_ROW_LIMIT - 1,
                         .record = record,
                         .name = "EAGLE-3",
                         .costs.per_draft = 0.04F,
                         .sequence_limit = 256,
                         .stores = true};
  bool of_speculators = config_get(from, "speculators_model_type");
  trained_describe_sizes(base, from);
  if (model->layer_count != 1) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "num_hidden_layers", "must be 1 for EAGLE-3");
    model->layer_count = 1;
  }
  if (config_get(from, "use_aux_hidden_state") && !config_flag(from, "use_aux_hidden_state")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "use_aux_hidden_state",
                  "is false, which is not supported");
  }
  int layers = target->layer_count;
  memcpy(base->taps, (int[]){2, layers / 2, layers - 3}, sizeof(int[3]));
  base->tap_count = 3;

  // In SpecForge's configs, id i means the output of layer i. In NVIDIA's, which look the same, it
  // means the input of layer i. They give themselves away where the last id is the layer count.
  const char *key = "eagle_aux_hidden_state_layer_ids";
  const json_t *ids = config_get(from, key);
  bool names_last = json_integer_value(json_array_get(ids, json_array_size(ids) - 1)) == layers;
  trained_read_taps(base, from, key, !of_speculators && !names_last);

  int width = base->tap_count * target->hidden;
  if (config_flag(from, "norm_before_fc"))
    base->joint_tap_norm = load_norm(from, "input_norm", width);
  for (int i = 0; config_flag(from, "fc_norm") && i < base->tap_count; i++) {
    char name[24];
    snprintf(name, sizeof name, "fc_norm.%d", i);
    base->tap_norms[i] = load_norm(from, name, target->hidden);
  }
  self->normalizes_residual = config_flag(from, "norm_before_residual");
  self->normalizes_output = config_flag(from, "norm_output");
  self->fc = load_linear(from, "fc", model->hidden, width, false);
  trained_describe_ends(base, from);
  describe_layer(self, from);
}

static void round_fc(trained *base) {
  trained_round(base, &((eagle3 *)base)->fc, NARROW_INT8);
}

const trained_kind eagle3_kind = {sizeof(eagle3), matches, describe, round_fc};
