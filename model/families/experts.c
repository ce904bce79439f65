// Expert banks and routers. Quantizers and converters rename and regroup them, so one family turns
// up in several layouts, and the tensors say which.

#include <string.h>

#include "model/families/family.h"

typedef struct {
  const char *scope;
  bank_layout layout;
  const char *gate;
  const char *up;  // NULL: fused with the gate
  const char *down;
} expert_names;

static const expert_names layouts[] = {
    {"mlp.experts.", BANK_PER_EXPERT, "gate_proj", "up_proj", "down_proj"},
    {"mlp.experts.", BANK_STACKED, "gate_up_proj", NULL, "down_proj"},
    {"mlp.experts.", BANK_STACKED, "gate_proj", "up_proj", "down_proj"},
    {"mlp.switch_mlp.", BANK_STACKED, "gate_proj", "up_proj", "down_proj"},
    {"experts.", BANK_PER_EXPERT, "gate_proj", "up_proj", "down_proj"},
    {"experts.", BANK_STACKED, "gate_up_proj", NULL, "down_proj"},
    {"experts.switch_glu.", BANK_STACKED, "gate_proj", "up_proj", "down_proj"},
    {"moe.experts.", BANK_PER_EXPERT, "gate_proj", "up_proj", "down_proj"},
    {"moe.", BANK_STACKED, "gate_up_proj", NULL, "down_proj"},
    {"block_sparse_moe.experts.", BANK_PER_EXPERT, "w1", "w3", "w2"},
    {"block_sparse_moe.experts.", BANK_PER_EXPERT, "gate_proj", "up_proj", "down_proj"},
    {"block_sparse_moe.experts.", BANK_STACKED, "gate_up_proj", NULL, "down_proj"},
    {"block_sparse_moe.", BANK_STACKED, "input_linear", NULL, "output_linear"},
    {"block_sparse_moe.switch_mlp.", BANK_STACKED, "gate_proj", "up_proj", "down_proj"},
};

static const char *const routers[] = {
    "mlp.gate",
    "mlp.router",
    "router.proj",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
};

static const char *const selection_biases[] = {
    "mlp.gate.e_score_correction_bias",
    "mixer.gate.e_score_correction_bias",
    "mlp.e_score_correction_bias",
    "block_sparse_moe.e_score_correction_bias",
};

static matrix_plan plan_bank(const expert_names *names, experts_plan plan) {
  return (matrix_plan){
      .scope = names->scope,
      .layout = plan.interleaved && !names->up ? BANK_TRANSPOSED : names->layout,
      .experts = plan.count,
      .biased = plan.biased,
  };
}

static matrix_plan plan_gate_up(const expert_names *names, experts_plan plan, int hidden) {
  matrix_plan bank = plan_bank(names, plan);
  int width = plan.width;
  bank.columns = hidden;
  bank.gate = plan.gate;
  if (names->up) {
    bank.parts[0] = (part_plan){.module = names->gate, .rows = width};
    bank.parts[1] = (part_plan){.module = names->up, .rows = width};
  } else {
    int stride = plan.interleaved ? 2 : 1;
    bank.parts[0] = (part_plan){names->gate, width, 2 * width, 0, stride, NULL};
    bank.parts[1] =
        (part_plan){names->gate, width, 2 * width, plan.interleaved ? 1 : width, stride, NULL};
  }
  return bank;
}

static void note_missing(loader *from, const char *what) {
  loader_note(from,
              failure(STATUS_INVALID_ARGUMENT, "%s: the tensors of the %s under %s are missing",
                      from->tensors.source->path, what, from->scope));
}

static void load_banks(loader *from, experts_plan plan, moe_block *self) {
  int hidden = from->model->hidden;
  for (const expert_names *names = layouts; names < layouts + COUNT_OF(layouts); names++) {
    matrix_plan gate_up = plan_gate_up(names, plan, hidden);
    if (!has_matrix(from, gate_up)) continue;
    matrix_plan down = plan_bank(names, plan);
    down.parts[0] = (part_plan){.module = names->down, .rows = hidden};
    down.columns = plan.width;
    self->gate_up = load_matrix(from, gate_up);
    self->down = load_matrix(from, down);
    return;
  }
  note_missing(from, "experts");
}

