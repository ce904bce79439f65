#include "tests/backend/random_model.h"

#include <math.h>

#include "model/blocks/attention.h"
#include "model/blocks/mlp.h"
#include "model/blocks/moe.h"

enum { HIDDEN = 96, HEADS = 4, LAYERS = 4, EXPERTS = 8, INNER = 64 };

static vector *norm(random_weights *made, int length) {
  return random_vector(made, length, 0.8F, 0.3F);
}

static matrix *linear(random_weights *made, int rows, int columns, bool biased) {
  return random_matrix(made, &(matrix_recipe){
                                 .columns = columns,
                                 .parts = {{rows, SAMPLE_ENCODINGS[LIKE_BF16]}},
                                 .biased = biased,
                             });
}

static void *add_block(random_weights *made, layer_description *layer, const block_kind *kind) {
  layer_block *added = layer->blocks[layer->block_count++] =
      random_weights_hold(made, 1, kind->size_bytes);
  *added = (layer_block){kind, norm(made, HIDDEN), .scalar = 1};
  return added;
}

// Completes a spec whose sizes are given.
static attention_block *add_attention(random_weights *made, layer_description *layer, int state,
                                      attention_spec spec, bool biased) {
  encoding dense = SAMPLE_ENCODINGS[LIKE_BF16];
  int query_rows = HEADS * spec.head_size, key_rows = spec.kv_heads * spec.head_size;
  matrix_recipe qkv = {
      .columns = HIDDEN,
      .parts = {{query_rows, dense},
                {key_rows, dense},
                {spec.value_from_key ? 0 : key_rows, dense}},
      .biased = biased,
  };
  attention_block *self = add_block(made, layer, &attention_kind);
  self->base.state = state;
  self->qkv = random_matrix(made, &qkv);
  self->output = linear(made, HIDDEN, query_rows, biased);
  spec.heads = HEADS;
  spec.scale = 2 / sqrtf(spec.head_size);
  spec.rope = (rope_spec){spec.head_size, random_vector(made, spec.head_size / 2, 0.3F, 0.3F),
                          .scale = 1.1F};
  self->spec = spec;
  return self;
}

static matrix *gate_up(random_weights *made, int bank, gating gate, bool biased) {
  encoding scheme = SAMPLE_ENCODINGS[bank > 1 ? LIKE_NVFP4 : LIKE_BF16];
  return random_matrix(
      made,
      &(matrix_recipe){bank, HIDDEN, {{INNER, scheme}, {INNER, scheme}}, false, biased, gate});
}

static mlp_block *add_mlp(random_weights *made, layer_description *layer, gate_kind gate) {
  mlp_block *self = add_block(made, layer, &mlp_kind);
  self->gate_up = gate_up(made, 1, (gating){gate, 0}, false);
  self->down = linear(made, HIDDEN, INNER, false);
  return self;
}

static moe_block *add_moe(random_weights *made, layer_description *layer, gating gate,
                          bool biased) {
  moe_block *self = add_block(made, layer, &moe_kind);
  matrix_recipe down = {EXPERTS, INNER, {{HIDDEN, SAMPLE_ENCODINGS[LIKE_NVFP4]}}, .biased = biased};
  self->gate_up = gate_up(made, EXPERTS, gate, biased);
  self->down = random_matrix(made, &down);
  return self;
}

static void fill_like_gemma(random_weights *made, layer_description *layer, int state) {
  attention_spec sizes = {
      .kv_heads = 1, .head_size = 64, .value_from_key = true, .value_norm = true};
  attention_block *attention = add_attention(made, layer, state, sizes, false);
  attention->spec.query_norm = norm(made, sizes.head_size);
  attention->spec.key_norm = norm(made, sizes.head_size);
  attention->base.output_norm = norm(made, HIDDEN);
  mlp_block *mlp = add_mlp(made, layer, GATE_GELU_TANH);
  mlp->base.output_norm = norm(made, HIDDEN);
  moe_block *moe = add_moe(made, layer, (gating){GATE_GELU_TANH, 0}, false);
  moe->base.parallel = true;
  moe->base.output_norm = norm(made, HIDDEN);
  moe->router_norm = norm(made, HIDDEN);
  moe->router = linear(made, EXPERTS, HIDDEN, false);
  moe->routing = (routing_spec){EXPERTS, 3, true, .expert_scale = norm(made, EXPERTS)};
  moe->base.sum_norm = norm(made, HIDDEN);
  moe->base.scalar = 0.9F;
}

static void fill_like_gpt_oss(random_weights *made, layer_description *layer, int state) {
  attention_spec sizes = {.kv_heads = 2, .head_size = 32, .window = RANDOM_MODEL_WINDOW};
  attention_block *attention = add_attention(made, layer, state, sizes, true);
  attention->spec.sinks = random_vector(made, HEADS, 2, 2);
  moe_block *moe = add_moe(made, layer, (gating){GATE_CLAMPED, 1.5F}, true);
  moe->router = linear(made, EXPERTS, HIDDEN, true);
  moe->routing = (routing_spec){EXPERTS, .top_k = 2};
}

static void fill_like_mistral(random_weights *made, layer_description *layer, int state) {
  attention_spec sizes = {.kv_heads = 4, .head_size = 16, .window = RANDOM_MODEL_WINDOW};
  add_attention(made, layer, state, sizes, false);
  add_mlp(made, layer, GATE_SILU);
}

// GLM's routing and shared expert, after MiniMax's attention.
static void fill_like_glm(random_weights *made, layer_description *layer, int state) {
  attention_spec sizes = {.kv_heads = 2, .head_size = 32};
  attention_block *attention = add_attention(made, layer, state, sizes, false);
  vector *query_weights = norm(made, HEADS * sizes.head_size);
  add_qk_norm(attention, query_weights, norm(made, sizes.kv_heads * sizes.head_size));
  moe_block *moe = add_moe(made, layer, (gating){GATE_SILU, 0}, false);
  moe->router = linear(made, EXPERTS, HIDDEN, false);
  moe->routing = (routing_spec){
      EXPERTS, 3, true, .sigmoid = true, .groups = 4, .kept_groups = 2, .scale = 0.5F};
  moe->routing.selection_bias = random_vector(made, EXPERTS, 0, 0.1F);
  mlp_block *shared = add_mlp(made, layer, GATE_SILU);
  shared->base.input_norm = moe->base.input_norm;
  shared->base.parallel = true;
}

model_description *random_model(random_weights *made) {
  model_description *model = random_weights_hold(made, 1, sizeof *model);
  *model = (model_description){
      .vocabulary = RANDOM_MODEL_VOCABULARY,
      .hidden = HIDDEN,
      .context = RANDOM_MODEL_CONTEXT,
      .epsilon = 1e-6F,
      .branch_scale = 0.8F,
      .embedding_scale = 10,
      .layer_count = LAYERS,
      .layers = random_weights_hold(made, LAYERS, sizeof(layer_description)),
      .logit_scale = 3,
      .logit_cap = 30,
  };
  model->embedding = linear(made, model->vocabulary, HIDDEN, false);
  fill_like_gpt_oss(made, &model->layers[0], model->state_count++);
  fill_like_gemma(made, &model->layers[1], model->state_count++);
  fill_like_mistral(made, &model->layers[2], model->state_count++);
  fill_like_glm(made, &model->layers[3], model->state_count++);
  model->final_norm = norm(made, HIDDEN);
  model->head = linear(made, model->vocabulary, HIDDEN, false);
  random_weights_list(made, model);
  return model;
}
