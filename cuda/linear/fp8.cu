#include "cuda/linear/fp8.cuh"

#include <algorithm>

#include "cuda/gpu.cuh"
#include "cuda/linear/blas.cuh"
#include "cuda/linear/fp8_cluster.cuh"
#include "cuda/linear/fp8_tiled.cuh"

namespace {

// In smaller steps reading the weights is most of the cost, and quantizing is one more kernel.
constexpr int kLeastTokens = 256;
constexpr int kLeastMeanRoutes = 32;

constexpr int kQuantizeWarps = 8;  // of a block, unless one input needs more

using ShortScaled = ScaledCodec<Float8<4>, PlainScales<__half, false>>;

struct Fp8Kernels {
  void (*quantize)(QuantizeArguments);
  void (*tiled)(Fp8Arguments);
  int table_bytes;
  int slot_scale_bytes;  // in the tiled kernel
  void (*cluster)(Fp8ClusterArguments);
};

template <class Codec, bool kByGroup>
Fp8Kernels e4m3_kernels() {
  return {quantize_kernel<E4m3Order>, fp8_tiled_kernel<E4m3Weights<Codec>, kByGroup>, 0,
          kByGroup * tiled_inputs(true) * int(sizeof(float)),
          fp8_cluster_kernel<E4m3Weights<Codec>, kByGroup>};
}

// The codecs are those that codecs/ chooses for these encodings.
Fp8Kernels find_kernels(const encoding &scheme, bool per_group) {
  if (scheme.code == NUMBER_E2M1) {
    return {quantize_kernel<Mxfp4Weights>, fp8_tiled_kernel<Mxfp4Weights, false>,
            Mxfp4Weights::kTableBytes, 0, fp8_cluster_kernel<Mxfp4Weights, false>};
  }
  if (!scheme.group && !per_group) return e4m3_kernels<ShortScaled, false>();
  if (scheme.scale == NUMBER_E8M0) return e4m3_kernels<ExactCodec<Float8<4>, E8m0Scales>, true>();
  if (scheme.scale != NUMBER_F32) return e4m3_kernels<ShortScaled, true>();
  return e4m3_kernels<ScaledCodec<Float8<4>, PlainScales<float, false>>, true>();
}

// A segment's parts share their inputs, so they must agree.
activation_kind activations_of(const matrix &weights, const Segment &segment) {
  activation_kind first = weights.parts[segment.first_part].activations;
  bool agree = std::all_of(weights.parts + segment.first_part, weights.parts + segment.end_part,
                           [&](const matrix_part &own) { return own.activations == first; });
  return agree ? first : ACTIVATIONS_UNQUANTIZED;
}

// Gives the kernel's extra shared memory its place, from the inputs' ring if nothing is free.
void make_room(const Card &card, const Fp8Kernels &kernels, LaunchShape &shape, Fp8Arguments &in) {
  int extra_bytes = kernels.table_bytes + kernels.slot_scale_bytes * in.input_slots;
  if (shape.shared_bytes + extra_bytes > card.shared_bytes) {
    int slot_bytes = tiled_inputs(true) * kFp8SlotColumns;
    in.input_slots--;
    in.rings.start -= slot_bytes;
    shape.shared_bytes -= slot_bytes;
  }
  in.extra_start = shape.shared_bytes;
  shape.shared_bytes += extra_bytes;
}

QuantizedInputs plan_quantize(Planner &planner, const linear_op &op, const bf16 *input,
                              const Fp8Kernels &kernels, bool per_group,
                              const int32_t *places = nullptr) {
  int columns = op.matrix->columns;
  int rows = op.rows * (linear_activates(&op) ? 1 : linear_fan_out(&op));
  uint32_t groups = DIVIDE_UP(columns, ACTIVATION_GROUP);
  int copies = places ? op.rows * linear_fan_out(&op) / rows : 1;
  size_t group_count = size_t(rows) * copies * groups;
  uint8_t *codes = planner.buffer<uint8_t>(Buffer::kReorderedInput,
                                           group_count * (ACTIVATION_GROUP + sizeof(float)));
  auto scales = reinterpret_cast<float *>(uintptr_t(codes) + group_count * ACTIVATION_GROUP);
  QuantizedInputs quantized = {codes, scales, groups};
  int row_warps = DIVIDE_UP(columns, kWarp * kFp8StepColumns);
  int block_rows = MAX(kQuantizeWarps / row_warps, 1);
  planner.launch(kernels.quantize,
                 {dim3(DIVIDE_UP(rows, block_rows)), block_rows * row_warps * kWarp},
                 {input, quantized, rows, columns, row_warps, per_group,
                  kernels.slot_scale_bytes > 0, places, copies});
  return quantized;
}

Launch &plan_cluster_product(Planner &planner, const linear_op &op, const Fp8Kernels &kernels,
                             bool per_group, const ProductArguments &product) {
  constexpr int kInputSlots = 4;  // Three cost Mixtral 6% on an H200, and five gain nothing.
  Fp8Routing lists = op.routes.routing ? fp8_routing_lists(planner, op.routes) : Fp8Routing{};
  Fp8ClusterArguments in = {
      {product, plan_quantize(planner, op, product.input, kernels, per_group, lists.places)}};
  uint64_t row_bytes = in.quantized.groups * ACTIVATION_GROUP;
  uint64_t rows = op.rows * linear_fan_out(&op);
  in.codes_map = planner.tensor_map(in.quantized.codes, {{row_bytes / sizeof(bf16), rows, 1},
                                                         {row_bytes, rows * row_bytes},
                                                         {kUnitColumns, kFp8BoxInputs, 1}});
  in.tile_size = kFp8Inputs;
  in.input_tiles = DIVIDE_UP(op.rows, kFp8Inputs);
  if (op.routes.routing) {
    in.route_tiles = lists.tiles;
    in.slots = offloaded_slots(planner, *op.routes.routing);
  }
  in.input_slots = kInputSlots;
  uint32_t slot = kShortHeadBytes + in.weights.stage_bytes();
  int extra_bytes = kernels.table_bytes + kInputSlots * 2 * kernels.slot_scale_bytes;
  in.rings.start = kInputSlots * (sizeof(Fp8Ring::Slot) + 2 * sizeof(Barrier));
  int depth = (planner.shared_bytes - in.rings.start - extra_bytes) / (kTiledWarps * slot);
  in.rings.slot_bytes = slot, in.rings.ring_bytes = depth * slot;
  in.extra_start = in.rings.start + kTiledWarps * in.rings.ring_bytes;
  return planner.launch(kernels.cluster,
                        {.grid = dim3(planner.multiprocessors / kFp8Cluster * kFp8Cluster),
                         .threads = kTiledThreads,
                         .shared_bytes = int(in.extra_start) + extra_bytes,
                         .cluster = kFp8Cluster},
                        in);
}

__global__ __launch_bounds__(kUnpackWarps *kWarp) void unpack_e4m3_kernel(
    const __grid_constant__ UnpackArguments in) {
  unpack_stage<ShortScaled, kUnitSteps>(in, [](const ShortScaled &codec, int half, int i) {
    return codec.codes.words[4 * half + i];
  });
}

}  // namespace

