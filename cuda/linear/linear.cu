// Products and the embedding (linear_op, embed_op): each segment goes to the kernel of its plan.
#include <algorithm>

#include "cuda/linear/fp8.cuh"
#include "cuda/quads.cuh"

namespace {

constexpr int kElementThreads = 256;

// With more rows, cuBLASLt leaves gates and ups as BF16, which halves their trip through memory.
constexpr int kLeastRoundedRows = 256;

// The epilogue as a kernel of its own, for a product that could not write the output itself: it
// adds up split-K sums, and applies the activation.
struct FinishArguments {
  const void *sums;  // [k_splits][output rows][matrix rows]
  int k_splits;
  int sums_width;
  gating gate;
  bool paired;  // gate and up alternate
  bool squares;
  void *output;
};

// A thread takes four columns of the output.
template <class Sum>
__global__ __launch_bounds__(kElementThreads) void finish_kernel(const FinishArguments in) {
  let_next_kernel_start();
  await_inputs();
  bool gated = in.gate.kind != GATE_NONE;
  int width = in.sums_width >> gated;
  int column = 4 * (blockIdx.y * kElementThreads + threadIdx.x);
  if (column >= width) return;
  auto total = [&](int first) {
    auto start = static_cast<const Sum *>(in.sums) + size_t{blockIdx.x} * in.sums_width + first;
    if (sizeof(Sum) == sizeof(bf16)) return widen_quad(*reinterpret_cast<const uint2 *>(start));
    auto from = reinterpret_cast<const float4 *>(start);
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
  if (in.squares) {
    float4 x = total(column);
    static_cast<uint2 *>(in.output)[at] =
        pack_quad({squared_relu(x.x), squared_relu(x.y), squared_relu(x.z), squared_relu(x.w)});
    return;
  }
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
  return op.rows * linear_fan_out(&op);
}

// Sets the weights and the input, which it reorders where the weights need that.
void prepare_input(Planner &planner, const linear_op &op, const Segment &segment,
                   ProductArguments &in) {
  in.weights = segment.weights;
  in.input = reinterpret_cast<const bf16 *>(op.input);
  in.input_count = op.rows;
  int routes_per_input = linear_activates(&op) ? linear_fan_out(&op) : 1;
  if (op.routes.routing) {
    Routing lists = routing_lists(planner, op.routes);
    in.route_tiles = lists.tiles;
    in.route_list = op.rows > 1 ? lists.route_list : nullptr;
  }
  if (in.weights.order) {
    bf16 *reordered =
        planner.buffer<bf16>(Buffer::kReorderedInput, size_t(output_rows(op)) * in.weights.columns);
    dim3 grid(output_rows(op), DIVIDE_UP(in.weights.columns, kElementThreads));
    planner.launch(reorder_kernel, {grid, kElementThreads},
                   {in.weights, op.routes.experts, routes_per_input, in.input, reordered});
    in.input = reordered;
    routes_per_input = 1;
  }
  in.inputs_per_route = 1.0F / routes_per_input;
}

// Completes `in`, whose output fields are set, and says how the product may overlap others.
void prepare_segment(Planner &planner, const linear_op &op, const Segment &segment,
                     const ProductPlan &plan, ProductArguments &in) {
  static_cast<ProductLayout &>(in) = plan.layout;
  prepare_input(planner, op, segment, in);
  bool even =
      (in.output_width | in.weights.rows | reinterpret_cast<uintptr_t>(in.output) / 4) % 2 == 0;
  in.store = in.gate.kind != GATE_NONE ? Store::kGated
             : op.rounds || in.squares ? Store::kRounded
             : even && !in.adds        ? Store::kPaired
                                       : Store::kApart;
  in.dense_map = describe_dense(planner, in.weights);
  in.routes_late = op.routes.routing && !planner.overlap.routes_ready;
  in.skips_wait = !planner.overlap.waits;
  in.triggers_late = planner.overlap.triggers_late;
}

void note_residency(Launch &launch, int spare_bytes, int secondary_bytes) {
  launch.is_product = true;
  launch.spare_bytes = spare_bytes;
  launch.secondary_bytes = secondary_bytes;
}

void multiply_segment(Planner &planner, const linear_op &op, const Segment &segment,
                      const ProductPlan &plan, ProductArguments in) {
  if (plan.method == Method::kBlas) {
    prepare_input(planner, op, segment, in);
    return plan_library_product(planner, op, segment, in, in.store == Store::kRounded);
  }
  if (plan.layout.rings.ring_bytes == 0) {
    return planner.note(failure(STATUS_UNIMPLEMENTED,
                                "%s: this GPU has too little shared memory for %s", op.matrix->name,
                                encoding_describe(&in.weights.scheme).text));
  }
  prepare_segment(planner, op, segment, plan, in);
  if (multiplies_in_fp8(planner, *op.matrix, segment, plan, op.rows, op.routes.routing)) {
    return note_residency(plan_fp8_product(planner, op, segment, plan.shape, in), 0, 0);
  }
  note_residency(planner.launch(plan.method == Method::kStream   ? segment.kernels->stream
                                : plan.method == Method::kMedium ? segment.kernels->medium
                                                                 : segment.kernels->tiled,
                                plan.shape, in),
                 plan.spare_bytes, plan.secondary_bytes);
}

// One of the two products of a pair. Only the output fields of `in` are set.
struct Half {
  const linear_op &op;
  const Segment &segment;
  ProductArguments in;
};

void multiply_pair(Planner &planner, const std::vector<ProductPlan> &plans, Half first,
                   Half second) {
  prepare_segment(planner, first.op, first.segment, plans[0], first.in);
  prepare_segment(planner, second.op, second.segment, plans[1], second.in);
  const LaunchShape &a = plans[0].shape, &b = plans[1].shape;
  Launch &both = planner.launch(
      pair_kernel_for(first.segment, second.segment),
      {dim3(a.grid.x + b.grid.x), MAX(a.threads, b.threads), MAX(a.shared_bytes, b.shared_bytes)},
      {first.in, second.in, b.grid.x});
  note_residency(both, MIN(plans[0].spare_bytes, plans[1].spare_bytes),
                 MAX(plans[0].secondary_bytes, plans[1].secondary_bytes));
}

// The shared memory that the latest product holds as a secondary kernel.
int latest_secondary_bytes(const Planner &planner) {
  auto latest =
      std::ranges::find_if(planner.launches.rbegin(), planner.launches.rend(), &Launch::is_product);
  return latest == planner.launches.rend() ? 0 : latest->secondary_bytes;
}

Workload workload_here(const Planner &planner, const linear_op &op) {
  Workload work = workload_of(planner, op);
  work.primary_spare_bytes = planner.spare_bytes();
  work.secondary_bytes = latest_secondary_bytes(planner);
  work.starts_late = !planner.overlap.waits || (op.routes.routing && !planner.overlap.routes_ready);
  return work;
}

}  // namespace

ProductArguments output_side(const linear_op &op, const Segment &segment) {
  ProductArguments in = {};
  in.gate = op.matrix->gate;
  in.squares = op.squares;
  in.output = static_cast<float *>(op.output) + segment.first_row;
  in.output_width = op.matrix->rows >> (in.gate.kind != GATE_NONE);
  in.adds = op.adds;
  return in;
}

CUtensorMap describe_dense(Planner &planner, const Packed &weights) {
  if (!weights.is_dense() || !planner.hopper) return {};
  uint64_t columns = weights.padded_columns();
  return planner.tensor_map(weights.bytes, {{columns, INT32_MAX, 2},
                                            {2 * columns * sizeof(bf16), columns * sizeof(bf16)},
                                            {kUnitColumns, kRowPairs, 2}});
}

void plan_linear(Planner &planner, const linear_op &op) {
  const matrix &weights = *op.matrix;
  const std::vector<Segment> &segments = weights.placed->segments;
  Workload work = workload_here(planner, op);
  int k_splits = op.adds ? 1 : plan_k_splits(planner, *weights.placed, work);
  std::vector<ProductPlan> plans = plan_product(planner, *weights.placed, work, k_splits);
  bool gated = weights.gate.kind != GATE_NONE;
  bool gates_apart =
      linear_activates(&op) && (segments.size() > 1 || plans[0].method == Method::kBlas);
  bool finishes = k_splits == 1 && !gates_apart;
  bool rounds = gates_apart && segments.size() == 1 && !weights.bias && op.rows > kLeastRoundedRows;

  // Fewer rows may split the columns, so there is always room for that.
  size_t sum_rows = rounds ? MAX(kLeastRoundedRows, DIVIDE_UP(op.rows, 2)) : output_rows(op);
  size_t sum_count = gates_apart ? sum_rows * weights.rows : 0;
  float *unfinished =
      planner.buffer<float>(Buffer::kUnfinishedSums, MAX(sum_count, split_k_sums_limit(planner)));
  uint4 *partials = planner.buffer<uint4>(Buffer::kPartials, medium_partials_limit(planner));
  auto arguments = [&](size_t i) {
    ProductArguments in = finishes ? output_side(op, segments[i]) : ProductArguments{};
    in.partials = partials;
    if (!finishes) in.output = unfinished + segments[i].first_row, in.output_width = weights.rows;
    if (rounds) in.store = Store::kRounded;
    return in;
  };
  if (plans[0].method == Method::kPair) {
    multiply_pair(planner, plans, {op, segments[0], arguments(0)}, {op, segments[1], arguments(1)});
  } else {
    for (size_t i = 0; i < segments.size(); i++) {
      multiply_segment(planner, op, segments[i], plans[i], arguments(i));
    }
  }
  if (finishes) return;
  dim3 grid(output_rows(op), DIVIDE_UP(weights.rows >> gated, 4 * kElementThreads));
  planner.launch(rounds ? finish_kernel<bf16> : finish_kernel<float>, {grid, kElementThreads},
                 {unfinished, k_splits, weights.rows, weights.gate, segments.size() == 1,
                  op.squares, op.output});
}

void plan_linear_pair(Planner &planner, const linear_op &one, const linear_op &other) {
  auto [first, second] = order_pair(planner, one, other);
  auto half = [](const linear_op &op) {
    const Segment &segment = op.matrix->placed->segments[0];
    return Half{op, segment, output_side(op, segment)};
  };
  auto plan = [&](auto workload) {
    return plan_pair(planner, {half(*first).segment.weights, workload(planner, *first)},
                     {half(*second).segment.weights, workload(planner, *second)});
  };
  // The room beside the kernel before may suit only the first. `pairs_products` assumed none.
  std::vector<ProductPlan> plans = plan(workload_here);
  multiply_pair(planner, plans.empty() ? plan(workload_of) : plans, half(*first), half(*second));
}

void plan_listed_rows(Planner &planner, const linear_op &op, RowList list) {
  const Segment &segment = op.matrix->placed->segments[0];
  ProductArguments in = {};
  in.output = op.output;
  in.output_width = op.matrix->rows;
  in.list = list;
  multiply_segment(planner, op, segment, plan_listed(planner, segment.weights, op.rows), in);
}

static_assert(offsetof(batch_token, id) == 0);

void plan_embed(Planner &planner, const embed_op &op) {
  const Segment &table = op.table->placed->segments[0];
  planner.launch(
      table.kernels->lookup, {dim3(op.batch->token_count), kLookupThreads},
      {table.weights, reinterpret_cast<const int32_t *>(op.batch->tokens),
       sizeof(batch_token) / sizeof(int32_t), op.scale, op.hidden, op.first_token, op.adds});
}
