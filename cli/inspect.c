#include <stdio.h>

#include "base/numbers.h"
#include "cli/command.h"
#include "cli/model_files.h"
#include "cli/plan_table.h"
#include "cuda/cuda.h"
#include "model/parallel/shard.h"
#include "model/state/kv_plan.h"

typedef struct {
  char text[24];
} amount;

// Such as "14.2 GB".
static amount scaled(double value, const char *unit) {
  static const char *const prefixes[] = {"", "k", "M", "G", "T"};
  size_t power = 0;
  for (; value >= 999.5 && power + 1 < COUNT_OF(prefixes); power++) value /= 1000;
  amount result;
  snprintf(result.text, sizeof result.text, "%.3g %s%s", value, prefixes[power], unit);
  return result;
}

static void print_architecture(const model_files *files) {
  const model_description *shape = &files->model->description;
  printf("%s\n%s: %d layers, width %d, vocabulary %d, context %d\n", files->name,
         files->model->family, shape->layer_count, shape->hidden, shape->vocabulary,
         shape->context);
  for (int i = 0; i < shape->layer_count; i++) {
    const layer_description *layer = &shape->layers[i];
    if (!layer->experts.down) continue;
    printf("%d experts of width %d, %d for each token\n", layer->experts.down->bank,
           layer->experts.down->columns, layer->router.top_k);
    break;
  }
  bool inside = json_object_get(files->checkpoint->gguf.keys, "tokenizer.ggml.tokens");
  const char *beside = files->checkpoint->tokenizer.bytes ? "tokenizer.json" : "none";
  printf("tokenizer: %s\n", inside ? "in the GGUF file" : beside);
}

#define USAGE_COLUMNS "%-18s %9s %9s %12s  %s"

static void print_usage(const weight_usage *usage) {
  printf(USAGE_COLUMNS, usage->role, scaled(usage->weight_count, "").text,
         scaled(usage->size_bytes, "B").text, scaled(usage->token_bytes, "B").text, usage->format);
  printf(*usage->format ? " (%s)\n" : "%s\n", usage->encoding.text);
}

// Returns their bytes.
static double print_weights(const model *opened) {
  int count;
  weight_usage *list = model_list_usage(opened, &count);
  weight_usage total = {.role = "total", .format = ""};
  printf("\n" USAGE_COLUMNS "\n", "role", "weights", "bytes", "read a token", "format");
  for (const weight_usage *usage = list; usage < list + count; usage++) {
    print_usage(usage);
    total.weight_count += usage->weight_count;
    total.size_bytes += usage->size_bytes;
    total.token_bytes += usage->token_bytes;
  }
  print_usage(&total);
  free(list);
  return total.size_bytes;
}

static void print_pool(const model_description *shape, const pool_shape *pool) {
  const attention_block *block = NULL;
  int layers = 0;
  for (int i = 0; i < shape->layer_count; i++) {
    if (shape->layers[i].attention.window != pool->window) continue;
    block = &shape->layers[i].attention;
    layers++;
  }
  if (!block) return;
  printf("%d layers of %d heads (%d for KV) of size %d keep ", layers, block->heads,
         block->kv_heads, block->head_size);
  if (pool->window) {
    printf("the last %d tokens", pool->window);
  } else {
    printf("every token");
  }
  printf(": %s of KV a token\n", scaled((double)pool->page_bytes / PAGE_TOKENS, "B").text);
}

static status plan_kv(const model_description *shape, const settings *asked, size_t budget_bytes,
                      runner_capacity *out) {
  *out = (runner_capacity){
      .slots = 1, .step_tokens = CUDA_STEP_TOKENS, .queue_depth = CUDA_QUEUE_DEPTH};
  runner_options options = {.fp8_cache = asked->fp8_cache};
  return kv_plan(shape, &options, CUDA_OPERAND_BYTES, budget_bytes, out);
}

static status print_shares(const model_description *shape, double weight_bytes) {
  putchar('\n');
  for (int ranks = 2; ranks <= MIN(8, shape->vocabulary); ranks *= 2) {
    size_t most_bytes = 0;
    for (int rank = 0; rank < ranks; rank++) {
      model_description *share;
      TRY(shard_create(shape, rank, ranks, &share));
      most_bytes = MAX(most_bytes, shard_bytes(share));
      shard_destroy(share);
    }
    printf("each of %d ranks holds at most %s of the weights (%.1f%%)\n", ranks,
           scaled(most_bytes, "B").text, 100 * most_bytes / weight_bytes);
  }
  return ok();
}

static status print_memory(const model_description *shape, double weight_bytes,
                           const settings *asked) {
  size_t gpu_bytes = asked->gpu_memory;
  runner_capacity whole, fitting;
  TRY(plan_kv(shape, asked, SIZE_MAX, &whole));
  double needed = weight_bytes;
  putchar('\n');
  for (const pool_shape *pool = whole.pools; pool < whole.pools + whole.pool_count; pool++) {
    print_pool(shape, pool);
    needed += (double)pool->page_bytes *
              kv_pages_held(pool, whole.context, CUDA_QUEUE_DEPTH * CUDA_STEP_TOKENS);
  }
  TRY(print_shares(shape, weight_bytes));
  printf("\nOn a GPU, not counting working memory:\n");
  printf("  the whole context of %d tokens needs %s\n", whole.context, scaled(needed, "B").text);
  if (!gpu_bytes) return ok();
  bool fits = plan_kv(shape, asked, MAX(gpu_bytes - weight_bytes, 0), &fitting).code == STATUS_OK;
  printf("  %s holds a context of %d tokens\n", scaled(gpu_bytes, "B").text,
         fits ? fitting.context : 0);
  return ok();
}

static status run_inspect(const settings *asked) {
  model_files files;
  status result = model_files_open(asked, &files);
  if (result.code == STATUS_OK) {
    const model_description *shape = &files.model->description;
    print_architecture(&files);
    result = asked->plan ? print_plan_table(shape)
                         : print_memory(shape, print_weights(files.model), asked);
  }
  model_files_close(&files);
  return result;
}

const command inspect_command = {
    .name = "inspect",
    .summary = "Describe a model's layers, formats and memory, without loading it",
    .example = EXAMPLE_MODEL " --gpu-memory 8GB",
    .groups = OPTIONS_MEMORY | OPTIONS_INSPECT,
    .run = run_inspect,
};
