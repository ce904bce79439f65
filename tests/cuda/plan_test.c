// Published models' steps and memory on simulated cards, which needs no GPU.
#include "base/numbers.h"
#include "cuda/cuda.h"
#include "model/blocks/attention.h"
#include "model/blocks/latent.h"
#include "model/blocks/mlp.h"
#include "model/blocks/moe.h"
#include "model/run/runner.h"
#include "tests/backend/random_weights.h"
#include "tests/cuda/plan_checks.h"
#include "tests/support/check.h"

// From NVIDIA's tables. Only Hopper runs the code for sm_90a.
static const struct {
  const char *name;
  cuda_card card;
} CARDS[] = {
    {"H200", {132, true, 227 << 10}},  {"A100", {108, false, 163 << 10}},
    {"L4", {58, false, 99 << 10}},     {"RTX 5090", {170, false, 99 << 10}},
    {"B200", {148, false, 227 << 10}},
};

typedef struct {
  const char *name;
  int vocabulary, hidden, layers, global_every;
  attention_spec sliding, global;
  sample_encoding plain, values, experts;  // `values` is that of v, and of the experts' down
  int mlp_width, expert_width;
  routing_spec routing;
  latent_spec latent;  // in place of the other attention, if it has heads
  int ranks;           // 0: one
} model_shape;

static const model_shape GEMMA = {"Gemma 4 26B NVFP4",
                                  262144,
                                  2816,
                                  30,
                                  6,
                                  {16, 8, 256, .window = 1024},
                                  {16, 2, 512, .value_from_key = true},
                                  LIKE_BF16,
                                  LIKE_BF16,
                                  LIKE_NVFP4,
                                  2112,
                                  704,
                                  .routing = {128, .top_k = 8}};
static const model_shape GPT_OSS = {"gpt-oss-20b",
                                    201088,
                                    2880,
                                    24,
                                    2,
                                    {64, 8, 64, .window = 128},
                                    {64, 8, .head_size = 64},
                                    LIKE_BF16,
                                    LIKE_BF16,
                                    LIKE_MXFP4,
                                    0,
                                    2880,
                                    .routing = {32, .top_k = 4}};
static const model_shape QWEN = {
    "Qwen3-30B Q4_K_M",          151936,    2048,      48,        1, {0},
    {32, 4, .head_size = 128},   LIKE_Q4_K, LIKE_Q6_K, LIKE_Q4_K, 0, 768,
    .routing = {128, .top_k = 8}};
static const model_shape MIXTRAL = {"Mixtral FP8",
                                    32000,
                                    4096,
                                    32,
                                    1,
                                    {0},
                                    {32, 8, .head_size = 128},
                                    LIKE_FP8_ROWS,
                                    LIKE_FP8_ROWS,
                                    LIKE_FP8_ROWS,
                                    0,
                                    14336,
                                    .routing = {8, .top_k = 2}};
static const model_shape SHARING = {"a dense model whose layers share KV",
                                    151936,
                                    4096,
                                    4,
                                    2,
                                    {32, 8, 128, .window = 0},
                                    {32, 8, 128, .shares_kv = true},
                                    LIKE_AWQ,
                                    LIKE_AWQ,
                                    LIKE_AWQ,
                                    12288,
                                    0,
                                    .routing = {0}};

static const model_shape GLM_FLASH = {
    "GLM-4.7-Flash FP8",
    154880,
    2048,
    47,
    .plain = LIKE_FP8_BLOCKS,
    .experts = LIKE_FP8_BLOCKS,
    .mlp_width = 1536,
    .expert_width = 1536,
    .routing = {64, .top_k = 4},
    .latent = {20, 20, 0, 1, 768, 512, 192, 256, .rope = {.size = 64}}};
