#include "model/run/forward.h"

#include "base/memory.h"
#include "base/numbers.h"

// Enough rows to keep the head's product efficient, at a megabyte of logits each.
enum { SAMPLE_ROW_LIMIT = 256 };

// The most elements that any layer needs for one token.
typedef struct {
  size_t qkv, attended, dense_gated, scores, routes, expert_gated;
} widths;

static widths measure(const model_description *model) {
  widths most = {0};
  for (int i = 0; i < model->layer_count; i++) {
    const layer_description *layer = &model->layers[i];
    most.qkv = MAX(most.qkv, (size_t)layer->attention.qkv->rows);
    most.attended = MAX(most.attended, (size_t)layer->attention.output->columns);
    if (layer->dense.down) {
      most.dense_gated = MAX(most.dense_gated, (size_t)layer->dense.down->columns);
    }
    if (layer->experts.down) {
      size_t top_k = layer->router.top_k;
      most.scores = MAX(most.scores, (size_t)layer->router.scores->rows);
      most.routes = MAX(most.routes, top_k);
      most.expert_gated = MAX(most.expert_gated, top_k * layer->experts.down->columns);
    }
  }
  return most;
}

status forward_allocate(forward_pass *pass) {
  widths most = measure(pass->model);
  size_t hidden = pass->model->hidden;
  size_t vocabulary = pass->model->vocabulary;
  size_t slots = pass->capacity->slots;
  size_t tokens = pass->capacity->step_tokens;
  size_t operands = tokens * pass->device->operand_bytes;
  size_t sums = tokens * sizeof(float);
  pass->sample_rows = MIN(tokens, SAMPLE_ROW_LIMIT);
  const struct {
    void *pointer;
    size_t size_bytes;
  } buffers[] = {
      {&pass->slots.token_counts, slots * vocabulary * sizeof(uint32_t)},
      {&pass->slots.biases, slots * vocabulary * sizeof(float)},
      {&pass->slots.masks, slots * MASK_WORDS(vocabulary) * sizeof(uint32_t)},
      {&pass->slots.last_sampled, slots * sizeof(int32_t)},
      {&pass->hidden, sums * hidden},
      {&pass->block_input, operands * hidden},
      {&pass->expert_input, operands * hidden},
      {&pass->router_input, operands * hidden},
      {&pass->qkv, sums * most.qkv},
      {&pass->attended, operands * most.attended},
      {&pass->dense_gated, operands * most.dense_gated},
      {&pass->block_sums, sums * hidden * (pass->others ? 2 : 1)},
      {&pass->scores, sums * most.scores},
      {&pass->experts, tokens * most.routes * sizeof(int32_t)},
      {&pass->expert_weights, sums * most.routes},
      {&pass->expert_gated, operands * most.expert_gated},
      {&pass->expert_sums, sums * most.routes * hidden},
      {&pass->logits, pass->sample_rows * sizeof(float) * pass->model->head->rows},
      {&pass->results, tokens * (1 + TOP_LIMIT) * sizeof(step_output)},
  };
  for (size_t i = 0; i < COUNT_OF(buffers); i++) {
    TRY(pass->device->allocate(pass->device, buffers[i].size_bytes, buffers[i].pointer));
  }
  return pass->others ? rank_comm_allocate(pass->others, pass->model, pass->sample_rows) : ok();
}

static void multiply(const forward_pass *pass, linear_turn turn, int rows, const matrix *weights,
                     const route_op *routes, const operand *input, void *output) {
  linear_op product = {rows, weights, routes, input, output, .turn = turn};
  if (weights) pass->device->linear(pass->device, &product);
}

// An add-norm that as yet adds nothing, and normalizes into `block_input`.
static add_norm_op add_norm_into(const forward_pass *pass, int rows, const vector *norm) {
  return (add_norm_op){
      .rows = rows,
      .width = pass->model->hidden,
      .epsilon = pass->model->epsilon,
      .hidden = pass->hidden,
      .branch_scale = pass->model->branch_scale,
      .scalar = 1,
      .outputs = {{norm, pass->block_input}},
  };
}

