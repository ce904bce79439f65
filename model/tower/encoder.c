#include "model/tower/encoder.h"

#include <assert.h>

#include "model/blocks/clipped.h"
#include "model/run/forward.h"

struct image_encoder {
  const vision_tower *tower;
  backend *device;
  image_capacity capacity;
  recording own;
  placed_state keys;

  // On the device, each for the largest image.
  uint8_t *pixels;
  float *hidden;
  batch_token *tokens;
  query_block *query_blocks;
  int32_t *pages;
  float *cache;

  // The image being encoded.
  step_encoding image;
  ARRAY(batch) chunks;
};

// ---- Memory

typedef struct {
  size_t pixels, hidden, keys, tokens, query_blocks, pages, cache;
} array_bytes;

// A step's rows can lie in two of the largest images, or in many small ones.
static int count_cache_rows(const vision_tower *tower, const backend *device) {
  return 2 * tower->token_limit + device->step_tokens;
}

static array_bytes size_arrays(const vision_tower *tower, const backend *device) {
  const model_description *model = &tower->model;
  size_t patches = (size_t)tower->token_limit * tower->merge_side * tower->merge_side;
  size_t pages = DIVIDE_UP(patches, PAGE_TOKENS), page_bytes = 0;
  if (model->layer_count) {
    const attention_block *first = (const attention_block *)model->layers->blocks[0];
    page_bytes = attention_page_bytes(&first->spec, device->operand_bytes);
  }
  return (array_bytes){
      .pixels = 3 * patches * tower->patches.side * tower->patches.side,
      .hidden = sizeof(float) * patches * model->hidden,
      .keys = pages * page_bytes,
      .tokens = sizeof(batch_token) * patches,
      .query_blocks = sizeof(query_block) * pages,  // Each but the last has a page or more.
      .pages = sizeof(int32_t) * pages,
      .cache = sizeof(float) * count_cache_rows(tower, device) * tower->projection->rows,
  };
}

size_t image_encoder_bytes(const vision_tower *tower, const backend *device) {
  array_bytes each = size_arrays(tower, device);
  return model_bytes(&tower->model) + each.pixels + each.hidden + each.keys + each.tokens +
         each.query_blocks + each.pages + each.cache;
}

status image_encoder_create(const vision_tower *tower, backend *device, image_encoder **out,
                            image_capacity *capacity) {
  image_encoder *self = *out = NEW(image_encoder);
  self->tower = tower;
  self->device = device;
  self->own = (recording){.operand_bytes = device->operand_bytes, .states = &self->keys};
  *capacity = self->capacity = (image_capacity){
      .token_limit = tower->token_limit,
      .cache_rows = count_cache_rows(tower, device),
      .token_patches = tower->merge_side * tower->merge_side,
      .layers = MAX(tower->model.layer_count, 1),
      .row_token = tower->row_token,
      .bidirectional = tower->bidirectional,
  };
  array_bytes each = size_arrays(tower, device);
  TRY(device->allocate(device, each.pixels, (void **)&self->pixels));
  TRY(device->allocate(device, each.hidden, (void **)&self->hidden));
  TRY(device->allocate(device, each.keys, &self->keys.memory));
  TRY(device->allocate(device, each.tokens, (void **)&self->tokens));
  TRY(device->allocate(device, each.query_blocks, (void **)&self->query_blocks));
  TRY(device->allocate(device, each.pages, (void **)&self->pages));
  TRY(device->allocate(device, each.cache, (void **)&self->cache));
  int32_t *pages = allocate(each.pages, 1);
  for (size_t i = 0; i < each.pages / sizeof *pages; i++) pages[i] = (int32_t)i;
  device->upload(device, self->pages, pages, each.pages);
  free(pages);
  return ok();
}

void image_encoder_destroy(image_encoder *self) {
  if (!self) return;
  free(self->own.ops.items);
  free(self->chunks.items);
  free(self);
}

const float *image_encoder_cache(const image_encoder *self) {
  return self->cache;
}

size_t image_encoder_pixel_bytes(const image_encoder *self, const step_encoding *pieces) {
  size_t side = tower_token_side(self->tower);
  return pieces->first_piece ? 0 : 3 * side * side * pieces->rows * pieces->columns;
}

// ---- An image as batches

// A chunk has whole pages and whole tokens.
static int chunk_unit(const vision_tower *tower) {
  return PAGE_TOKENS * tower->merge_side * tower->merge_side;
}

static int patch_count(const image_encoder *self) {
  return self->image.rows * self->image.columns * self->capacity.token_patches;
}