bool cuda_multiplies_fp8(backend *device) {
  return static_cast<Gpu *>(device)->card.hopper;
}

// On an H200 fp8_cluster.cuh gains 14% with 1,024 inputs for each expert and 23% with 2,048. With
// 256 it loses 12%, as its tiles are ragged and it copies each input for each of its experts.
bool takes_clusters(int tokens, const routing_spec *routing) {
  constexpr int kLeastInputs = 1024;
  return routing ? tokens * routing->top_k >= kLeastInputs * routing->experts
                 : tokens >= kLeastInputs;
}

bool multiplies_in_fp8(const Card &card, const matrix &weights, const Segment &segment,
                       const ProductPlan &plan, int tokens, const routing_spec *routing) {
  bool is_large = routing ? tokens * routing->top_k >= kLeastMeanRoutes * routing->experts
                          : tokens >= kLeastTokens;
  bool fills_card = plan.method == Method::kTiled && plan.layout.splits == 1;
  return card.hopper && is_large && fills_card && weights.columns <= kQuantizeColumnLimit &&
         activations_of(weights, segment) != ACTIVATIONS_UNQUANTIZED;
}

Launch &plan_fp8_product(Planner &planner, const linear_op &op, const Segment &segment,
                         LaunchShape shape, const ProductArguments &product) {
  bool per_group = activations_of(*op.matrix, segment) == ACTIVATIONS_FP8_PER_GROUP;
  Fp8Kernels kernels = find_kernels(segment.weights.scheme, per_group);
  if (takes_clusters(op.rows, op.routes.routing))
    return plan_cluster_product(planner, op, kernels, per_group, product);
  Fp8Arguments in = {product, plan_quantize(planner, op, product.input, kernels, per_group)};
  make_room(planner, kernels, shape, in);
  return planner.launch(kernels.tiled, shape, in);
}

// With FP8 inputs cuBLASLt takes no FP32 bias, and wants rows of sums in whole 16 bytes.
bool library_multiplies_fp8(const matrix &weights, const Segment &segment) {
  const Packed &own = segment.weights;
  return activations_of(weights, segment) == ACTIVATIONS_FP8_PER_TOKEN &&
         own.scheme.code == NUMBER_E4M3 && !own.scheme.group && !weights.bias &&
         (weights.rows | own.rows | segment.first_row) % 16 == 0 &&
         own.columns <= kQuantizeColumnLimit;
}

// Weights that the kernels dequantize exactly are not unpacked, which would round them with their
// row's scale.
bool may_unpack(const Card &card, const matrix &weights) {
  return std::ranges::all_of(weights.placed->segments, [&](const Segment &own) {
    if (card.hopper && activations_of(weights, own) != ACTIVATIONS_UNQUANTIZED)
      return library_multiplies_fp8(weights, own);
    return own.weights.scheme.scale != NUMBER_NONE && own.weights.scheme.scale != NUMBER_E4M3;
  });
}

void plan_library_fp8_inputs(Planner &planner, const linear_op &op, BlasProduct &product) {
  QuantizedInputs quantized = plan_quantize(planner, op, static_cast<const bf16 *>(product.input),
                                            e4m3_kernels<ShortScaled, false>(), false);
  product.fp8 = true;
  product.columns = product.weights_width;  // Both sides are padded with zeros.
  product.input = quantized.codes;
  product.input_width = quantized.groups * ACTIVATION_GROUP;
  product.input_scales = quantized.scales;
}

void (*e4m3_unpack_kernel())(UnpackArguments) {
  return unpack_e4m3_kernel;
}
