// A layer's experts with its shared expert, which a GPU runs as one launch for few tokens, and as
// two pairs of products for one.
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

// The products of gate and up are rounded to BF16 on the GPU alone.
static const tolerance ALLOWED = {0.01F, 0.005F};
static const int TOKEN_COUNTS[] = {1, 2, 5, 8, 11, 32};

typedef struct {
  int width;
  int experts, top_k, expert_width;
  int gate_up, down;  // among SAMPLE_ENCODINGS
  int shared_width;   // 0: none
  int shared;
  bool shared_gate;
  index_range held;
  bool squares;  // in place of a gate
} layer;

typedef struct {
  const matrix *gate_up, *down;
} mlp;

static mlp random_mlp(rig *self, int bank, int width, int inner, int gate_up, int down,
                      bool squares) {
  encoding first = SAMPLE_ENCODINGS[gate_up];
  matrix_recipe up = {bank,  width,    {{inner, first}, {inner, first}},
                      false, bank > 1, {GATE_SILU, 0}};
  if (squares) up = (matrix_recipe){bank, width, {{inner, first}}, .biased = false};
  matrix_recipe out = {bank, inner, {{width, SAMPLE_ENCODINGS[down]}}, .biased = bank > 1};
  const matrix *made = random_matrix(self->made, &up);
  return (mlp){made, random_matrix(self->made, &out)};
}

// The first expert is crowded, so it takes several tiles of inputs.
static route_op random_routes(rig *self, const routing_spec *routing, int tokens) {
  size_t count = (size_t)tokens * routing->experts, routes = (size_t)tokens * routing->top_k;
  float *scores = random_floats(self->made, count, 0, 1);
  for (size_t i = 0; i < count; i += routing->experts) scores[i] += 1.5F;
  return (route_op){tokens, routing, rig_bytes(self, scores, count * sizeof(float)),
                    rig_output(self, routes), rig_output(self, routes)};
}

static void run_layer(rig *self, const void *details) {
  const layer *shape = details;
  int width = shape->width, bank = shape->held.count ? shape->held.count : shape->experts;
  routing_spec routing = {shape->experts, shape->top_k, .held = shape->held};
  mlp experts = random_mlp(self, bank, width, shape->expert_width, shape->gate_up, shape->down,
                           shape->squares);
  mlp shared = {0};
  if (shape->shared_width)
    shared = random_mlp(self, 1, width, shape->shared_width, shape->shared, shape->shared,
                        shape->squares);
  const vector *gate = random_vector(self->made, width, 0, 0.1F);
  rig_start(self);
  for (const int *tokens = TOKEN_COUNTS; tokens < TOKEN_COUNTS + COUNT_OF(TOKEN_COUNTS); tokens++) {
    size_t rows = *tokens, routes = rows * shape->top_k;
    const operand *input = rig_random_operands(self, rows * width);
    operand *inner = rig_output(self, routes * shape->expert_width);
    operand *shared_inner = rig_output(self, rows * shape->shared_width + 1);
    float *sums = rig_output(self, routes * width), *shared_sums = rig_output(self, rows * width);
    route_op chosen = random_routes(self, &routing, *tokens);
    any_op ops[6], *next = ops;
    if (shared.down) {
      *next++ = op_linear(
          (linear_op){*tokens, shared.gate_up, input, shared_inner, .squares = shape->squares});
      if (shape->shared_gate) {
        *next++ = op_sigmoid_gate((sigmoid_gate_op){*tokens, shape->shared_width, shared_inner,
                                                    .weights = gate, .input = input});
      }
      *next++ = op_linear((linear_op){*tokens, shared.down, shared_inner, .output = shared_sums});
    }
    *next++ = op_route(chosen);
    *next++ = op_linear(
        (linear_op){*tokens, experts.gate_up, input, inner, chosen, .squares = shape->squares});
    *next++ = op_linear((linear_op){*tokens, experts.down, inner, sums, .routes = chosen});
    assert_ok(self->device->reserve(self->device, ops, (int)(next - ops)));
    for (int run = 0; run < 2; run++) {  // The second finds the counters used.
      self->device->fill(self->device, inner, 0xff,
                         routes * shape->expert_width * self->device->operand_bytes);
      self->device->run(self->device, ops, (int)(next - ops), NO_GRAPH);
    }
    rig_show(self, sums, SUMS, routes * width, ALLOWED);
    if (shared.down) rig_show(self, shared_sums, SUMS, rows * width, ALLOWED);
  }
}

TEST(each_encoding_works_with_a_shared_expert_of_its_own_kind) {
  for (int own = 0; own < SAMPLE_ENCODING_COUNT; own++) {
    layer shape = {288, 40, 4, 96, own, own, 160, own, .shared_gate = own % 2};
    assert_twins_agree(run_layer, &shape, encoding_describe(&SAMPLE_ENCODINGS[own]).text);
  }
}

TEST(published_shapes) {
  const layer shapes[] = {
      {2816, 20, 8, 704, LIKE_NVFP4, LIKE_NVFP4, 2112, .shared = LIKE_BF16},
      {2048, 16, 4, 768, LIKE_Q4_K, .down = LIKE_Q6_K},
      {2048, 12, 2, 512, LIKE_FP8_BLOCKS, LIKE_FP8_BLOCKS, 512, LIKE_FP8_BLOCKS,
       .shared_gate = true},
      {2688, 12, 6, 1856, LIKE_NVFP4, LIKE_NVFP4, 3712, LIKE_NVFP4, .squares = true},
      {6144, 32, 8, 256, LIKE_NVFP4, LIKE_NVFP4, 64, LIKE_BF16, .held = {0, 4}},
  };
  for (size_t i = 0; i < COUNT_OF(shapes); i++) assert_twins_agree(run_layer, &shapes[i], "layer");
}

// With the most routes, a block takes several experts. A rank may also have none to run.
TEST(many_experts_or_a_part_of_them) {
  const layer shapes[] = {
      {128, 500, 8, 64, LIKE_MXFP4, LIKE_MXFP4, 4096, .shared = LIKE_BF16},
      {128, 70, 3, 64, LIKE_MXFP4, LIKE_MXFP4, .held = {30, 3}},
      {128, 70, 8, 64, LIKE_MXFP4, LIKE_MXFP4, 64, LIKE_Q8_0, .held = {0, 35}},
  };
  for (size_t i = 0; i < COUNT_OF(shapes); i++) assert_twins_agree(run_layer, &shapes[i], "layer");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_encoding_works_with_a_shared_expert_of_its_own_kind),
      cmocka_unit_test(published_shapes),
      cmocka_unit_test(many_experts_or_a_part_of_them),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