static void run_attention(const forward_pass *pass, const batch *work, int index) {
  const layer_description *layer = &pass->model->layers[index];
  const attention_block *block = &layer->attention;
  int rows = work->token_count;
  multiply(pass, LINEAR_ALONE, rows, block->qkv, NULL, pass->block_input, pass->qkv);
  pass->device->attend(pass->device, &(attend_op){
                                         .batch = work,
                                         .block = block,
                                         .epsilon = pass->model->epsilon,
                                         .pool = kv_pool_of(pass->capacity, block),
                                         .qkv = pass->qkv,
                                         .cache = pass->caches[index],
                                         .output = pass->attended,
                                         .fp8_cache = pass->capacity->kv_item_bytes == 1,
                                     });
  multiply(pass, LINEAR_ALONE, rows, block->output, NULL, pass->attended, pass->block_sums);
  if (block->split) rank_comm_all_reduce(pass->others, pass->block_sums, rows, pass->model->hidden);
}

// Adds the attention's output in, and routes if there are experts. Returns whether the router's
// product ran on its own, as a FIRST.
static bool add_norm_attention(const forward_pass *pass, const layer_description *layer,
                               const route_op *routes) {
  backend *device = pass->device;
  const router_block *router = &layer->router;
  add_norm_op add_norm = add_norm_into(pass, routes->rows, layer->dense.input_norm);
  add_norm.branches[0] = (add_norm_branch){pass->block_sums, 1, NULL, layer->attention.output_norm};
  add_norm.outputs[1] = (add_norm_output){layer->experts.input_norm, pass->expert_input};
  add_norm.outputs[2] = (add_norm_output){router->input_norm, pass->router_input};
  if (router->scores && device->add_norm_route &&
      device->add_norm_route(device, &add_norm, routes)) {
    return false;
  }
  device->add_norm(device, &add_norm);
  if (!router->scores) return false;
  multiply(pass, layer->dense.down ? LINEAR_FIRST : LINEAR_ALONE, routes->rows, router->scores,
           NULL, router->input_norm ? pass->router_input : pass->expert_input, pass->scores);
  device->route(device, routes);
  return true;
}

// Adds up the ranks' parts of both blocks in one exchange, and leaves `add_norm` the totals.
static void sum_feed_forward(const forward_pass *pass, const layer_description *layer,
                             const route_op *routes, add_norm_op *add_norm) {
  float *combined = pass->block_sums + (size_t)add_norm->rows * add_norm->width;
  if (layer->experts.split) {
    pass->device->combine_experts(
        pass->device, &(combine_experts_op){routes, add_norm->width, pass->expert_sums, combined});
    add_norm->branches[1] = (add_norm_branch){combined, 1, NULL, layer->experts.output_norm};
  }
  rank_comm_all_reduce(pass->others, layer->dense.split ? pass->block_sums : combined,
                       (layer->dense.split + layer->experts.split) * add_norm->rows,
                       add_norm->width);
}

// The dense block's products run beside the router and the experts, whose weights can be fetched
// only once the router has finished.
static void run_feed_forward(const forward_pass *pass, int rows, const layer_description *layer,
                             const vector *next_norm) {
  const router_block *router = &layer->router;
  route_op routes = {rows, router, pass->scores, pass->experts, pass->expert_weights};
  add_norm_op add_norm = add_norm_into(pass, rows, next_norm);
  bool both = layer->dense.down && layer->experts.down;
  linear_turn first = both ? LINEAR_FIRST : LINEAR_ALONE;
  linear_turn beside = both ? LINEAR_BESIDE : LINEAR_ALONE;
  add_norm.sum_norm = layer->sum_norm;
  add_norm.scalar = layer->scalar;
  if (layer->dense.down) {
    add_norm.branches[0] = (add_norm_branch){pass->block_sums, 1, NULL, layer->dense.output_norm};
  }
  if (layer->experts.down) {
    add_norm.branches[1] = (add_norm_branch){pass->expert_sums, router->top_k, routes.weights,
                                             layer->experts.output_norm};
  }
  bool follows_router = add_norm_attention(pass, layer, &routes);
  multiply(pass, follows_router ? beside : first, rows, layer->dense.gate_up, NULL,
           pass->block_input, pass->dense_gated);
  multiply(pass, beside, rows, layer->experts.gate_up, &routes, pass->expert_input,
           pass->expert_gated);
  multiply(pass, first, rows, layer->dense.down, NULL, pass->dense_gated, pass->block_sums);
  multiply(pass, beside, rows, layer->experts.down, &routes, pass->expert_gated, pass->expert_sums);
  if (layer->dense.split || layer->experts.split) sum_feed_forward(pass, layer, &routes, &add_norm);
  pass->device->add_norm(pass->device, &add_norm);
}