// Cuts the image into chunks of about equal size.
static void begin_image(image_encoder *self, const step_encoding *image, int chunk_patches) {
  self->image = *image;
  self->chunks.count = 0;
  int patches = patch_count(self), blocks = 0;
  int each = DIVIDE_UP(patches, DIVIDE_UP(patches, chunk_patches));
  each = ROUND_UP(each, chunk_unit(self->tower));
  for (int first = 0; first < patches; first += each) {
    int count = MIN(each, patches - first);
    batch chunk = {.token_count = count,
                   .query_block_count = DIVIDE_UP(count, QUERY_BLOCK_TOKENS),
                   .longest_query_block = MIN(count, QUERY_BLOCK_TOKENS),
                   .longest_context = patches,
                   .sees_ahead = true,
                   .tokens = self->tokens + first,
                   .query_blocks = self->query_blocks + blocks,
                   .pages = self->pages};
    blocks += chunk.query_block_count;
    ARRAY_PUSH(&self->chunks, chunk);
  }
}

static void upload_image(const image_encoder *self) {
  backend *device = self->device;
  const step_encoding *image = &self->image;
  int patches = patch_count(self), side = self->tower->merge_side;
  batch_token *tokens = NEW_ARRAY(batch_token, patches);
  for (int i = 0; i < patches; i++) {
    int token = i / (side * side), within = i % (side * side);
    tokens[i] = (batch_token){.position = i,
                              .rope_shift = -i,
                              .grid_row = token / image->columns * side + within / side,
                              .grid_column = token % image->columns * side + within % side,
                              .keys_ahead = patches - 1 - i};
  }
  ARRAY(query_block) blocks = {0};
  for (size_t i = 0; i < self->chunks.count; i++) {
    int count = self->chunks.items[i].token_count;
    for (int first = 0; first < count; first += QUERY_BLOCK_TOKENS) {
      ARRAY_PUSH(&blocks, (query_block){first, MIN(QUERY_BLOCK_TOKENS, count - first)});
    }
  }
  device->upload(device, self->query_blocks, blocks.items, blocks.count * sizeof *blocks.items);
  device->upload(device, self->tokens, tokens, patches * sizeof *tokens);
  device->upload(device, self->pixels, image->pixels, image_encoder_pixel_bytes(self, image));
  free(blocks.items);
  free(tokens);
}

// ---- Passes, each over one chunk

static pass begin_pass(image_encoder *self, size_t chunk) {
  const batch *work = &self->chunks.items[chunk];
  const model_description *model = &self->tower->model;
  for (int i = 0; i < ARENA_COUNT; i++) self->own.arenas[i].used_bytes = 0;
  return (pass){&self->own, model, work, work->token_count,
                .hidden = self->hidden + (work->tokens - self->tokens) * model->hidden};
}

static row_output hidden_of(const pass *p) {
  return (row_output){p->rows, p->model->hidden, p->model->hidden, .floats = p->hidden};
}

static void normalize_hidden(pass *p, layer_norm norm) {
  if (norm.weight) pass_layer_norm(p, p->hidden, norm.weight, norm.bias, hidden_of(p));
}

static const operand *cut_patches(const image_encoder *self, pass *p) {
  const vision_tower *tower = self->tower;
  int width = tower->patch_projections[0]->columns;
  row_output input = {p->rows, width, width, .operands = pass_operands(p, width)};
  cut_patches_op cut = {input, p->work->tokens, self->pixels,
                        self->image.columns * tower_token_side(tower), tower->patches};
  layer_norm norm = tower->patch_norm;
  if (norm.weight) {
    cut.to = (row_output){p->rows, width, width, .floats = pass_scratch(p, sizeof(float) * width)};
  }
  pass_record(p, op_cut_patches(cut));
  if (norm.weight) pass_layer_norm(p, cut.to.floats, norm.weight, norm.bias, input);
  return input.operands;
}

static void embed_chunk(image_encoder *self, size_t chunk) {
  const vision_tower *tower = self->tower;
  pass p = begin_pass(self, chunk);
  const operand *input = cut_patches(self, &p);
  pass_multiply_into(&p, tower->patch_projections[0], input, p.hidden);
  if (tower->patch_projections[1]) {
    add_norm_branch second = pass_project_out(&p, tower->patch_projections[1], input);
    pass_add_norm(&p, (add_norm_op){.rows = p.rows, .branches = {second}, .scalar = 1});
  }
  normalize_hidden(&p, tower->projected_norm);
  pass_record(&p,
              op_add_positions((add_positions_op){
                  hidden_of(&p), p.work->tokens, tower->positions->placed,
                  tower->positions->length / p.model->hidden, tower->position_side,
                  self->image.rows * tower->merge_side, self->image.columns * tower->merge_side}));
  normalize_hidden(&p, tower->positioned_norm);
}

static void store_chunk(image_encoder *self, size_t chunk, int layer) {
  pass p = begin_pass(self, chunk);
  const layer_block *attention = p.model->layers[layer].blocks[0];
  pass_add_norm(&p, (add_norm_op){.rows = p.rows});
  const operand *input = pass_block_input(&p, attention);
  if (attention->kind == &attention_kind) {
    attention_store((const attention_block *)attention, &p, input);
  } else {
    clipped_attention_store((const clipped_attention_block *)attention, &p, input);
  }
}

