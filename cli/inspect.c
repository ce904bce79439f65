#include <stdio.h>

#include "base/numbers.h"
#include "cli/command.h"
#include "cli/model_files.h"
#include "cli/plan_table.h"
#include "cuda/cuda.h"
#include "model/blocks/activations.h"
#include "model/blocks/latent.h"
#include "model/parallel/shard.h"
#include "model/run/runner.h"
#include "text/files.h"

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

static void print_latent_attention(const layer_block *first) {
  if (first->kind != &latent_kind) return;
  const latent_spec *spec = &((const latent_block *)first)->spec;
  printf("%d heads over a latent of %d", spec->heads, spec->latent_size);
  if (spec->indexer.top_k) printf(", and an indexer that chooses %d tokens", spec->indexer.top_k);
  putchar('\n');
}

static void print_architecture(const model_files *files) {
  const model_description *shape = &files->model->description;
  printf("%s\n%s: %d layers, width %d, vocabulary %d, context %d\n", files->name,
         files->model->family, shape->layer_count, shape->hidden, shape->vocabulary,
         shape->context);
  print_latent_attention(shape->layers->blocks[0]);
  block_matrix_list all = list_block_matrices(shape);
  for (const block_matrix *each = all.items; each < all.items + all.count; each++) {
    if (!each->is_bank || each->weights->rows != shape->hidden || each->weights->gate.kind) {
      continue;
    }
    printf("%d experts of width %d, %d for each token\n", each->weights->bank,
           each->weights->columns, each->routing->top_k);
    break;
  }
  free(all.items);
}

static void print_tokenizer(const checkpoint *source) {
  named_files files = {0};
  status result = text_files_read(source, &files);
  const char *words = "none";
  if (result.code != STATUS_OK) {
    words = result.message;
  } else if (named_files_find(&files, TOKENIZER_FILE)) {
    words = source->gguf.keys ? "in the GGUF file" : TOKENIZER_FILE;
  } else if (named_files_find(&files, CONVERTED_TOKENIZER_FILE)) {
    words = "converted from vocab.json, tokenizer.model, tiktoken.model or tekken.json";
  }
  printf("tokenizer: %s\n", words);
  text_files_deinit(&files);
}

#define USAGE_COLUMNS "%-18s %9s %9s %12s  %s"

static void print_usage(const weight_usage *usage) {
  printf(USAGE_COLUMNS, usage->role, scaled(usage->weight_count, "").text,
         scaled(usage->size_bytes, "B").text, scaled(usage->token_bytes, "B").text, usage->format);
  printf(*usage->format ? " (%s)\n" : "%s\n", usage->encoding.text);
}

// Returns the weights' total bytes.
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

static void print_pool(const pool_shape *pool, int layers) {
  printf("%d layers keep ", layers);
  if (pool->window) {
    printf("the last %d tokens", pool->window);
  } else {
    printf("every token");
  }
  printf(": %s of KV a token\n", scaled((double)pool->page_bytes / PAGE_TOKENS, "B").text);
}

static double state_bytes(const runner_capacity *capacity) {
  return (double)capacity->state_pages * capacity->pools[capacity->state_pool].page_bytes;
}

// The model's states as they would be on a GPU. The caller frees them.
static state_spec *states_of(const model_description *shape, const settings *asked) {
  state_spec *states = NEW_ARRAY(state_spec, shape->state_count);
  list_states(shape, asked->fp8_cache ? 1 : CUDA_OPERAND_BYTES, states);
  return states;
}

// The bytes of one page, over the layers that keep every token.
static size_t page_bytes(const model_description *shape, const settings *asked) {
  state_spec *states = states_of(shape, asked);
  size_t total = 0;
  for (const state_spec *each = states; each < states + shape->state_count; each++) {
    if (each->kind == STATE_PAGED && !each->window) total += each->unit_bytes;
  }
  free(states);
  return total;
}

// Prints the pools that a GPU would have, and leaves them in `out`.
static status print_pools(const model_description *shape, const settings *asked,
                          runner_capacity *out) {
  *out = (runner_capacity){
      .slots = 1, .step_tokens = CUDA_STEP_TOKENS, .queue_depth = CUDA_QUEUE_DEPTH};
  state_spec *states = states_of(shape, asked);
  status result = kv_find_pools(states, shape->state_count, out);
  putchar('\n');
  for (int pool = 0; pool < out->pool_count; pool++) {
    int layers = 0;
    for (int i = 0; i < shape->state_count; i++) layers += kv_pool_of(out, &states[i]) == pool;
    print_pool(&out->pools[pool], layers);
  }
  int recurrent = 0;
  for (int i = 0; i < shape->state_count; i++) recurrent += states[i].kind == STATE_RECURRENT;
  if (recurrent) {
    printf("%d layers keep a recurrent state: %s a sequence\n", recurrent,
           scaled(state_bytes(out), "B").text);
  }
  free(states);
  return result;
}

