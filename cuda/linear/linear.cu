// Products and the embedding (linear_op, embed_op): each segment goes to the kernel that suits it.
#include "cuda/linear/blas.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/listed.cuh"
#include "cuda/linear/repack.cuh"
#include "cuda/linear/stream_plan.cuh"

namespace {

constexpr int kElementThreads = 256;

struct GateArguments {
  gating gate;
  int width;  // of the output
  int run;    // see gated_row
  const float *sums;
  bf16 *output;
};

// A thread gates four pairs.
__global__ __launch_bounds__(kElementThreads) void gate_kernel(const GateArguments in) {
  let_next_kernel_start();
  await_inputs();
  int column = 4 * (blockIdx.y * kElementThreads + threadIdx.x);
  if (column >= in.width) return;
  size_t start = size_t(blockIdx.x) * in.width;
  auto gate = *reinterpret_cast<const float4 *>(in.sums + 2 * start + gated_row(column, 0, in.run));
  auto up = *reinterpret_cast<const float4 *>(in.sums + 2 * start + gated_row(column, 1, in.run));
  *reinterpret_cast<uint2 *>(in.output + start + column) = {
      pack_pair(apply_gate(in.gate, gate.x, up.x), apply_gate(in.gate, gate.y, up.y)),
      pack_pair(apply_gate(in.gate, gate.z, up.z), apply_gate(in.gate, gate.w, up.w))};
}

struct ReorderArguments {
  Packed weights;
  const int32_t *experts;  // of each route; NULL without routes
  int routes_per_input;
  const bf16 *input;
  bf16 *output;
};

// Whether the input must first be put in the matrix's order of columns, or padded to whole units.
bool needs_reordering(const Packed &weights) {
  return weights.order || weights.columns % kUnitColumns;
}

// Gives each output row a copy of its input, as its own matrix needs it.
__global__ __launch_bounds__(kElementThreads) void reorder_kernel(const ReorderArguments in) {
  const Packed &weights = in.weights;
  let_next_kernel_start();
  await_inputs();
  size_t row = blockIdx.x;
  int column = blockIdx.y * kElementThreads + threadIdx.x;
  if (column >= weights.padded_columns()) return;
  bf16 value = 0;
  if (column < weights.columns) {
    int expert = in.experts && weights.order ? max(in.experts[row], 0) : 0;
    int from = weights.order ? weights.order[expert * weights.columns + column] : column;
    value = in.input[row / in.routes_per_input * weights.columns + from];
  }
  in.output[row * weights.padded_columns() + column] = value;
}

int output_rows(const linear_op &op) {
  return op.rows * (op.routes ? op.routes->router->top_k : 1);
}

bool uses_blas(const Segment &segment, bool routed, int rows) {
  return segment.weights.is_dense() && !routed && rows > kSomeInputs;
}

bool gates_itself(const matrix &weights, bool routed, int rows) {
  const std::vector<Segment> &segments = weights.placed->segments;
  return segments.size() == 1 && !uses_blas(segments[0], routed, rows);
}

void launch_product(Gpu &gpu, const linear_op &op, const Segment &segment, ProductArguments in) {
  const Packed &weights = segment.weights;
  int size = op.routes ? gpu.routing.tile_size
                       : plain_tile_size(op.rows, weights.rows, gpu.multiprocessors);
  int input_tiles = op.routes ? gpu.routing.tile_count : DIVIDE_UP(op.rows, size);
  in.routes_settled = gpu.routing.settled;
  in.settles = !gpu.routing.settled || op.turn == LINEAR_FIRST;
  gpu.routing.settled = true;
  if (op.turn == LINEAR_FIRST) gpu.inputs_settled = true;
  if (size == kTiledInputs) {
    dim3 grid(DIVIDE_UP(weights.rows, kTiledRows), input_tiles);
    return gpu.launch(segment.kernels->tiled, {grid, kTiledThreads, 0, false}, in);
  }
  StreamPlan plan = plan_stream(weights, output_rows(op) / op.rows, size, gpu.multiprocessors);
  in.warps = plan.warps;
  if (in.list.rows) {
    return gpu.launch(listed_kernel, {dim3(2 * gpu.multiprocessors), plan.warps * kWarp}, in);
  }
  for (int which = PLANE_SCALES; which < PLANE_ROW_SCALES; which++) {
    in.side_bytes[which] = packed_plane_bytes(weights, plane(which));
  }
  auto kernel = size > kFewInputs     ? segment.kernels->some
                : plan.team_tiles > 1 ? segment.kernels->few_paired
                                      : segment.kernels->few;
  dim3 grid(DIVIDE_UP(weights.tiles, plan.teams * plan.team_tiles), input_tiles);
  int warps = plan.teams * plan.warps;
  int shared_bytes = warps * plan.team_tiles * kTileRows * size * sizeof(float);
  gpu.launch(kernel, {grid, warps * kWarp, shared_bytes}, in);
}

// `in` has the output's side set.
void multiply_segment(Gpu &gpu, const linear_op &op, const Segment &segment, ProductArguments in) {
  const Packed &weights = in.weights = segment.weights;
  in.input = reinterpret_cast<const bf16 *>(op.input);
  in.input_count = op.rows;
  int routes_per_input = op.matrix->gate.kind == GATE_NONE ? 1 : output_rows(op) / op.rows;
  if (op.routes) {
    in.route_tiles = gpu.routing.tiles;
    in.route_list = gpu.routing.route_list;
  }
  // Shared scratch, which gating apart and reordering use, rules an overlap out.
  in.input_settled = op.turn == LINEAR_BESIDE && gpu.inputs_settled &&
                     in.output != gpu.ungated_sums && segment.first_row == 0 &&
                     !needs_reordering(weights);
  if (needs_reordering(weights)) {
    dim3 grid(output_rows(op), DIVIDE_UP(weights.padded_columns(), kElementThreads));
    gpu.launch(reorder_kernel, {grid, kElementThreads},
               {weights, op.routes ? op.routes->experts : nullptr, routes_per_input, in.input,
                gpu.reordered_input});
    in.input = gpu.reordered_input;
    routes_per_input = 1;
  }
  in.inputs_per_route = 1.0F / routes_per_input;
  if (!uses_blas(segment, op.routes, op.rows)) return launch_product(gpu, op, segment, in);
  gpu.note(with_context(gpu.blas->multiply(gpu, weights, in.input, op.rows,
                                           static_cast<float *>(in.output), in.output_width),
                        "%s", op.matrix->name));
}

}  // namespace

