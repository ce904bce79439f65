// Prompt lookup (n-gram) drafting: proposes what followed the same tokens earlier in the sequence.
// It has no weights.
//
// The tokens are a paged state like keys and values, so they come back with a cached prefix, and a
// sequence can see no others than its own.
#include "model/blocks/block.h"
#include "model/drafters/drafters.h"

typedef struct {
  layer_block base;
  int window;
} history_block;

typedef struct {
  drafter base;
  model_description model;
  layer_description layer;
  history_block history;
} lookup;

static block_matrices list_no_matrices(const layer_block *self) {
  (void)self;
  return (block_matrices){0};
}

static state_spec history_state(const layer_block *base, size_t kv_item_bytes) {
  (void)kv_item_bytes;
  return (state_spec){.kind = STATE_PAGED,
                      .window = ((const history_block *)base)->window,
                      .unit_bytes = PAGE_TOKENS * sizeof(int32_t)};
}

static const block_kind history_kind = {sizeof(history_block), list_no_matrices,
                                        .state = history_state};

// The widest window among the target's pools, or 0 if any layer sees all keys. The tokens are
// stored in that pool's pages, and so need no page table of their own.
static int widest_window(const model_description *target) {
  state_spec *states = NEW_ARRAY(state_spec, target->state_count);
  list_states(target, 1, states);
  int widest = 0;
  bool is_unlimited = false;
  for (const state_spec *each = states; each < states + target->state_count; each++) {
    is_unlimited |= each->kind == STATE_PAGED && !each->window;
    if (each->window > widest) widest = each->window;
  }
  free(states);
  return is_unlimited ? 0 : widest;
}

static void record(drafter *base, const pass *target, int count) {
  const history_block *history = &((lookup *)base)->history;
  const placed_state *pages = &target->shared->states[history->base.state];
  ARRAY_PUSH(&target->shared->ops, op_lookup((lookup_op){draft_sink_of(target), count, pages->pool,
                                                         history->window, pages->memory}));
}

static void destroy(drafter *self) {
  free(self);
}

drafter *lookup_create(const model_description *target) {
  lookup *self = NEW(lookup);
  *self = (lookup){
      .base = {&self->model, DECODE_ROW_LIMIT - 1, record, .name = "lookup", .destroy = destroy},
      .model = {.layer_count = 1, .layers = &self->layer, .state_count = target->state_count + 1},
      .layer = {1, {&self->history.base}},
      .history = {{&history_kind, .state = target->state_count}, widest_window(target)},
  };
  return &self->base;
}