static status print_shares(const model_description *shape, double weight_bytes,
                           const settings *asked) {
  putchar('\n');
  for (int ranks = 2; ranks <= MIN(8, shape->vocabulary); ranks *= 2) {
    size_t most_bytes = 0, most_page_bytes = 0;
    for (int rank = 0; rank < ranks; rank++) {
      model_description *share;
      TRY(shard_create(shape, rank, ranks, &share));
      most_bytes = MAX(most_bytes, model_bytes(share));
      most_page_bytes = MAX(most_page_bytes, page_bytes(share, asked));
      shard_destroy(share);
    }
    printf("each of %d ranks holds at most %s of the weights (%.1f%%)", ranks,
           scaled(most_bytes, "B").text, 100 * most_bytes / weight_bytes);
    if (most_page_bytes) {
      printf(", and %s of KV a token", scaled((double)most_page_bytes / PAGE_TOKENS, "B").text);
    }
    putchar('\n');
  }
  return ok();
}

// Loads the model as `sheaf serve` would, on a GPU that only counts its memory.
static status print_fit(const model_files *files, const settings *asked, backend *gpu) {
  runner_options options = {.memory_bytes = asked->gpu_memory, .fp8_cache = asked->fp8_cache};
  runner *loaded;
  status result = runner_create_with(
      gpu, &files->model->description,
      &(runner_parts){.drafter = files->drafter, .tower = files->tower}, &options, &loaded);
  printf("  %s holds a context of %d tokens", scaled(asked->gpu_memory, "B").text,
         loaded ? runner_get_capacity(loaded)->context : 0);
  if (loaded) {
    const runner_capacity *capacity = runner_get_capacity(loaded);
    printf(", with %d streams and steps of %d tokens\n", capacity->slots, capacity->step_tokens);
  } else {
    printf(": %s\n", result.message);
  }
  runner_destroy(loaded);
  gpu->destroy(gpu);
  return ok();
}

static status print_memory(const model_files *files, double weight_bytes, const settings *asked) {
  const model_description *shape = &files->model->description;
  runner_capacity pools;
  TRY(print_pools(shape, asked, &pools));
  TRY(print_shares(shape, weight_bytes, asked));
  double needed = weight_bytes + LEAST_STATES * state_bytes(&pools);
  for (const pool_shape *pool = pools.pools; pool < pools.pools + pools.pool_count; pool++) {
    needed += (double)pool->page_bytes *
              kv_pages_held(pool, shape->context, CUDA_QUEUE_DEPTH * CUDA_STEP_TOKENS);
  }
  printf("\nOn a GPU:\n  the whole context of %d tokens needs %s, and working memory\n",
         shape->context, scaled(needed, "B").text);
  if (!asked->gpu_memory) return ok();
  backend *gpu;
  if (cuda_simulated_backend_create(&CUDA_HOPPER_CARD, asked->gpu_memory, &gpu).code == STATUS_OK) {
    return print_fit(files, asked, gpu);
  }
  size_t left_bytes = MAX(asked->gpu_memory - weight_bytes, 0);
  bool fits = kv_plan(shape->context, &(runner_options){0}, left_bytes, &pools).code == STATUS_OK;
  printf("  %s holds a context of %d tokens at most; a build with CUDA counts working memory too\n",
         scaled(asked->gpu_memory, "B").text, fits ? pools.context : 0);
  return ok();
}

static status run_inspect(const settings *asked) {
  model_files files;
  status result = model_files_open(asked, &files);
  if (result.code == STATUS_OK && asked->fp8_cache) {
    result = latent_check_fp8_cache(&files.model->description);
  }
  if (result.code == STATUS_OK) {
    model_description *shape = &files.model->description;
    choose_activations(shape, asked->activations);
    print_architecture(&files);
    print_tokenizer(files.checkpoint);
    result = asked->plan ? print_plan_table(shape)
                         : print_memory(&files, print_weights(files.model), asked);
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