// This and `pool_patches` leave the pass with one row for each token, and return the input of the
// tower's last projection.
static const operand *join_patches(const image_encoder *self, pass *p) {
  const vision_tower *tower = self->tower;
  int width = p->model->hidden;
  row_output joined = {p->rows, width, width, .operands = pass_operands(p, width)};
  pass_layer_norm(p, p->hidden, tower->merger_norm.weight, tower->merger_norm.bias, joined);
  p->rows /= self->capacity.token_patches;
  const float *sums = pass_multiply(p, tower->merger, joined.operands);
  return pass_activate(p, UNGATED_GELU, sums, tower->merger->rows);
}

static const operand *pool_patches(const image_encoder *self, pass *p) {
  const vision_tower *tower = self->tower;
  const float *patches = p->hidden;
  p->rows /= self->capacity.token_patches;
  p->hidden = pass_take_for_step(p, sizeof(float) * p->rows * p->model->hidden);
  pool_op pool = {hidden_of(p), patches, self->capacity.token_patches,
                  .factor = tower->pool_factor};
  if (tower->pool_center) {
    pool.center = tower->pool_center->placed;
    pool.scale = tower->pool_scale->placed;
  }
  pass_record(p, op_pool(pool));
  return pass_rms_norm(p, p->hidden, p->model->hidden, tower->pooled_norm, tower->pooled_epsilon);
}

static void finish_chunk(image_encoder *self, size_t chunk) {
  const matrix *projection = self->tower->projection;
  pass p = begin_pass(self, chunk);
  size_t row =
      self->image.cache_row + (p.work->tokens - self->tokens) / self->capacity.token_patches;
  const operand *input = self->tower->merger ? join_patches(self, &p) : pool_patches(self, &p);
  pass_multiply_into(&p, projection, input, self->cache + row * projection->rows);
}

// Records the pieces in [first, end) as a new list. An image of one chunk goes through all those
// layers in one pass.
static void record_pieces(image_encoder *self, int first, int end) {
  int chunks = (int)self->chunks.count, layers = self->tower->model.layer_count;
  assert(chunks > 0);
  int stride = chunks == 1 ? end - first : 1;
  self->own.ops.count = 0;
  for (int piece = first; piece < end; piece += stride) {
    int layer = piece / chunks, chunk = piece % chunks;
    for (int i = 0; piece == 0 && i < chunks; i++) embed_chunk(self, i);
    if (!layers) continue;
    for (int i = 1; chunk == 0 && i < chunks; i++) store_chunk(self, i, layer);
    pass p = begin_pass(self, chunk);
    forward_layer_range(&p, layer, layer + stride);
  }
  for (int i = 0; end == self->capacity.layers * chunks && i < chunks; i++) finish_chunk(self, i);
}

// ---- Sizing, and running

static void borrow_arenas(image_encoder *self, const recording *shared) {
  for (int i = 0; i < ARENA_COUNT; i++) self->own.arenas[i] = shared->arenas[i];
}

// Records the whole encoding of an image that is one row of `tokens`.
static void record_sample(image_encoder *self, int tokens) {
  begin_image(self, &(step_encoding){.rows = 1, .columns = tokens}, self->capacity.chunk_patches);
  record_pieces(self, 0, self->capacity.layers);
}

static int chunk_tokens(const image_capacity *capacity) {
  return MIN(capacity->chunk_patches / capacity->token_patches, capacity->token_limit);
}

status image_encoder_reserve(image_encoder *self, int step_tokens, recording *shared,
                             image_capacity *capacity) {
  int unit = chunk_unit(self->tower);
  capacity->chunk_patches = self->capacity.chunk_patches = MAX(step_tokens / unit, 1) * unit;
  borrow_arenas(self, shared);
  record_sample(self, chunk_tokens(capacity));
  for (int i = 0; i < ARENA_COUNT; i++)
    shared->arenas[i].peak_bytes = self->own.arenas[i].peak_bytes;
  return self->device->reserve(self->device, self->own.ops.items, (int)self->own.ops.count);
}

void image_encoder_load_kernels(image_encoder *self, const recording *shared) {
  borrow_arenas(self, shared);
  for (int tokens = chunk_tokens(&self->capacity); tokens; tokens /= 8) {
    record_sample(self, tokens);
    self->device->load_kernels(self->device, self->own.ops.items, (int)self->own.ops.count);
  }
}

void image_encoder_run(image_encoder *self, const recording *shared, const step_encoding *pieces,
                       int chunk_patches) {
  int tokens = pieces->rows * pieces->columns;
  assert(chunk_patches <= self->capacity.chunk_patches && tokens <= self->capacity.token_limit &&
         pieces->cache_row + tokens <= self->capacity.cache_rows);
  borrow_arenas(self, shared);
  if (pieces->first_piece == 0) {
    begin_image(self, pieces, chunk_patches);
    upload_image(self);
  }
  record_pieces(self, pieces->first_piece, pieces->first_piece + pieces->piece_count);
  self->device->run(self->device, self->own.ops.items, (int)self->own.ops.count, NO_GRAPH);
}
