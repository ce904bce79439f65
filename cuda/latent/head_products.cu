// The products in which each head has a matrix of its own: Wk' before latent attention
// (latent_absorb_op), and Wv after it (latent_expand_op).
//
// A block takes one head and a slice of its matrix, and 16 rows of the batch at a time. Each warp
// holds 8 kB of weights in registers, which it fetches before it waits. They are the B of an `mma`,
// and the inputs, in shared memory, its A. A lane reads eight columns in a row of both, which only
// reorders the sum.
#include "cuda/latent/results.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

constexpr int kBatchRows = 16;
constexpr int kThreadLimit = 512;

struct HeadArguments : LatentArguments {
  const bf16 *weights;  // [heads][height][weight_stride]
  int weight_stride;
  int height;
  int width;
  int heads;
  int head_places;
};

template <int kWidth>
struct HeadProduct {
  static constexpr int kTiles = kLatentLimit / kWidth;  // of 8 rows of weights, for each warp
  static constexpr int kSteps = kWidth / 32;
  static constexpr int kChains = 4 / kTiles;  // of dependent products, for each tile

  // The padding puts neighbouring rows in unlike banks.
  using Inputs = uint4[kBatchRows][kWidth / 8 + 4];

  const HeadArguments &in;
  int first = (blockIdx.x * blockDim.x / kWarp + warp_index()) * 8 * kTiles;
  uint4 weights[kTiles][kSteps];

  __device__ explicit HeadProduct(const HeadArguments &in) : in(in) {
#pragma unroll
    for (int i = 0; i < kTiles * kSteps; i++) {
      int row = first + i / kSteps * 8 + lane_index() / 4;
      int column = i % kSteps * 32 + lane_index() % 4 * 8;
      const bf16 *from = in.weights + (size_t{blockIdx.y} * in.height + row) * in.weight_stride;
      bool real = blockIdx.y < in.heads && row < in.height && column < in.width;
      weights[i / kSteps][i % kSteps] =
          real ? __ldcs(reinterpret_cast<const uint4 *>(from + column)) : uint4{};
    }
  }

