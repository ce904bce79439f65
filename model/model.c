#include "model/model.h"

#include "model/blocks/block.h"
#include "model/families/describe.h"
#include "model/generation.h"

static void choose_activations(matrix *weights, activation_option option) {
  for (matrix_part *part = weights->parts; part < weights->parts + weights->part_count; part++) {
    if (option == ACTIVATIONS_16_BIT) part->activations = ACTIVATIONS_UNQUANTIZED;
    if (option != ACTIVATIONS_FP8) continue;
    bool by_block = part->encoding.code == NUMBER_E4M3 && part->encoding.group;
    activation_kind usual = by_block ? ACTIVATIONS_FP8_PER_GROUP : ACTIVATIONS_FP8_PER_TOKEN;
    if (!part->activations && activations_suit(usual, &part->encoding)) part->activations = usual;
    part->activations_asked = part->activations != ACTIVATIONS_UNQUANTIZED;
  }
}

void model_choose_activations(model *self, activation_option option) {
  block_matrix_list all = list_block_matrices(&self->description);
  for (const block_matrix *each = all.items; each < all.items + all.count; each++) {
    bool is_router = each->routing && !each->is_bank;
    choose_activations(each->weights, is_router ? ACTIVATIONS_16_BIT : option);
  }
  free(all.items);
  choose_activations(self->description.head, ACTIVATIONS_16_BIT);
  choose_activations(self->description.embedding, ACTIVATIONS_16_BIT);
}

status model_open(checkpoint *source, model **out) {
  model *self = NEW(model);
  status result = describe_model(source, &self->family, &self->description);
  if (result.code == STATUS_OK) result = read_generation(source, self);
  if (result.code == STATUS_OK) {
    model_choose_activations(self, ACTIVATIONS_AS_DECLARED);
    *out = self;
  } else {
    model_close(self);
  }
  return result;
}

void model_close(model *self) {
  if (!self) return;
  description_deinit(&self->description);
  free(self->suppressed_tokens.items);
  free(self);
}
