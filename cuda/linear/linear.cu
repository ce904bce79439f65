// Products and the embedding (linear_op, embed_op): each segment goes to the kernel of its plan.
#include "cuda/linear/blas.cuh"
#include "cuda/linear/plan.cuh"

namespace {

constexpr int kElementThreads = 256;

// What is left to do where a product could not write the output itself.
struct FinishArguments {
  const float *sums;  // [k_splits][output rows][matrix rows]
  int k_splits;
  int sums_width;
  gating gate;
  bool paired;  // gate and up alternate
  void *output;
};

// A thread takes four columns of the output.
__global__ __launch_bounds__(kElementThreads) void finish_kernel(const FinishArguments in) {
  let_next_kernel_start();
  await_inputs();
  bool gated = in.gate.kind != GATE_NONE;
  int width = in.sums_width >> gated;
  int column = 4 * (blockIdx.y * kElementThreads + threadIdx.x);
  if (column >= width) return;
  auto total = [&](int first) {
    auto from =
        reinterpret_cast<const float4 *>(in.sums + size_t{blockIdx.x} * in.sums_width + first);
    float4 sum = {};
#pragma unroll
    for (int k_split = 0; k_split < kSplitKLimit; k_split++) {
      float4 part =
          k_split < in.k_splits ? from[k_split * (gridDim.x * in.sums_width / 4)] : float4{};
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  };
  size_t at = (size_t{blockIdx.x} * width + column) / 4;
  if (!gated) return void(static_cast<float4 *>(in.output)[at] = total(column));
  float4 a = total(in.paired ? 2 * column : column);
  float4 b = total(in.paired ? 2 * column + 4 : width + column);
  float4 gate = in.paired ? float4{a.x, a.z, b.x, b.z} : a;
  float4 up = in.paired ? float4{a.y, a.w, b.y, b.w} : b;
  static_cast<uint2 *>(in.output)[at] = {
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

// Gives each output row a copy of its input, in its own matrix's order of columns.
__global__ __launch_bounds__(kElementThreads) void reorder_kernel(const ReorderArguments in) {
  const Packed &weights = in.weights;
  let_next_kernel_start();
  await_inputs();
  size_t row = blockIdx.x;
  int column = blockIdx.y * kElementThreads + threadIdx.x;
  if (column >= weights.columns) return;
  int from = weights.order[(in.experts ? max(in.experts[row], 0) : 0) * weights.columns + column];
  in.output[row * weights.columns + column] =
      in.input[row / in.routes_per_input * weights.columns + from];
}

int output_rows(const linear_op &op) {
  return op.rows * (op.routes ? op.routes->router->top_k : 1);
}

// Sets the weights and the input, which it reorders where the weights need that.
void prepare_input(Gpu &gpu, const linear_op &op, const Segment &segment, ProductArguments &in) {
  in.weights = segment.weights;
  in.input = reinterpret_cast<const bf16 *>(op.input);
  in.input_count = op.rows;
  int routes_per_input = op.matrix->gate.kind == GATE_NONE ? 1 : output_rows(op) / op.rows;
  if (op.routes) {
    in.route_tiles = gpu.routing.tiles;
    in.route_list = op.rows > 1 ? gpu.routing.route_list : nullptr;
  }
  if (in.weights.order) {
    dim3 grid(output_rows(op), DIVIDE_UP(in.weights.columns, kElementThreads));
    gpu.launch(reorder_kernel, {grid, kElementThreads},
               {in.weights, op.routes ? op.routes->experts : nullptr, routes_per_input, in.input,
                gpu.reordered_input});
    in.input = gpu.reordered_input;
    in.input_settled = false;
    routes_per_input = 1;
  }
  in.inputs_per_route = 1.0F / routes_per_input;
}

// Completes `in`, which has the output's side set, and says how the product may overlap others.
void prepare_segment(Gpu &gpu, const linear_op &op, const Segment &segment, const ProductPlan &plan,
                     ProductArguments &in) {
  static_cast<ProductLayout &>(in) = plan.layout;
  prepare_input(gpu, op, segment, in);
  bool even =
      (in.output_width | in.weights.rows | reinterpret_cast<uintptr_t>(in.output) / 4) % 2 == 0;
  in.store = in.gate.kind != GATE_NONE ? Store::kGated
             : even && !in.adds        ? Store::kPaired
                                       : Store::kApart;
  in.dense_map = describe_dense(gpu, in.weights);
  in.routes_late = op.routes && !gpu.routing.settled;
  in.settles |= in.routes_late;
  gpu.routing.settled |= in.settles;
  gpu.inputs_settled |= in.settles;
}

void multiply_segment(Gpu &gpu, const linear_op &op, const Segment &segment,
                      const ProductPlan &plan, ProductArguments in) {
  if (plan.method == Method::kBlas) {
    prepare_input(gpu, op, segment, in);
    return gpu.note(
        with_context(gpu.blas->multiply(gpu, in.weights, in.input, op.rows,
                                        static_cast<float *>(in.output), in.output_width),
                     "%s", op.matrix->name));
  }
  if (plan.layout.rings.ring_bytes == 0) {
    return gpu.note(failure(STATUS_UNIMPLEMENTED,
                            "%s: this GPU has too little shared memory for %s", op.matrix->name,
                            encoding_describe(&in.weights.scheme).text));
  }
  prepare_segment(gpu, op, segment, plan, in);
  gpu.launch(plan.method == Method::kStream ? segment.kernels->stream : segment.kernels->tiled,
             plan.shape, in);
  gpu.spare_bytes = plan.spare_bytes;
}

void multiply_two_segment(Gpu &gpu, const linear_op &op, const std::vector<ProductPlan> &plans,
                          TwoSegmentArguments in) {
  const std::vector<Segment> &segments = op.matrix->placed->segments;
  prepare_segment(gpu, op, segments[0], plans[0], in.first);
  prepare_segment(gpu, op, segments[1], plans[1], in.second);
  const LaunchShape &first = plans[0].shape, &second = plans[1].shape;
  in.first_blocks = first.grid.x;
  gpu.launch(segments[0].kernels->two_segment,
             {dim3(first.grid.x + second.grid.x), MAX(first.threads, second.threads),
              MAX(first.shared_bytes, second.shared_bytes)},
             in);
  gpu.spare_bytes = MIN(plans[0].spare_bytes, plans[1].spare_bytes);
}

}  // namespace

CUtensorMap describe_dense(Gpu &gpu, const Packed &weights) {
  if (!weights.is_dense() || !gpu.hopper) return {};
  uint64_t columns = weights.padded_columns();
  return gpu.describe(weights.bytes, {{columns, INT32_MAX, 2},
                                      {2 * columns * sizeof(bf16), columns * sizeof(bf16)},
                                      {kUnitColumns, kRowPairs, 2}});
}

status reserve_linear(Gpu &gpu, const backend_limits &limits) {
  const model_description &model = *limits.model;
  int top_k = 1;
  for (int i = 0; i < model.layer_count; i++) top_k = MAX(top_k, model.layers[i].router.top_k);
  size_t unfinished = split_k_sums_limit(gpu);
  size_t reordered = 0;
  for (int i = 0; i < model.matrix_count; i++) {
    const matrix &weights = *model.matrices[i];
    const std::vector<Segment> &segments = weights.placed->segments;
    bool routed = is_bank(&model, &weights);
    size_t rows = size_t(limits.tokens) * (routed ? top_k : 1);
    bool gates_itself = segments.size() == 1 && (routed || !segments[0].weights.is_dense());
    if (weights.gate.kind != GATE_NONE && !gates_itself) {
      unfinished = MAX(unfinished, rows * weights.rows);
    }
    for (const Segment &segment : segments) {
      if (segment.weights.order) reordered = MAX(reordered, rows * weights.columns);
    }
  }
  TRY(gpu.allocate_array(unfinished, &gpu.unfinished_sums));
  TRY(gpu.allocate_array(reordered, &gpu.reordered_input));
  return gpu.blas->reserve(gpu);
}

void run_linear(Gpu &gpu, const linear_op &op) {
  const matrix &weights = *op.matrix;
  const std::vector<Segment> &segments = weights.placed->segments;
  Workload work = {op.rows};
  if (op.routes) work = routed_workload(gpu, op.rows, *op.routes->router);
  bool beside = op.turn == LINEAR_BESIDE && gpu.inputs_settled;
  work.primary_spare_bytes = gpu.spare_bytes;
  work.secondary_bytes = gpu.secondary_bytes;
  work.starts_late = beside || (op.routes && !gpu.routing.settled);
  int k_splits = op.adds ? 1 : plan_k_splits(gpu, *weights.placed, work);
  std::vector<ProductPlan> plans = plan_product(gpu, *weights.placed, work, k_splits);
  gpu.secondary_bytes = plans.back().secondary_bytes;
  bool gated = weights.gate.kind != GATE_NONE;
  bool finishes =
      k_splits == 1 && (!gated || (segments.size() == 1 && plans[0].method != Method::kBlas));

  if (op.turn != LINEAR_BESIDE) gpu.inputs_settled = false;
  auto arguments = [&](size_t i) {
    ProductArguments in = {};
    in.input_settled = beside && finishes;  // Scratch that products share rules an overlap out.
    in.settles = op.turn == LINEAR_FIRST;
    in.gate = finishes ? weights.gate : gating{};
    in.output =
        (finishes ? static_cast<float *>(op.output) : gpu.unfinished_sums) + segments[i].first_row;
    in.output_width = weights.rows >> (gated && finishes);
    in.adds = op.adds;
    return in;
  };
  if (plans[0].method == Method::kTwoSegment) {
    multiply_two_segment(gpu, op, plans, {arguments(0), arguments(1)});
  } else {
    for (size_t i = 0; i < segments.size(); i++) {
      multiply_segment(gpu, op, segments[i], plans[i], arguments(i));
    }
  }
  if (finishes) return;
  dim3 grid(output_rows(op), DIVIDE_UP(weights.rows >> gated, 4 * kElementThreads));
  gpu.launch(
      finish_kernel, {grid, kElementThreads},
      {gpu.unfinished_sums, k_splits, weights.rows, weights.gate, segments.size() == 1, op.output});
}

void multiply_listed_rows(Gpu &gpu, const linear_op &op, RowList list) {
  const Segment &segment = op.matrix->placed->segments[0];
  ProductArguments in = {};
  in.output = op.output;
  in.output_width = op.matrix->rows;
  in.list = list;
  multiply_segment(gpu, op, segment, plan_listed(gpu, segment.weights, op.rows), in);
}

void run_embed(Gpu &gpu, const embed_op &op) {
  const Segment &table = op.table->placed->segments[0];
  gpu.launch(table.kernels->lookup, {dim3(op.batch->token_count), kLookupThreads},
             {table.weights, op.batch->tokens, op.last_sampled, op.scale, op.hidden, op.first_token,
              op.adds});
}
