#include "cli/plan_table.h"

#include <stdio.h>

#include "base/memory.h"
#include "cuda/cuda.h"
#include "model/blocks/block.h"

static const int STEP_SIZES[] = {1, 8, 64, CUDA_STEP_TOKENS};

static bool are_alike(block_matrix a, block_matrix b) {
  const matrix *first = a.weights, *second = b.weights;
  bool alike = a.name == b.name && first->rows == second->rows &&
               first->columns == second->columns && first->part_count == second->part_count;
  for (int i = 0; alike && i < first->part_count; i++) {
    alike = encoding_equal(&first->parts[i].encoding, &second->parts[i].encoding);
  }
  return alike;
}

static void add_if_new(block_matrix_list *list, block_matrix more) {
  for (size_t i = 0; i < list->count; i++) {
    if (are_alike(list->items[i], more)) return;
  }
  ARRAY_PUSH(list, more);
}

static block_matrix_list list_products(const model_description *shape) {
  block_matrix_list all = list_block_matrices(shape), distinct = {0};
  for (size_t i = 0; i < all.count; i++) {
    if (all.items[i].name) add_if_new(&distinct, all.items[i]);
  }
  ARRAY_PUSH(&distinct, (block_matrix){.name = "head", shape->head});
  free(all.items);
  return distinct;
}

static status print_product(block_matrix own) {
  const matrix *weights = own.weights;
  cuda_choice choices[COUNT_OF(STEP_SIZES)];
  for (size_t i = 0; i < COUNT_OF(STEP_SIZES); i++) {
    TRY(cuda_describe_product(weights, own.routing, own.routing && !own.is_bank, STEP_SIZES[i],
                              &choices[i]));
  }
  printf("\n%s, %d x %d", own.name, weights->rows, weights->columns);
  for (const matrix_part *part = weights->parts; part < weights->parts + weights->part_count;
       part++) {
    if (part > weights->parts && encoding_equal(&part->encoding, &part[-1].encoding)) continue;
    printf("; %s", encoding_describe(&part->encoding).text);
  }
  putchar('\n');
  for (size_t i = 0; i < COUNT_OF(STEP_SIZES); i++) {
    printf("  %4d: %s\n", STEP_SIZES[i], choices[i].text);
  }
  return ok();
}

status print_plan_table(const model_description *shape) {
  printf("\nOn an H100 or an H200, for so many tokens in a step: each kernel, and its blocks.\n");
  block_matrix_list list = list_products(shape);
  status result = ok();
  for (size_t i = 0; i < list.count && result.code == STATUS_OK; i++) {
    result = print_product(list.items[i]);
  }
  free(list.items);
  return result;
}
