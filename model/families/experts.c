// Expert banks and routers. Quantizers and converters rename and regroup them, so one family turns
// up in several layouts, and the tensors say which.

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
    int step = plan.interleaved ? 2 : 1;
    bank.parts[0] = (part_plan){names->gate, width, 2 * width, 0, step};
    bank.parts[1] = (part_plan){names->gate, width, 2 * width, plan.interleaved ? 1 : width, step};
  }
  return bank;
}

static void note_missing(loader *from, const char *what) {
  loader_note(from,
              failure(STATUS_INVALID_ARGUMENT, "%s: the tensors of the %s under %s are missing",
                      from->tensors.source->path, what, from->scope));
}

feed_forward_block load_experts(loader *from, experts_plan plan) {
  int hidden = from->model->hidden;
  feed_forward_block block = {.input_norm = load_vector(from, plan.norm, hidden)};
  for (const expert_names *names = layouts; names < layouts + COUNT_OF(layouts); names++) {
    matrix_plan gate_up = plan_gate_up(names, plan, hidden);
    if (!has_matrix(from, gate_up)) continue;
    matrix_plan down = plan_bank(names, plan);
    down.parts[0] = (part_plan){.module = names->down, .rows = hidden};
    down.columns = plan.width;
    block.gate_up = load_matrix(from, gate_up);
    block.down = load_matrix(from, down);
    return block;
  }
  note_missing(from, "experts");
  return block;
}

router_block load_router(loader *from, experts_plan plan, const char *top_k_key) {
  router_block block = {.top_k = config_size(from, top_k_key, plan.count), .renormalize = true};
  for (size_t i = 0; i < COUNT_OF(routers); i++) {
    if (!has_matrix(from, (matrix_plan){.parts = {{routers[i]}}})) continue;
    block.scores = load_linear(from, routers[i], plan.count, from->model->hidden, plan.biased);
    return block;
  }
  note_missing(from, "router");
  return block;
}

void load_mixture(loader *from, experts_plan plan, layer_description *layer) {
  plan.norm = "post_attention_layernorm";
  bool local = config_get(from, "num_local_experts");  // transformers takes either name
  plan.count = config_size(from, local ? "num_local_experts" : "num_experts", EXPERT_LIMIT);
  if (!plan.width) plan.width = config_size(from, "intermediate_size", WIDTH_LIMIT);
  layer->experts = load_experts(from, plan);
  layer->router = load_router(from, plan, "num_experts_per_tok");
}