static void compute_logits(const forward_pass *pass, const sample_op *sample, bool refines) {
  const model_description *model = pass->model;
  backend *device = pass->device;
  linear_op product = {.rows = sample->rows,
                       .matrix = refines ? model->head_scan : model->head,
                       .input = pass->block_input,
                       .output = pass->logits};
  device->linear(device, &product);
  if (model->head_residual) {
    product.matrix = model->head_residual;
    product.adds = true;
    device->linear(device, &product);
  }
  if (!refines) return;
  device->refine(device, &(refine_op){*sample, model->head, model->head->rows, model->first_token,
                                      model->head_reaches->placed, pass->block_input,
                                      &pass->results[sample->rows].token});
}

static void run_head(const forward_pass *pass, const batch *work, int first, int rows,
                     bool refines) {
  const model_description *model = pass->model;
  // Where output i follows token i, the last layer's add-norm has already normalized the right
  // rows.
  if (rows != work->decode_count || rows != work->token_count) {
    add_norm_op gather = add_norm_into(pass, rows, model->final_norm);
    gather.pick = work->output_rows + first;
    pass->device->add_norm(pass->device, &gather);
  }
  sample_op sample = {
      .rows = rows,
      .vocabulary = model->vocabulary,
      .logit_scale = model->logit_scale,
      .logit_cap = model->logit_cap,
      .outputs = work->outputs + first,
      .sums = pass->logits,
      .slots = pass->slots,
      .results = pass->results,
  };
  compute_logits(pass, &sample, refines);
  if (pass->others) {
    rank_comm_sample(pass->others, &sample, work->filters);
  } else {
    pass->device->sample(pass->device, &sample);
  }
}

// The norm of whatever reads the residual stream after `layers` layers.
static const vector *norm_after(const model_description *model, int layers) {
  return layers < model->layer_count ? model->layers[layers].attention.input_norm
                                     : model->final_norm;
}

static void run_embedding(const forward_pass *pass, const batch *work) {
  const model_description *model = pass->model;
  embed_op lookup = {
      work,         model->embedding,   model->embedding_scale, pass->slots.last_sampled,
      pass->hidden, model->first_token, .adds = false};
  pass->device->embed(pass->device, &lookup);
  if (model->head_residual && model->embedding == model->head) {
    lookup.table = model->head_residual;
    lookup.adds = true;
    pass->device->embed(pass->device, &lookup);
  }
  if (pass->others)
    rank_comm_all_reduce(pass->others, pass->hidden, work->token_count, model->hidden);
}

void forward_layers(const forward_pass *pass, const batch *work) {
  const model_description *model = pass->model;
  run_embedding(pass, work);
  add_norm_op first_norm = add_norm_into(pass, work->token_count, norm_after(model, 0));
  pass->device->add_norm(pass->device, &first_norm);
  for (int i = 0; i < model->layer_count; i++) {
    run_attention(pass, work, i);
    run_feed_forward(pass, work->token_count, &model->layers[i], norm_after(model, i + 1));
  }
}

void forward_outputs(const forward_pass *pass, const batch *work, bool refines) {
  for (int first = 0; first < work->output_count; first += pass->sample_rows) {
    run_head(pass, work, first, MIN(pass->sample_rows, work->output_count - first), refines);
  }
}
