// Which kernel multiplies what, and how. Plain arithmetic on shapes: nothing is timed, and no GPU
// is needed.
//
// In a decode step most products last a few microseconds, too few to get memory up to speed. So two
// share the card: a primary kernel has one block on each multiprocessor, and leaves room there for
// a secondary kernel, the kernel after it, which fetches its own weights meanwhile.
#pragma once

#include "cuda/linear/kernels.cuh"
#include "cuda/plan/planner.cuh"

constexpr int kMediumGroupLimit = kMediumWarpLimit / kGroupWarps - 1;  // that multiply

// Rows that one kernel multiplies: consecutive parts with one encoding and one column order.
struct Segment {
  Packed weights;
  const Kernels *kernels;
  int first_row;
  int first_part;
  int end_part;
};

// Only a gated matrix of one segment has its rows paired. With two, a kernel of its own gates.
struct placed_matrix {
  std::vector<Segment> segments;
};

// The shapes of a matrix's segments, as yet without memory.
MUST_USE status plan_segments(const matrix &source, placed_matrix *out);

// The output fields of a product that writes the operation's output itself.
ProductArguments output_side(const linear_op &op, const Segment &segment);

// The TMA descriptor for `WeightSource::dense_map`. It is empty unless the weights are dense and
// the card is Hopper.
CUtensorMap describe_dense(Planner &planner, const Packed &weights);

// A product's inputs. For a bank, the routes are cut into at most `route_tiles` tiles, each of up
// to `route_tile_size` inputs of one expert.
struct Workload {
  int tokens;
  int route_tiles = 0;  // 0: no routes
  int route_tile_size = 0;
  int likely_tiles = 0;  // that the routes will fill; if fewer, blocks spread over those filled
  int primary_spare_bytes = 0;  // that the kernel before leaves for a secondary kernel
  int secondary_bytes = 0;      // that the product before holds, if it is a secondary kernel
  bool starts_late = false;     // its inputs are there by the time that it can fetch weights
  bool unpacks = false;         // cuBLASLt may take quantized weights too (library_product.cu)
};

Workload routed_workload(const Card &card, int tokens, const routing_spec &routing);
Workload workload_of(const Card &card, const linear_op &op);

// How many of a rank's experts are chosen, if all are equally likely.
double likely_experts(int tokens, const routing_spec &routing);

// The size of a ring's slot that holds a stage of so many tiles.
uint32_t slot_bytes(const Packed &weights, int tiles);

// The kernels are in stream.cuh, medium.cuh, tiled.cuh and library_product.cu. A *pair* is the
// stream kernel on two products in one launch.
enum class Method { kStream, kPair, kMedium, kTiled, kBlas };

struct ProductPlan {
  Method method;
  LaunchShape shape;
  ProductLayout layout;
  int spare_bytes;      // for a secondary kernel
  int secondary_bytes;  // if it is one
};

// How many ways the tiled kernel's blocks split the columns of all of a matrix's segments. Above 1,
// each leaves its own sums for another kernel to add.
constexpr int kSplitKLimit = 8;
int plan_k_splits(const Card &card, const placed_matrix &weights, Workload work);

// The most sums that such a product leaves.
size_t split_k_sums_limit(const Card &card);

// The most partial results that the medium kernel's blocks leave for each other.
size_t medium_partials_limit(const Card &card);

// For each segment.
std::vector<ProductPlan> plan_product(const Card &card, const placed_matrix &weights, Workload work,
                                      int k_splits);

// The kernel for a pair of these encodings, or NULL.
inline auto pair_kernel_for(const Segment &first, const Segment &second) {
  return second.kernels->is_second         ? first.kernels->mixed_pair
         : second.weights.is_dense()       ? first.kernels->dense_pair
         : second.kernels == first.kernels ? first.kernels->pair
                                           : nullptr;
}

struct Product {
  const Packed &weights;
  Workload work;

  // The bytes of weights that it is likely to read.
  double bytes() const {
    return double(weights.tile_bytes) * weights.tiles * MAX(work.likely_tiles, 1);
  }
};

// Plans a pair. Each product takes its bytes' share of the multiprocessors. Empty if either has too
// little shared memory.
std::vector<ProductPlan> plan_pair(const Card &card, const Product &first, const Product &second);

// The one with more bytes, and then the other.
std::pair<const linear_op *, const linear_op *> order_pair(const Card &card, const linear_op &one,
                                                           const linear_op &other);

// For Method::kBlas. `in` has its weights, input and output set. With `rounds` the output is BF16.
void plan_library_product(Planner &planner, const linear_op &op, const Segment &segment,
                          const ProductArguments &in, bool rounds);

// The stream kernel for a few listed rows. It adds in the same order as for the whole matrix, and
// so gives the same bits.
ProductPlan plan_listed(const Card &card, const Packed &weights, int tokens);

// What a product's kernels can do about dependent launch (plan/schedule.cuh).
struct ProductAbilities {
  bool skip_wait = false;
  bool trigger_late = false;
  bool always_late = false;
};
ProductAbilities product_abilities(const Card &card, const linear_op &op);

// Whether add_norm_route.cu takes a router's product into the add-norm before it.
bool fuses_router(const Card &card, const placed_matrix &scores, int tokens);