status reserve_linear(Gpu &gpu, const backend_limits &limits) {
  const model_description &model = *limits.model;
  int top_k = 1;
  for (int i = 0; i < model.layer_count; i++) top_k = MAX(top_k, model.layers[i].router.top_k);
  size_t ungated = 0;
  size_t reordered = 0;
  for (int i = 0; i < model.matrix_count; i++) {
    const matrix &weights = *model.matrices[i];
    bool routed = is_bank(&model, &weights);
    size_t rows = size_t(limits.tokens) * (routed ? top_k : 1);
    if (weights.gate.kind != GATE_NONE && !gates_itself(weights, routed, limits.tokens)) {
      ungated = MAX(ungated, rows * weights.rows);
    }
    for (const Segment &segment : weights.placed->segments) {
      if (!needs_reordering(segment.weights)) continue;
      reordered = MAX(reordered, rows * segment.weights.padded_columns());
    }
  }
  TRY(gpu.allocate_array(ungated, &gpu.ungated_sums));
  TRY(gpu.allocate_array(reordered, &gpu.reordered_input));
  return gpu.blas->reserve(gpu);
}

void run_linear(Gpu &gpu, const linear_op &op) {
  const matrix &weights = *op.matrix;
  const std::vector<Segment> &segments = weights.placed->segments;
  bool gated = weights.gate.kind != GATE_NONE;
  int width = weights.rows / 2;
  if (op.turn == LINEAR_FIRST) gpu.inputs_settled = false;
  if (gated && gates_itself(weights, op.routes, op.rows)) {
    return multiply_segment(gpu, op, segments[0],
                            {.gate = weights.gate, .output = op.output, .output_width = width});
  }
  float *sums = gated ? gpu.ungated_sums : static_cast<float *>(op.output);
  for (const Segment &segment : segments) {
    multiply_segment(
        gpu, op, segment,
        {.output = sums + segment.first_row, .output_width = weights.rows, .adds = op.adds});
  }
  if (!gated) return;
  dim3 grid(output_rows(op), DIVIDE_UP(width, 4 * kElementThreads));
  int run = segments.size() == 1 ? kHalfRows : width;
  gpu.launch(gate_kernel, {grid, kElementThreads},
             {weights.gate, width, run, sums, static_cast<bf16 *>(op.output)});
}

void multiply_listed_rows(Gpu &gpu, const linear_op &op, RowList list) {
  multiply_segment(gpu, op, op.matrix->placed->segments[0],
                   {.output = op.output, .output_width = op.matrix->rows, .list = list});
}

void run_embed(Gpu &gpu, const embed_op &op) {
  const Segment &table = op.table->placed->segments[0];
  gpu.launch(table.kernels->lookup, {dim3(op.batch->token_count), kLookupThreads},
             {table.weights, op.batch->tokens, op.last_sampled, op.scale, op.hidden, op.first_token,
              op.adds});
}