static matrix *load_router(loader *from, experts_plan plan) {
  for (size_t i = 0; i < COUNT_OF(routers); i++) {
    if (!has_module(from, routers[i])) continue;
    return load_linear(from, routers[i], plan.count, from->model->hidden, plan.biased);
  }
  note_missing(from, "router");
  return NULL;
}

moe_block *add_moe(loader *from, layer_description *layer, experts_plan plan) {
  moe_block *self = layer_add_block(layer, &moe_kind);
  self->base.input_norm = load_norm(from, plan.norm, from->model->hidden);
  load_banks(from, plan, self);
  self->routing = (routing_spec){plan.count, config_size(from, plan.top_k_key, plan.count),
                                 .renormalize = true};
  if (self->gate_up) {
    const encoding *scheme = &self->gate_up->parts[0].encoding;
    self->routing.integer_experts = scheme->code == NUMBER_UNSIGNED && scheme->code_bits < 8;
  }
  self->router = load_router(from, plan);
  return self;
}

moe_block *add_usual_moe(loader *from, layer_description *layer, experts_plan plan) {
  plan.norm = "post_attention_layernorm";
  plan.top_k_key = "num_experts_per_tok";
  bool local = config_get(from, "num_local_experts");  // transformers takes either name
  plan.count = config_size(from, local ? "num_local_experts" : "num_experts", EXPERT_LIMIT);
  if (!plan.width) plan.width = config_size(from, "intermediate_size", WIDTH_LIMIT);
  return add_moe(from, layer, plan);
}

static vector *load_selection_bias(loader *from, int experts) {
  for (size_t i = 0; i < COUNT_OF(selection_biases); i++) {
    if (!has_module(from, selection_biases[i])) continue;
    return load_vector(from, selection_biases[i], experts);
  }
  note_missing(from, "router's e_score_correction_bias");
  return NULL;
}

void route_by_sigmoid(loader *from, routing_spec *routing) {
  const char *function = config_text_or(from, "scoring_func", "sigmoid");
  if (strcmp(function, "sigmoid") != 0) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "scoring_func", "is %.64s, which is not supported",
                  function);
  }
  routing->sigmoid = true;
  routing->scale = 1;
  routing->selection_bias = load_selection_bias(from, routing->experts);
}

void route_by_grouped_sigmoid(loader *from, routing_spec *routing) {
  route_by_sigmoid(from, routing);
  routing->renormalize = config_flag(from, "norm_topk_prob");
  routing->scale = (float)config_number(from, "routed_scaling_factor");
  int groups = config_size(from, "n_group", routing->experts);
  int kept = config_size(from, "topk_group", groups), size = routing->experts / groups;
  if (kept == groups) return;
  if (routing->experts % groups || size < 2) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "n_group",
                  "is %d, which does not divide the %d experts into groups of two or more", groups,
                  routing->experts);
  } else if (kept * size < routing->top_k) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "topk_group",
                  "is %d, which leaves fewer experts than the %d to choose", kept, routing->top_k);
  }
  routing->groups = groups;
  routing->kept_groups = kept;
}

void add_mlp_or_experts(loader *from, layer_description *layer, bool dense) {
  if (dense) {
    add_usual_mlp(from, layer, false);
    return;
  }
  gating gate = config_gate(from, "hidden_act", "silu");
  experts_plan plan = {
      .norm = "post_attention_layernorm",
      .top_k_key = "num_experts_per_tok",
      .count = config_size(from, "n_routed_experts", EXPERT_LIMIT),
      .width = config_size(from, "moe_intermediate_size", WIDTH_LIMIT),
      .gate = gate,
  };
  moe_block *routed = add_moe(from, layer, plan);
  route_by_grouped_sigmoid(from, &routed->routing);

  int shared_count = config_count(from, "n_shared_experts", WIDTH_LIMIT / plan.width);
  if (!shared_count) return;
  mlp_block *shared =
      add_bare_mlp(from, layer, "mlp.shared_experts.", shared_count * plan.width, gate, false);
  shared->base.input_norm = routed->base.input_norm;
  shared->base.parallel = true;
}