static const model_shape DEEPSEEK = {"a rank of DeepSeek V3.2 NVFP4",
                                     129280,
                                     7168,
                                     61,
                                     .plain = LIKE_BF16,
                                     .experts = LIKE_NVFP4,
                                     .mlp_width = 2048,
                                     .expert_width = 2048,
                                     .routing = {256, .top_k = 8},
                                     .latent = {128, 128, 0, 1, 1536, 512, 128, 128,
                                                .rope = {.size = 64}, .indexer = {64, 128, 2048}},
                                     .ranks = 8};

// A matrix with a shape and no weights.
static matrix *shaped(random_weights *made, model_description *model, int bank, int columns,
                      const int rows[MATRIX_PART_LIMIT], sample_encoding first,
                      sample_encoding third) {
  matrix *self = model->matrices[model->matrix_count++] =
      random_weights_hold(made, 1, sizeof *self);
  *self = (matrix){"a matrix", bank, .columns = columns};
  for (int i = 0; i < MATRIX_PART_LIMIT && rows[i]; i++) {
    self->parts[self->part_count++] =
        (matrix_part){SAMPLE_ENCODINGS[i < 2 ? first : third], .rows = rows[i]};
    self->rows += rows[i];
  }
  return self;
}

#define ROWS(...) ((const int[MATRIX_PART_LIMIT]){__VA_ARGS__})

static void *add(random_weights *made, layer_description *layer, const block_kind *kind) {
  layer_block *added = layer->blocks[layer->block_count++] =
      random_weights_hold(made, 1, kind->size_bytes);
  *added = (layer_block){kind, .input_norm = random_vector(made, 1, 1, 0)};
  return added;
}

static void add_attention(random_weights *made, model_description *model, const model_shape *shape,
                          int index) {
  layer_description *layer = &model->layers[index];
  int hidden = shape->hidden;
  attention_block *attention = add(made, layer, &attention_kind);
  attention_spec spec = attention->spec =
      (index + 1) % shape->global_every ? shape->sliding : shape->global;
  int queries = spec.heads * spec.head_size,
      keys = spec.shares_kv ? 0 : spec.kv_heads * spec.head_size;
  attention->base.state = spec.shares_kv ? model->state_count - 1 : model->state_count++;
  attention->qkv =
      shaped(made, model, 1, hidden, ROWS(queries, keys, spec.value_from_key ? 0 : keys),
             shape->plain, shape->values);
  attention->output = shaped(made, model, 1, queries, ROWS(hidden), shape->plain, 0);
}

static void add_latent_attention(random_weights *made, model_description *model,
                                 const model_shape *shape, layer_description *layer) {
  latent_block *own = add(made, layer, &latent_kind);
  latent_spec spec = own->spec = shape->latent;
  const indexer_spec *indexer = &spec.indexer;
  int hidden = shape->hidden, heads = spec.heads;
  own->indexer_state = own->base.state = model->state_count++;
  own->down =
      shaped(made, model, 1, hidden, ROWS(spec.query_rank, latent_key_size(&spec), indexer->size),
             shape->plain, shape->plain);
  own->queries =
      shaped(made, model, 1, spec.query_rank,
             ROWS(heads * (spec.plain_size + spec.rope.size), indexer->heads * indexer->size),
             shape->plain, 0);
  own->key_up =
      shaped(made, model, 1, spec.plain_size, ROWS(heads * spec.latent_size), LIKE_BF16, 0);
  own->value_up =
      shaped(made, model, 1, spec.latent_size, ROWS(heads * spec.value_size), LIKE_BF16, 0);
  own->output = shaped(made, model, 1, heads * spec.value_size, ROWS(hidden), shape->plain, 0);
  if (indexer->heads)
    own->index_weights = shaped(made, model, 1, hidden, ROWS(indexer->heads), LIKE_BF16, 0);
}

