// The kernels of each encoding. codecs/ compiles them, a file for each kind of code, so that they
// build side by side.
#pragma once

#include "cuda/linear/expert_block.cuh"
#include "cuda/linear/lookup.cuh"
#include "cuda/linear/medium.cuh"
#include "cuda/linear/repack.cuh"
#include "cuda/linear/stream.cuh"
#include "cuda/linear/tiled.cuh"
#include "cuda/linear/unpack.cuh"

struct Kernels {
  void (*stream)(ProductArguments);
  void (*medium)(ProductArguments);
  void (*tiled)(ProductArguments);
  void (*lookup)(LookupArguments);
  void (*expert_block)(ExpertBlockArguments);
  int deficit;

  // NULL for dense weights.
  void (*unpack)(UnpackArguments);
  void (*repack_scales)(RepackArguments);
  uint32_t (*scale_bytes)(const Packed &);

  // Published GGUF models mix Q4_K or Q5_K with Q6_K, in a matrix or in an expert. The first
  // encoding has the kernels for both, and the second has `is_second` set.
  void (*mixed_pair)(PairArguments);
  void (*mixed_expert_block)(ExpertBlockArguments);
  bool is_second;

  // Only for float codes: pairs whose second product has the same encoding, or is dense.
  void (*pair)(PairArguments);
  void (*dense_pair)(PairArguments);
};

// The kernel is slow to compile, so integers with FP32 scales, which are rare, go without it.
template <class Codec>
constexpr bool kSuitsExpertBlock =
    !Codec::kIntegers || !requires { requires !Codec::Scales::kShort; };

template <class Codec, class Second = void>
const Kernels *kernels_of() {
  static const Kernels kernels = [] {
    Kernels all = {stream_kernel<Codec>,
                   medium_kernel<Codec>,
                   tiled_kernel<Codec>,
                   lookup_kernel<Codec>,
                   nullptr,
                   Codec::kDeficit};
    if constexpr (kSuitsExpertBlock<Codec>) all.expert_block = expert_block_kernel<Codec, Codec>;
    if constexpr (!kIsDense<Codec>) {
      all.unpack = unpack_kernel<Codec>;
      all.repack_scales = repack_scales_kernel<typename Codec::Scales>;
      all.scale_bytes = Codec::Scales::bytes;
    }
    if constexpr (!Codec::kIntegers) {
      all.pair = pair_kernel<Codec, Codec>;
      all.dense_pair = pair_kernel<Codec, DenseCodec>;
    }
    all.is_second = std::is_same_v<Codec, Second>;
    if constexpr (!std::is_void_v<Second> && !std::is_same_v<Codec, Second>) {
      all.mixed_pair = pair_kernel<Codec, Second>;
      all.mixed_expert_block = expert_block_kernel<Codec, Second>;
    }
    return all;
  }();
  return &kernels;
}

// Each is NULL for an encoding that it lacks.
const Kernels *dense_kernels(const encoding &scheme);
const Kernels *e2m1_kernels(const encoding &scheme);
template <int kExponentBits>
const Kernels *float8_kernels(const encoding &scheme);
template <int kBits>
const Kernels *integer_kernels(const encoding &scheme);
