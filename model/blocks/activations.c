#include "model/blocks/activations.h"

#include "model/blocks/block.h"

static void choose_for(matrix *weights, activation_option option) {
  for (matrix_part *part = weights->parts; part < weights->parts + weights->part_count; part++) {
    if (option == ACTIVATIONS_16_BIT) part->activations = ACTIVATIONS_UNQUANTIZED;
    if (option != ACTIVATIONS_FP8) continue;
    bool by_block = part->encoding.code == NUMBER_E4M3 && part->encoding.group;
    activation_kind usual = by_block ? ACTIVATIONS_FP8_PER_GROUP : ACTIVATIONS_FP8_PER_TOKEN;
    if (!part->activations && activations_suit(usual, &part->encoding)) part->activations = usual;
    part->activations_asked = part->activations != ACTIVATIONS_UNQUANTIZED;
  }
}

void choose_activations(model_description *model, activation_option option) {
  block_matrix_list all = list_block_matrices(model);
  for (const block_matrix *each = all.items; each < all.items + all.count; each++) {
    bool is_router = each->routing && !each->is_bank;
    choose_for(each->weights, is_router ? ACTIVATIONS_16_BIT : option);
  }
  free(all.items);
  choose_for(model->head, ACTIVATIONS_16_BIT);
  choose_for(model->embedding, ACTIVATIONS_16_BIT);
}
