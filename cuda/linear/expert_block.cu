// Plans the launch of expert_block.cuh.
#include <stdio.h>

#include <algorithm>

#include "cuda/linear/product_plan.cuh"

namespace {

constexpr int kLeastSlots = 4;

int per_sm() {
  return knob("PER", 2);
}
int warps() {
  return knob("WARPS", 8);
}
int memory_bytes() {
  return ROUND_UP(int(sizeof(ExpertBlockMemory)) - (16 - warps()) * 512, 128);
}
int block_room_bytes(const Card &card) {
  return (knob("ROOM", 227 / per_sm()) << 10) - memory_bytes();
}

const Segment &segment_of(const linear_op &op) {
  return op.matrix->placed->segments[0];
}

// Whether the kernel can take a product, whatever its encoding.
bool suits(const Card &card, const linear_op &op) {
  const Packed &weights = segment_of(op).weights;
  int ring_bytes = block_room_bytes(card) - DenseCodec::kRowBytes -
                   MIN(op.rows, kStreamInputs) * int(stream_input_bytes(weights));
  return op.matrix->placed->segments.size() == 1 && !weights.order && !op.adds && !op.rounds &&
         weights.rows % 2 == 0 && ring_bytes >= kLeastSlots * int(slot_bytes(weights, 1));
}

bool is_mlp(const Card &card, const linear_op &gate_up, const linear_op &down) {
  return gate_up.matrix->gate.kind != GATE_NONE && down.matrix->gate.kind == GATE_NONE &&
         down.input == gate_up.output && down.rows == gate_up.rows &&
         down.routes.routing == gate_up.routes.routing && suits(card, gate_up) && suits(card, down);
}

auto kernel_for(const linear_op &gate_up, const linear_op &down) {
  const Kernels *first = segment_of(gate_up).kernels, *second = segment_of(down).kernels;
  return first == second     ? first->expert_block
         : second->is_second ? first->mixed_expert_block
                             : nullptr;
}

ProductArguments describe(Planner &planner, const linear_op &op, bool early) {
  ProductArguments in = {};
  in.weights = segment_of(op).weights;
  in.dense_map = describe_dense(planner, in.weights);
  in.rings = {.slot_bytes = slot_bytes(in.weights, 1),
              .read_once = op.routes.routing || op.rows <= kStreamInputs};
  in.warps = warps();
  in.input_bytes = stream_input_bytes(in.weights);
  in.early_bytes = early ? 0 : in.rings.slot_bytes;
  in.input = reinterpret_cast<const bf16 *>(op.input);
  in.input_count = op.rows;
  in.gate = op.matrix->gate;
  bool gated = in.gate.kind != GATE_NONE;
  in.inputs_per_route = gated ? 1.0F / linear_fan_out(&op) : 1;
  in.output = op.output;
  in.output_width = op.matrix->rows >> gated;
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

// The shared expert's blocks, by its share of the bytes. BF16 needs no widening, so fewer blocks
// keep up with it.
int count_shared_blocks(const ExpertBlockArguments &in, const route_op &routes, int blocks) {
  int input_tiles = DIVIDE_UP(routes.rows, kStreamInputs);
  double shared = pair_bytes(in.shared) * input_tiles;
  if (in.shared[kGateUp].weights.is_dense() && !in.banks[kGateUp].weights.is_dense())
    shared *= knob("DENSE", 70) / 100.0;
  double routed = pair_bytes(in.banks) * likely_experts(routes.rows, *routes.routing);
  return std::clamp<int>(lround(blocks * shared / (shared + routed)), input_tiles,
                         MAX(input_tiles, blocks - DIVIDE_UP(in.routes, 2)));
}

}  // namespace

bool fuses_experts(const Card &card, const linear_op &gate_up, const linear_op &down) {
  const routing_spec *routing = gate_up.routes.routing;
  if (!card.hopper || !routing || gate_up.rows < knob("FMIN", 2)) return false;
  if (segment_of(gate_up).weights.scheme.code_bits < knob("FBITS", 0)) return false;
  int routes = gate_up.rows * routing->top_k;
  return routes <= MIN(knob("FMAX", kExpertBlockRoutes), 2 * card.multiprocessors) &&
         routes <= 4 * routing->experts && routing->experts <= kExpertBlockExperts &&
         is_mlp(card, gate_up, down) && kernel_for(gate_up, down);
}

bool fuses_shared_expert(const Card &card, const ExpertBlock &block) {
  auto [gate_up, down] = block.shared;
  if (gate_up->routes.routing || gate_up->rows != block.banks[0]->rows ||
      !is_mlp(card, *gate_up, *down) || gate_up->rows > knob("SMAX", 32)) {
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
                             .several_cost = knob("COST", 130) / 100.0F,
                             .ring_limit = uint32_t(knob("RING", 40) << 10),
                             .room_bytes = uint32_t(block_room_bytes(planner))};
  for (int i = 0; i < kProjections; i++) {
    in.banks[i] = describe(planner, *block.banks[i], knob("EARLY", 0) >> i & 1);
    if (block.shared[i])
      in.shared[i] = describe(planner, *block.shared[i], knob("EARLY", 0) >> i & 1);
  }
  int blocks = per_sm() * planner.multiprocessors;
  if (int id = knob("STAMP", 0); id && planner.resources.blas) {
    static uint64_t *all = [] {
      cudaMalloc(&all, 64 * 264 * 64);
      atexit([] {
        static uint64_t h[64 * 264 * 8];
        cudaMemcpy(h, all, sizeof h, cudaMemcpyDefault);
        FILE *f = fopen(getenv("STAMPS"), "w");
        for (int i = 0; i < 64 * 264 * 8; i++)
          if (h[i / 8 * 8]) {
            if (i % 8 == 0) fprintf(f, "\n%d %d", i / 8 / 264, i / 8 % 264);
            fprintf(f, " %lu", h[i]);
          }
        fclose(f);
      });
      return all;
    }();
    in.stamps = all + id * 264 * 8;
  }
  if (knob("FENCE", 0)) planner.overlap.fenced = true;
  if (block.shared[0]) in.shared_blocks = count_shared_blocks(in, routes, blocks);
  planner
      .launch(kernel_for(*block.banks[0], *block.banks[1]),
              {dim3(blocks), warps() * kWarp, int(in.room_bytes) + memory_bytes()}, in)
      .is_product = true;
}