  // stage(first row, rows) fills `inputs`, with zeros past the width. output_of(row) is where the
  // head's results go.
  template <class Stage, class OutputOf>
  __device__ void run(const Inputs &inputs, Stage stage, OutputOf output_of) {
    int lane_row = lane_index() / 4, lane_chunk = lane_index() % 4;
    for (int row = blockIdx.z * kBatchRows; row < in.rows; row += gridDim.z * kBatchRows) {
      // If the wait stood before the loop, ptxas would move it above the weights' loads.
      await_inputs();
      stage(row, min(kBatchRows, in.rows - row));
      __syncthreads();
      float sums[kTiles][kChains][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        uint4 low = inputs[lane_row][4 * step + lane_chunk];
        uint4 high = inputs[lane_row + 8][4 * step + lane_chunk];
#pragma unroll
        for (int tile = 0; tile < kTiles; tile++) {
          uint4 own = weights[tile][step];
          mma(sums[tile][2 * step % kChains], {low.x, high.x, low.y, high.y}, own.x, own.y);
          mma(sums[tile][2 * step % kChains + 1], {low.z, high.z, low.w, high.w}, own.z, own.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kTiles; i++) {
        int tile = i / 2, half = i % 2, own_row = row + lane_row + 8 * half;
        int column = first + 8 * tile + 2 * lane_chunk;
        float2 pair = {};
#pragma unroll
        for (auto &chain : sums[tile]) pair.x += chain[2 * half], pair.y += chain[2 * half + 1];
        if (own_row >= in.rows || column >= in.height) continue;
        *reinterpret_cast<uint32_t *>(output_of(own_row) + column) = pack_pair(pair.x, pair.y);
      }
      __syncthreads();
    }
  }

  // Few rows want many small blocks, which fit beside other kernels. Many want to read each input
  // few times.
  static LaunchShape shape(const Card &card, const HeadArguments &in, int heads) {
    int warps = in.rows <= 2 ? 4 : in.rows <= 8 * kBatchRows ? 8 : kThreadLimit / kWarp;
    int slices = DIVIDE_UP(in.height, warps * 8 * kTiles);
    int room = card.multiprocessors * kThreadLimit / (warps * kWarp);
    int runs = MIN(DIVIDE_UP(in.rows, kBatchRows), MAX(1, room / (slices * heads)));
    return {dim3(slices, heads, runs), warps * kWarp};
  }
};

struct AbsorbArguments : HeadArguments {
  column_range queries;
  bf16 *absorbed;
  bool interleaved;
  float scale, growth;
  int growth_period;

  __device__ float scale_of(int row) const {
    return growth == 0 ? scale : scale * query_growth(growth, growth_period, tokens[row].position);
  }
  __device__ const float *query_of(int row) const {
    return row_of(queries, row) + blockIdx.y * (width + rope_size);
  }
  __device__ bf16 *output_of(int row) const {
    return absorbed + (ptrdiff_t{row} * head_places + blockIdx.y) * (latent_size + rope_size);
  }
};

// The grid's last slice does this in place of a product.
__device__ void rotate_queries(const AbsorbArguments &in) {
  constexpr int kQuads = kRopeLimit / 4;
  int rows = blockDim.x / kQuads, column = threadIdx.x % kQuads * 4;
  if (column >= in.rope_size) return;
  for (int row = blockIdx.z * rows + threadIdx.x / kQuads; row < in.rows; row += gridDim.z * rows) {
    QuadTurn turn(in, in.interleaved, in.tokens[row].position, column);
    await_inputs();
    float4 turned = turn.of(in.query_of(row) + in.width, blockIdx.y < in.heads ? in.rope_size : 0);
    store_quad(in.output_of(row) + in.latent_size + column, turned * in.scale_of(row));
  }
}

__global__ __launch_bounds__(kThreadLimit) void absorb_kernel(
    const __grid_constant__ AbsorbArguments in) {
  using Product = HeadProduct<kPlainLimit>;
  constexpr int kQuads = kPlainLimit / 4, kLoads = 4;
  __shared__ Product::Inputs inputs;
  let_next_kernel_start();
  if (blockIdx.x == gridDim.x - 1) return rotate_queries(in);
  Product product(in);
  int column = threadIdx.x % kQuads * 4, stride = blockDim.x / kQuads;
  int width = blockIdx.y < in.heads ? in.width : 0;
  auto stage = [&](int first, int rows) {
    for (int row = threadIdx.x / kQuads; row < rows; row += kLoads * stride) {
      float4 quads[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        int own = row + i * stride;
        quads[i] = quad_or_zeros(in.query_of(first + own), column, own < rows ? width : 0);
      }
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        int own = row + i * stride;
        if (own >= rows) break;
        store_quad(reinterpret_cast<bf16 *>(inputs[own]) + column,
                   quads[i] * in.scale_of(first + own));
      }
    }
  };
  product.run(inputs, stage, [&](int row) { return in.output_of(row); });
}

struct ExpandArguments : HeadArguments {
  const uint8_t *results;
  bf16 *output;
};

__global__ __launch_bounds__(kThreadLimit) void expand_kernel(
    const __grid_constant__ ExpandArguments in) {
  using Product = HeadProduct<kLatentLimit>;
  constexpr int kChunks = kLatentLimit / 8, kRanksAtOnce = 4;
  __shared__ Product::Inputs inputs;
  let_next_kernel_start();
  Product product(in);
  ptrdiff_t result_bytes = latent_result_bytes(in.latent_size, sizeof(bf16));
  int chunk = threadIdx.x % kChunks;
  bool real = 8 * chunk < in.latent_size;
  auto stage = [&](int first, int rows) {
    for (int row = threadIdx.x / kChunks; row < rows; row += blockDim.x / kChunks) {
      const uint8_t *result =
          in.results + ((first + row) * in.head_places + blockIdx.y) * result_bytes;
      if (in.ranks == 1) {
        copy_async(&inputs[row][chunk], result + chunk * sizeof(uint4), real);
        continue;
      }
      MergedChunk merged;
      merged.add<kRanksAtOnce>(result, in.rows * in.head_places * result_bytes, real ? in.ranks : 0,
                               in.latent_size, chunk);
      inputs[row][chunk] = merged.mean();
    }
    close_copy_group();
    await_copy_groups<0>();
  };
  product.run(inputs, stage, [&](int row) {
    return in.output + (ptrdiff_t{row} * in.heads + blockIdx.y) * in.height;
  });
}

HeadArguments head_arguments(Planner &planner, const latent_layer &layer, const matrix &source,
                             int height) {
  const Packed &weights = source.placed->segments[0].weights;
  if (!weights.is_dense() || source.placed->segments.size() > 1) {
    planner.note(failure(STATUS_INTERNAL, "%s must be dense", source.name));
  }
  return {latent_arguments(planner, layer),
          reinterpret_cast<const bf16 *>(weights.bytes),
          weights.padded_columns(),
          height,
          weights.columns,
          layer.spec->heads,
          layer.spec->head_places};
}

}  // namespace

void plan_latent_absorb(Planner &planner, const latent_absorb_op &op) {
  const latent_spec &spec = *op.layer.spec;
  AbsorbArguments in = {head_arguments(planner, op.layer, *op.key_up, spec.latent_size),
                        op.queries,
                        reinterpret_cast<bf16 *>(op.absorbed),
                        spec.interleaved,
                        spec.scale,
                        spec.rope.growth,
                        spec.rope.growth_period};
  LaunchShape shape = HeadProduct<kPlainLimit>::shape(planner, in, spec.head_places);
  shape.grid.x++;
  planner.launch(absorb_kernel, shape, in);
}

void plan_latent_expand(Planner &planner, const latent_expand_op &op) {
  const latent_spec &spec = *op.layer.spec;
  ExpandArguments in = {head_arguments(planner, op.layer, *op.value_up, spec.value_size),
                        static_cast<const uint8_t *>(op.results),
                        reinterpret_cast<bf16 *>(op.output)};
  planner.launch(expand_kernel, HeadProduct<kLatentLimit>::shape(planner, in, spec.heads), in);
}
