// What the two products on Hopper's FP8 tensor cores share: fp8_tiled.cuh and fp8_cluster.cuh.
//
// A slot of their inputs' ring holds 128 columns, and no block splits the columns. Scales for whole
// rows and tokens apply to the finished sums. With kByGroup the tensor cores start anew at each
// slot, and its sums are scaled and added in FP32.
#pragma once

#include "cuda/linear/quantize.cuh"
#include "cuda/linear/tiled.cuh"

struct Fp8Arguments : ProductArguments {
  QuantizedInputs quantized;
  uint32_t extra_start;  // in shared memory
};

// The second warp group starts this much later and stays behind, so that each multiplies while the
// other writes.
constexpr int kLagNanoseconds = 1000;

// clang-format off
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 16)
#define NAMES_TEN(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define NAMES_256 NAMES_128 NAMES_TEN(7) NAMES_TEN(8) NAMES_TEN(9) NAMES_TEN(10) NAMES_TEN(11)   \
                  NAMES_TEN(12) ",%130,%131,%132,%133"
#define WGMMA_FP8(n)                                                                             \
  if constexpr (kInputs == n)                                                                    \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"                                          \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NAMES_##n "}, "    \
                 "{%0,%1,%2,%3}, %4, p, 1, 1;}"                                                  \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b),                      \
                   "+r"(adds), SUMS_##n(0))
// clang-format on

// Starts the product of a slot's columns of a tile with kInputs inputs.
template <int kInputs, int kOctets>
__device__ inline void start_fp8_product(float (&sums)[kOctets][4], UnitWeights &weights,
                                         const void *inputs_shared, bool anew) {
  uint64_t inputs = describe_swizzled(inputs_shared);
  pin(weights);
  begin_products();
#pragma unroll
  for (int step = 0; step < kFp8SlotColumns / kFp8StepColumns; step++) {
    uint32_t (&a)[4] = weights[step];
    uint64_t b = inputs + 2 * step;
    uint32_t adds = step > 0 || !anew;
    WGMMA_FP8(32);
    WGMMA_FP8(64);
    WGMMA_FP8(128);
    WGMMA_FP8(256);
  }
  close_products();
}

// Calls visit.operator()<kInputs>() for the narrowest product that holds `count` inputs. Each width
// costs registers: with a fourth, ptxas would make each product wait for the last (its note C7512).
template <int kMost, class Visit>
__device__ inline void with_width(int count, Visit visit) {
  if (count > kMost / 2) {
    visit.template operator()<kMost>();
  } else if (count > 32) {
    visit.template operator()<kMost / 2>();
  } else {
    visit.template operator()<32>();
  }
}

// Items are ordered in bands of a few tiles of inputs. Blocks side by side then share both inputs
// and weights in L2: at this rate memory could not bring an expert once for each tile. On an H200,
// bands of 4 or 16 cost Gemma 4 or gpt-oss 12 to 15% of a prompt's time.
struct BandedItem {
  static constexpr uint32_t kBandTiles = 8;
  uint32_t input_tile, row_block;

  __device__ BandedItem(uint32_t index, uint32_t row_blocks, uint32_t input_tiles) {
    uint32_t first_tile = index / (row_blocks * kBandTiles) * kBandTiles;
    uint32_t within = index - first_tile * row_blocks;
    uint32_t width = min(kBandTiles, input_tiles - first_tile);
    input_tile = first_tile + within % width, row_block = within / width;
  }
};

// A slot's scales lie so that each lane reads those of 16 inputs' sums in one load.
template <int kInputs>
struct SlotScales {
  float scales[kInputs / 16][4][4];

  __device__ void fetch(uint32_t input, const float *from) {
    float *to = &scales[input / 16][input % 8 / 2][input % 16 / 8 * 2 + input % 2];
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
  }

  // Adds the scaled products of the inputs from `start` on to their sums.
  template <int kSumOctets, int kOctets>
  __device__ void add_scaled(float (&sums)[kSumOctets][4], int start,
                             const float (&products)[kOctets][4], float2 row_scales) const {
#pragma unroll
    for (int first = 0; first < kOctets; first += 2) {
      float own[4];
      load_words<4>(own, scales[start / 16 + first / 2][lane_index() % 4]);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float scale = own[i / 4 * 2 + i % 2] * (i % 4 < 2 ? row_scales.x : row_scales.y);
        sums[start / 8 + first + i / 4][i % 4] += products[first + i / 4][i % 4] * scale;
      }
    }
  }
};