static void add_layer(random_weights *made, model_description *model, const model_shape *shape,
                      int index) {
  layer_description *layer = &model->layers[index];
  int hidden = shape->hidden;
  if (shape->latent.heads) {
    add_latent_attention(made, model, shape, layer);
  } else {
    add_attention(made, model, shape, index);
  }
  if (shape->mlp_width) {
    mlp_block *mlp = add(made, layer, &mlp_kind);
    mlp->gate_up =
        shaped(made, model, 1, hidden, ROWS(shape->mlp_width, shape->mlp_width), shape->plain, 0);
    mlp->gate_up->gate.kind = GATE_SILU;
    mlp->down = shaped(made, model, 1, shape->mlp_width, ROWS(hidden), shape->plain, 0);
  }
  if (!shape->expert_width) return;
  moe_block *moe = add(made, layer, &moe_kind);
  int experts = shape->routing.experts, width = shape->expert_width;
  moe->base.parallel = shape->mlp_width;
  moe->routing = shape->routing;
  moe->router = shaped(made, model, 1, hidden, ROWS(experts), LIKE_BF16, 0);
  moe->gate_up = shaped(made, model, experts, hidden, ROWS(width, width), shape->experts, 0);
  moe->gate_up->gate.kind = GATE_SILU;
  moe->down = shaped(made, model, experts, width, ROWS(hidden),
                     shape->values == LIKE_Q6_K ? LIKE_Q6_K : shape->experts, 0);
}

typedef struct {
  random_weights *made;
  backend *device;
  runner *runner;
  model_description *model;
} rig;

static plan_counts latest;
static const char *doing[2];

static void run_checked(backend *device, const any_op *ops, int count, uint64_t graph_key) {
  (void)graph_key;
  status result = check_plan(device, ops, count, &latest);
  if (result.code != STATUS_OK) fail_msg("%s on %s: %s", doing[0], doing[1], result.message);
}

static rig rig_create(const model_shape *shape, int layers, int card, size_t memory_bytes) {
  rig self = {.made = random_weights_create(1)};
  doing[0] = shape->name, doing[1] = CARDS[card].name;
  model_description *model = self.model = random_weights_hold(self.made, 1, sizeof *model);
  *model = (model_description){shape->vocabulary, shape->hidden, 131072, .layer_count = layers};
  model->layers = random_weights_hold(self.made, layers, sizeof *model->layers);
  model->matrices = random_weights_hold(self.made, 16 * layers, sizeof(matrix *));
  model->final_norm = random_vector(self.made, 1, 1, 0);
  model->head = model->embedding =
      shaped(self.made, model, 1, shape->hidden, ROWS(shape->vocabulary), LIKE_BF16, 0);
  if (shape != &GEMMA)
    model->head = shaped(self.made, model, 1, shape->hidden, ROWS(shape->vocabulary), LIKE_BF16, 0);
  for (int i = 0; i < layers; i++) add_layer(self.made, model, shape, i);
  assert_ok(cuda_simulated_backend_create(&CARDS[card].card, memory_bytes, &self.device));
  self.device->run = run_checked;
  self.device->load_kernels = note_loaded_kernels;
  collectives *peers = shape->ranks ? random_weights_hold(self.made, 1, sizeof *peers) : NULL;
  if (peers) peers->ranks = shape->ranks;
  assert_ok(runner_create_with(self.device, model, &(runner_parts){.peers = peers},
                               &(runner_options){.memory_bytes = memory_bytes}, &self.runner));
  return self;
}

static void rig_destroy(rig *self) {
  runner_destroy(self->runner);
  self->device->destroy(self->device);
  random_weights_destroy(self->made);
}

// A step of streams, and perhaps a prompt beside them.
static void run_step(rig *self, int streams, int prompt_tokens) {
  static const int32_t zeros[CUDA_STEP_TOKENS];
  step_sequence sequences[LEAST_USUAL_SLOTS + 1];
  int count = streams + (prompt_tokens > 0);
  for (int s = 0; s < count; s++) {
    int rows = s < streams ? 1 : prompt_tokens;
    sequences[s] = (step_sequence){.slot = s,
                                   .token_count = rows,
                                   .tokens = zeros,
                                   .pages = {zeros, zeros},
                                   .first_output = rows - 1,
                                   .output_count = 1,
                                   .ignores_logprob = true};
  }
  const step_output *outputs;
  runner_submit(self->runner, &(step){count, .sequences = sequences});
  assert_ok(runner_collect(self->runner, &outputs));
}

