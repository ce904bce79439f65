#include "cli/plan_table.h"

#include <stdio.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "cuda/cuda.h"

static const int STEP_SIZES[] = {1, 8, 64, CUDA_STEP_TOKENS};

typedef struct {
  const char *role;
  const matrix *weights;
  const router_block *router;
} product;

typedef ARRAY(product) product_list;

static bool are_alike(product a, product b) {
  const matrix *first = a.weights, *second = b.weights;
  bool alike = a.role == b.role && first->rows == second->rows &&
               first->columns == second->columns && first->part_count == second->part_count;
  for (int i = 0; alike && i < first->part_count; i++) {
    alike = encoding_equal(&first->parts[i].encoding, &second->parts[i].encoding);
  }
  return alike;
}

static void add_if_new(product_list *list, product more) {
  if (!more.weights) return;
  for (size_t i = 0; i < list->count; i++) {
    if (are_alike(list->items[i], more)) return;
  }
  ARRAY_PUSH(list, more);
}

static product_list list_products(const model_description *shape) {
  product_list list = {0};
  for (int i = 0; i < shape->layer_count; i++) {
    const layer_description *layer = &shape->layers[i];
    const product own[] = {
        {"q, k and v", layer->attention.qkv, NULL},
        {"attention output", layer->attention.output, NULL},
        {"dense gate and up", layer->dense.gate_up, NULL},
        {"dense down", layer->dense.down, NULL},
        {"router", layer->router.scores, &layer->router},
        {"experts' gate and up", layer->experts.gate_up, &layer->router},
        {"experts' down", layer->experts.down, &layer->router},
    };
    for (size_t j = 0; j < COUNT_OF(own); j++) add_if_new(&list, own[j]);
  }
  add_if_new(&list, (product){"head", shape->head, NULL});
  return list;
}

static status print_product(product own) {
  const matrix *weights = own.weights;
  cuda_choice choices[COUNT_OF(STEP_SIZES)];
  for (size_t i = 0; i < COUNT_OF(STEP_SIZES); i++) {
    TRY(cuda_describe_product(weights, own.router, STEP_SIZES[i], &choices[i]));
  }
  printf("\n%s, %d x %d", own.role, weights->rows, weights->columns);
  for (const matrix_part *part = weights->parts; part < weights->parts + weights->part_count;
       part++) {
    if (part > weights->parts && encoding_equal(&part->encoding, &part[-1].encoding)) continue;
    printf("; %s", encoding_describe(&part->encoding).text);
  }
  putchar('\n');
  for (size_t i = 0; i < COUNT_OF(STEP_SIZES); i++)
    printf("  %4d: %s\n", STEP_SIZES[i], choices[i].text);
  return ok();
}

status print_plan_table(const model_description *shape) {
  printf("\nOn an H100 or an H200, for so many tokens in a step: each kernel, and its blocks.\n");
  product_list list = list_products(shape);
  status result = ok();
  for (size_t i = 0; i < list.count && result.code == STATUS_OK; i++)
    result = print_product(list.items[i]);
  free(list.items);
  return result;
}
