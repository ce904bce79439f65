// Plans the launch of expert_block.cuh.
#include <algorithm>

#include "cuda/linear/product_plan.cuh"

namespace {

constexpr int kLeastSlots = 4;

// With 64, GLM-4.7-Flash would lose 3% on an H200. A shared expert's weights are read again for
// each 8 tokens.
constexpr int kTokenLimit = 32;

constexpr int kMemoryBytes = ROUND_UP(int(sizeof(ExpertBlockMemory)), 128);

// On an H200, one block of 32 warps is slower than separate kernels, and two of 16 gain nothing.
constexpr int kBlocksPerMultiprocessor = 2;

// A block's inputs and rings.
int block_room_bytes(const Card &card) {
  return card.shared_bytes / kBlocksPerMultiprocessor / 1024 * 1024 - kMemoryBytes;
}

const Segment &segment_of(const linear_op &op) {
  return op.matrix->placed->segments[0];
}

// Whether the kernel can take a product, whatever its encoding.
bool suits(const Card &card, const linear_op &op) {
  const Packed &weights = segment_of(op).weights;
  int ring_bytes = block_room_bytes(card) - kLineBytes -
                   MIN(op.rows, kStreamInputs) * int(stream_input_bytes(weights));
  return op.matrix->placed->segments.size() == 1 && !weights.order && !op.adds && !op.rounds &&
         weights.rows % 2 == 0 && ring_bytes >= kLeastSlots * int(slot_bytes(weights, 1));
}

bool is_mlp(const Card &card, const linear_op &gate_up, const linear_op &down) {
  return linear_activates(&gate_up) && !linear_activates(&down) && down.input == gate_up.output &&
         down.rows == gate_up.rows && down.routes.routing == gate_up.routes.routing &&
         suits(card, gate_up) && suits(card, down);
}

auto kernel_for(const linear_op &gate_up, const linear_op &down) {
  const Kernels *first = segment_of(gate_up).kernels, *second = segment_of(down).kernels;
  return first == second     ? first->expert_block
         : second->is_second ? first->mixed_expert_block
                             : nullptr;
}

ProductArguments describe(Planner &planner, const linear_op &op) {
  ProductArguments in = output_side(op, segment_of(op));
  in.weights = segment_of(op).weights;
  in.dense_map = describe_dense(planner, in.weights);
  in.rings = {.slot_bytes = slot_bytes(in.weights, 1),
              .read_once = op.routes.routing || op.rows <= kStreamInputs};
  in.warps = kExpertBlockWarps;
  in.input_bytes = stream_input_bytes(in.weights);
  in.early_bytes = in.rings.slot_bytes;
  in.input = reinterpret_cast<const bf16 *>(op.input);
  in.input_count = op.rows;
  in.inputs_per_route = linear_activates(&op) ? 1.0F / linear_fan_out(&op) : 1;
  return in;
}

// The bytes of one matrix of each product.
double pair_bytes(const ProductArguments (&products)[kProjections]) {
  double size_bytes = 0;
  for (const ProductArguments &own : products) {
    size_bytes += double(own.weights.tiles) * own.weights.tile_bytes;
  }
  return size_bytes;
}

// How many blocks the shared expert gets, by its share of the bytes. BF16 needs no dequantizing, so
// its bytes count for less, but 0.5 in place of 0.7 costs Gemma 4 2% on an H200.
int count_shared_blocks(const ExpertBlockArguments &in, const route_op &routes, int blocks) {
  int input_tiles = DIVIDE_UP(routes.rows, kStreamInputs);
  double shared = pair_bytes(in.shared) * input_tiles;
  if (in.shared[kGateUp].weights.is_dense() && !in.banks[kGateUp].weights.is_dense()) shared *= 0.7;
  double routed = pair_bytes(in.banks) * likely_experts(routes.rows, *routes.routing);
  return std::clamp<int>(lround(blocks * shared / (shared + routed)), input_tiles,
                         MAX(input_tiles, blocks - DIVIDE_UP(in.routes, 2)));
}

}  // namespace

bool fuses_experts(const Card &card, const linear_op &gate_up, const linear_op &down) {
  const routing_spec *routing = gate_up.routes.routing;
  // For one token, separate kernels overlap better: on an H200 GLM-5's share would lose 3%.
  if (!card.hopper || !routing || gate_up.rows == 1 || gate_up.rows > kTokenLimit) return false;
  int routes = gate_up.rows * routing->top_k;
  return routes <= MIN(kExpertBlockRoutes, kBlocksPerMultiprocessor * card.multiprocessors) &&
         routes <= 4 * routing->experts && routing->experts <= kExpertBlockExperts &&
         is_mlp(card, gate_up, down) && kernel_for(gate_up, down);
}

bool fuses_shared_expert(const Card &card, const ExpertBlock &block) {
  auto [gate_up, down] = block.shared;
  if (gate_up->routes.routing || gate_up->rows != block.banks[0]->rows ||
      !is_mlp(card, *gate_up, *down)) {
    return false;
  }
  for (int i = 0; i < kProjections; i++) {
    const Segment &own = segment_of(*block.shared[i]);
    if (!own.weights.is_dense() && own.kernels != segment_of(*block.banks[i]).kernels) return false;
  }
  const sigmoid_gate_op *gate = block.gate;
  return !gate || (!gate->gates && gate->input == gate_up->input && gate->values == down->input &&
                   !down->matrix->bias);
}

void plan_expert_block(Planner &planner, const ExpertBlock &block) {
  const route_op &routes = block.banks[0]->routes;
  ExpertBlockArguments in = {.chosen = routes.experts,
                             .routes = routes.rows * routes.routing->top_k,
                             .experts = routes.routing->experts,
                             .slots = offloaded_slots(planner, *routes.routing),
                             .arrivals = routing_lists(planner, routes).arrivals,
                             .gate_weights = block.gate ? block.gate->weights->placed : nullptr,
                             .room_bytes = uint32_t(block_room_bytes(planner))};
  for (int i = 0; i < kProjections; i++) {
    in.banks[i] = describe(planner, *block.banks[i]);
    if (block.shared[i]) in.shared[i] = describe(planner, *block.shared[i]);
  }
  int blocks = kBlocksPerMultiprocessor * planner.multiprocessors;
  if (block.shared[0]) in.shared_blocks = count_shared_blocks(in, routes, blocks);
  planner
      .launch(kernel_for(*block.banks[0], *block.banks[1]),
              {dim3(blocks), kExpertBlockWarps * kWarp, int(in.room_bytes) + kMemoryBytes}, in)
      .is_product = true;
}