TEST(every_step_is_free_of_races_and_fits_every_card) {
  const model_shape *shapes[] = {&GEMMA,   &GPT_OSS,   &QWEN,    &MIXTRAL,
                                 &SHARING, &GLM_FLASH, &DEEPSEEK};
  const int steps[][2] = {{1, 0},  {2, 0},   {8, 0}, {9, 0},   {16, 0},  {17, 0},  {33, 0},
                          {64, 0}, {256, 0}, {0, 2}, {5, 128}, {0, 700}, {0, 8192}};
  for (size_t i = 0; i < COUNT_OF(shapes) * COUNT_OF(CARDS); i++) {
    const model_shape *shape = shapes[i / COUNT_OF(CARDS)];
    rig test = rig_create(shape, MIN(shape->layers, 6), i % COUNT_OF(CARDS), (size_t)80e9);
    for (size_t s = 0; s < COUNT_OF(steps); s++) run_step(&test, steps[s][0], steps[s][1]);
    rig_destroy(&test);
  }
}

TEST(on_hopper_gemmas_experts_overlap_its_dense_block) {
  rig test = rig_create(&GEMMA, GEMMA.layers, 0, (size_t)80e9);
  run_step(&test, 1, 0);
  assert_int_equal(latest.not_waiting, 2 * GEMMA.layers);
  assert_int_equal(latest.fenced, 1);
  rig_destroy(&test);
}

TEST(on_hopper_latent_attention_fetches_its_keys_with_no_fence) {
  rig test = rig_create(&GLM_FLASH, GLM_FLASH.layers, 0, (size_t)80e9);
  run_step(&test, 1, 0);
  assert_int_equal(latest.fenced, 1);
  rig_destroy(&test);
}

static void check_context(const model_shape *shape, size_t memory_bytes, int least_context) {
  rig test = rig_create(shape, shape->layers, 2, memory_bytes);
  assert_uint_in_range(runner_get_capacity(test.runner)->context, least_context, 131072);
  assert_uint_in_range(test.device->used_bytes(test.device) + test.device->driver_bytes, 0,
                       memory_bytes);
  rig_destroy(&test);
}

TEST(small_cards_get_long_contexts) {
  check_context(&GEMMA, (size_t)24e9, 64000);
  check_context(&GPT_OSS, (size_t)16e9, 16000);
}

static status fail_to_read(backend *device, matrix *const *matrices, int count,
                           status (*meanwhile)(void *context), void *context) {
  (void)device, (void)matrices, (void)count, (void)meanwhile, (void)context;
  return failure(STATUS_DATA_LOSS, "the weights were read");
}

TEST(a_context_that_does_not_fit_is_refused_before_the_weights_are_read) {
  rig test = rig_create(&GPT_OSS, 2, 0, (size_t)80e9);
  test.device->finish_placing = fail_to_read;
  runner *other;
  runner_options options = {.context = 4096, .kv_tokens = 1024};
  assert_status(runner_create(test.device, test.model, &options, &other), STATUS_RESOURCE_EXHAUSTED,
                "does not fit");
  rig_destroy(&test);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_step_is_free_of_races_and_fits_every_card),
      cmocka_unit_test(on_hopper_gemmas_experts_overlap_its_dense_block),
      cmocka_unit_test(on_hopper_latent_attention_fetches_its_keys_with_no_fence),
      cmocka_unit_test(small_cards_get_long_contexts),
      cmocka_unit_test(a_context_that_does_not_fit_is_refused_before_the_weights_are_read),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
