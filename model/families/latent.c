// Latent attention and its indexer, from DeepSeek's tensors and keys.

#include <math.h>

#include "model/families/family.h"
#include "model/formats/plain.h"

// The epsilon of the norms inside the block, whatever rms_norm_eps is.
static const float INNER_EPSILON = 1e-6F;

static const char SCOPE[] = "self_attn.";

static latent_spec describe_spec(loader *from) {
  latent_spec spec = {.ranks = 1, .epsilon = INNER_EPSILON};
  spec.heads = spec.head_places = config_size(from, "num_attention_heads", HEAD_LIMIT);
  spec.query_rank = config_count(from, "q_lora_rank", WIDTH_LIMIT);
  spec.latent_size = config_size(from, "kv_lora_rank", HEAD_SIZE_LIMIT);
  spec.plain_size = config_size(from, "qk_nope_head_dim", HEAD_SIZE_LIMIT);
  spec.value_size = config_size(from, "v_head_dim", HEAD_SIZE_LIMIT);
  int turning = config_size(from, "qk_rope_head_dim", HEAD_SIZE_LIMIT);
  if (turning % 2) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "qk_rope_head_dim", "is %d, which is not even",
                  turning);
  }
  if (config_flag(from, "attention_bias")) {
    config_refuse(from, STATUS_UNIMPLEMENTED, "attention_bias",
                  "is not supported with latent attention");
  }
  spec.rope = describe_rope(from, turning, false);
  spec.interleaved = config_flag(from, "rope_interleave");
  spec.scale = (float)(rope_score_factor(from) / sqrt(spec.plain_size + turning));
  return spec;
}

static void describe_indexer(loader *from, latent_spec *spec) {
  indexer_spec *out = &spec->indexer;
  out->heads = config_size(from, "index_n_heads", HEAD_LIMIT);
  out->size = config_size(from, "index_head_dim", HEAD_SIZE_LIMIT);
  if (out->size < spec->rope.size) {
    config_refuse(from, STATUS_INVALID_ARGUMENT, "index_head_dim",
                  "is %d, less than the %d of qk_rope_head_dim", out->size, spec->rope.size);
  }
  config_size(from, "q_lora_rank", WIDTH_LIMIT);  // An indexer needs a low-rank query.
  out->interleaved = config_flag(from, "indexer_rope_interleave");
  out->key_norm = load_vector(from, "self_attn.indexer.k_norm.weight", out->size);
  out->key_bias = load_vector(from, "self_attn.indexer.k_norm.bias", out->size);
  out->epsilon = INNER_EPSILON;
}

static matrix *load_plain(loader *from, matrix_plan plan, int transposed_rows) {
  matrix *stored = load_matrix(from, plan);
  if (!stored) return NULL;
  return from->matrices.items[from->matrices.count - 1] =
             plain_matrix_create(stored, transposed_rows);
}

// Loads this range of each head's rows of kv_b_proj.
static matrix *load_head_rows(loader *from, const latent_spec *spec, index_range range,
                              bool transposed) {
  int head_rows = spec->plain_size + spec->value_size, rows = spec->heads * range.count;
  int32_t *order = NEW_ARRAY(int32_t, rows);
  for (int i = 0; i < rows; i++) {
    order[i] = i / range.count * head_rows + range.first + i % range.count;
  }
  matrix_plan plan = {SCOPE,
                      {{"kv_b_proj", rows, spec->heads * head_rows, .row_map = order}},
                      .columns = spec->latent_size};
  matrix *result = load_plain(from, plan, transposed ? range.count : 0);
  free(order);
  return result;
}

// MLX and GGUF store the two halves of kv_b_proj apart, as a matrix for each head, and have
// already transposed the keys'.
static void load_up_projections(loader *from, latent_block *self) {
  const latent_spec *spec = &self->spec;
  matrix_plan keys = {SCOPE,
                      {{"embed_q", .rows = spec->latent_size}},
                      spec->plain_size,
                      BANK_STACKED,
                      .experts = spec->heads};
  matrix_plan values = {SCOPE,
                        {{"unembed_out", .rows = spec->value_size}},
                        spec->latent_size,
                        BANK_STACKED,
                        .experts = spec->heads};
  if (has_matrix(from, keys)) {
    self->key_up = load_plain(from, keys, 0);
    self->value_up = load_plain(from, values, 0);
  } else {
    self->key_up = load_head_rows(from, spec, (index_range){0, spec->plain_size}, true);
    self->value_up =
        load_head_rows(from, spec, (index_range){spec->plain_size, spec->value_size}, false);
  }
}

static void load_projections(loader *from, latent_block *self) {
  latent_spec *spec = &self->spec;
  const indexer_spec *indexer = &spec->indexer;
  int hidden = from->model->hidden;
  part_plan keys = {"kv_a_proj_with_mqa", .rows = latent_key_size(spec)};
  part_plan heads = {"q_proj", .rows = spec->heads * (spec->plain_size + spec->rope.size)};
  matrix_plan down = {SCOPE, {keys}, .columns = hidden};
  matrix_plan queries = {SCOPE, {heads}, .columns = hidden};
  if (spec->query_rank) {
    spec->query_norm = load_norm(from, "self_attn.q_a_layernorm", spec->query_rank);
    down.parts[0] = (part_plan){"q_a_proj", .rows = spec->query_rank};
    down.parts[1] = keys;
    queries.parts[0].module = "q_b_proj";
    queries.columns = spec->query_rank;
  }
  if (indexer->heads) {
    down.parts[2] = (part_plan){"indexer.wk", .rows = indexer->size};
    queries.parts[1] = (part_plan){"indexer.wq_b", .rows = indexer->heads * indexer->size};
    self->index_weights =
        load_linear(from, "self_attn.indexer.weights_proj", indexer->heads, hidden, false);
  }
  spec->latent_norm = load_norm(from, "self_attn.kv_a_layernorm", spec->latent_size);
  self->down = load_matrix(from, down);
  self->queries = load_matrix(from, queries);
  load_up_projections(from, self);
  self->output =
      load_linear(from, "self_attn.o_proj", hidden, spec->heads * spec->value_size, false);
}

void add_latent_attention(loader *from, layer_description *layer, token_choice choice) {
  latent_block *self = layer_add_block(layer, &latent_kind);
  self->base.state = self->indexer_state = from->model->state_count++;
  self->base.input_norm = load_norm(from, "input_layernorm", from->model->hidden);
  self->spec = describe_spec(from);
  if (choice != ALL_TOKENS) self->spec.indexer.top_k = config_size(from, "index_topk", WIDTH_LIMIT);
  if (choice == OWN_INDEXER) describe_indexer(from, &self->spec);
  if (choice == EARLIER_INDEXER) {
    self->indexer_state = ((const latent_block *)layer[-1].blocks[0])->indexer_state;
    // Some converters give every layer an indexer's tensors.
    char *unused = format_string("%s%sindexer.", from->scope, SCOPE);
    tensor_index_pass_over(&from->tensors, unused);
    free(unused);
  }
  load_projections(from, self);
}
