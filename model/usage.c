// Adds up a model's weights by role, format and encoding.

#include <string.h>

#include "model/blocks/block.h"
#include "model/formats/matrix.h"
#include "model/model.h"

typedef ARRAY(weight_usage) usage_list;

static void add(usage_list *list, weight_usage more) {
  for (weight_usage *same = list->items; same < list->items + list->count; same++) {
    if (strcmp(same->role, more.role) != 0 || strcmp(same->format, more.format) != 0 ||
        strcmp(same->encoding.text, more.encoding.text) != 0) {
      continue;
    }
    same->weight_count += more.weight_count;
    same->size_bytes += more.size_bytes;
    same->token_bytes += more.token_bytes;
    return;
  }
  // A role's entries stay together.
  size_t at = list->count;
  while (at > 0 && strcmp(list->items[at - 1].role, more.role) != 0) at--;
  if (at == 0) at = list->count;
  ARRAY_PUSH(list, more);
  memmove(&list->items[at + 1], &list->items[at], (list->count - 1 - at) * sizeof more);
  list->items[at] = more;
}

// A token reads `chosen` matrices of the bank, or, with none chosen, one row.
static void add_matrix(usage_list *list, const char *role, const matrix *weights, int chosen) {
  for (int i = 0; weights && i < weights->part_count; i++) {
    const matrix_part *part = &weights->parts[i];
    size_t rows = (size_t)weights->bank * part->rows;
    size_t row_bytes = encoding_row_bytes(&part->encoding, weights->columns);
    if (weights->bias) row_bytes += sizeof(float);
    add(list, (weight_usage){role, matrix_part_format(part), encoding_describe(&part->encoding),
                             rows * weights->columns, rows * row_bytes,
                             chosen ? row_bytes * part->rows * chosen : row_bytes});
  }
}

static void add_layers(usage_list *list, const model_description *description) {
  block_matrix_list all = list_block_matrices(description);
  for (const block_matrix *each = all.items; each < all.items + all.count; each++) {
    add_matrix(list, each->role, each->weights, each->is_bank ? each->routing->top_k : 1);
  }
  free(all.items);
}

weight_usage *model_list_usage(const model *self, int *count) {
  const model_description *description = &self->description;
  usage_list list = {0};
  ARRAY_RESERVE(&list, 1);
  bool tied = description->head == description->embedding;
  if (!tied) add_matrix(&list, "embedding", description->embedding, 0);
  add_matrix(&list, "layer embedding", description->per_layer.table, 0);
  add_matrix(&list, "layer inputs", description->per_layer.projection, 1);
  add_layers(&list, description);
  add_matrix(&list, tied ? "embedding and head" : "head", description->head, 1);

  encoding_name f32 = encoding_describe(&(encoding){.code = NUMBER_F32, .code_bits = 32});
  for (int i = 0; i < description->vector_count; i++) {
    size_t length = description->vectors[i]->length;
    size_t size_bytes = length * sizeof(float);
    add(&list, (weight_usage){"vectors", "dense", f32, length, size_bytes, size_bytes});
  }
  *count = (int)list.count;
  return list.items;
}
