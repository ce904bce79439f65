#include "tests/backend/random_model.h"

#include <math.h>

enum { HIDDEN = 96, HEADS = 4, LAYERS = 3, EXPERTS = 8, INNER = 64 };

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

// Completes a block whose sizes are given.
static attention_block attention(random_weights *made, attention_block block, bool biased) {
  encoding dense = SAMPLE_ENCODINGS[LIKE_BF16];
  int query_rows = HEADS * block.head_size, key_rows = block.kv_heads * block.head_size;
  matrix_recipe qkv = {
      .columns = HIDDEN,
      .parts = {{query_rows, dense},
                {key_rows, dense},
                {block.value_from_key ? 0 : key_rows, dense}},
      .biased = biased,
  };
  block.heads = HEADS;
  block.input_norm = norm(made, HIDDEN);
  block.qkv = random_matrix(made, &qkv);
  block.output = linear(made, HIDDEN, query_rows, biased);
  block.scale = 2 / sqrtf(block.head_size);
  block.frequencies = random_vector(made, block.head_size / 2, 0.3F, 0.3F);
  block.rope_scale = 1.1F;
  return block;
}

static feed_forward_block feed_forward(random_weights *made, int bank, gating gate, bool biased) {
  encoding scheme = SAMPLE_ENCODINGS[bank > 1 ? LIKE_NVFP4 : LIKE_BF16];
  matrix_recipe gate_up = {bank, HIDDEN, {{INNER, scheme}, {INNER, scheme}}, false, biased, gate};
  feed_forward_block block = {.input_norm = norm(made, HIDDEN)};
  block.gate_up = random_matrix(made, &gate_up);
  block.down =
      random_matrix(made, &(matrix_recipe){bank, INNER, {{HIDDEN, scheme}}, .biased = biased});
  return block;
}

static void fill_like_gemma(random_weights *made, layer_description *layer) {
  attention_block sizes = {
      .kv_heads = 1, .head_size = 64, .value_from_key = true, .value_norm = true};
  layer->attention = attention(made, sizes, false);
  layer->attention.query_norm = norm(made, sizes.head_size);
  layer->attention.key_norm = norm(made, sizes.head_size);
  layer->attention.output_norm = norm(made, HIDDEN);
  layer->dense = feed_forward(made, 1, (gating){GATE_GELU_TANH, 0}, false);
  layer->dense.output_norm = norm(made, HIDDEN);
  layer->experts = feed_forward(made, EXPERTS, (gating){GATE_GELU_TANH, 0}, false);
  layer->experts.output_norm = norm(made, HIDDEN);
  layer->router = (router_block){.input_norm = norm(made, HIDDEN), .top_k = 3, .renormalize = true};
  layer->router.scores = linear(made, EXPERTS, HIDDEN, false);
  layer->router.expert_scale = norm(made, EXPERTS);
  layer->sum_norm = norm(made, HIDDEN);
  layer->scalar = 0.9F;
}

static void fill_like_gpt_oss(random_weights *made, layer_description *layer) {
  attention_block sizes = {.kv_heads = 2, .head_size = 32, .window = RANDOM_MODEL_WINDOW};
  layer->attention = attention(made, sizes, true);
  layer->attention.sinks = random_vector(made, HEADS, 2, 2);
  layer->experts = feed_forward(made, EXPERTS, (gating){GATE_CLAMPED, 1.5F}, true);
  layer->router = (router_block){.scores = linear(made, EXPERTS, HIDDEN, true), .top_k = 2};
  layer->scalar = 1;
}

static void fill_like_mistral(random_weights *made, layer_description *layer) {
  attention_block sizes = {.kv_heads = 4, .head_size = 16, .window = RANDOM_MODEL_WINDOW};
  layer->attention = attention(made, sizes, false);
  layer->dense = feed_forward(made, 1, (gating){GATE_SILU, 0}, false);
  layer->scalar = 1;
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
  fill_like_gpt_oss(made, &model->layers[0]);
  fill_like_gemma(made, &model->layers[1]);
  fill_like_mistral(made, &model->layers[2]);
  model->final_norm = norm(made, HIDDEN);
  model->head = linear(made, model->vocabulary, HIDDEN, false);
  random_weights_list(made, model);
  return model;
}
