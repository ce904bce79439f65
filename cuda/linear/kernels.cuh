// The kernels of each encoding. codecs/ compiles them, a file for each kind of code, so that they
// build side by side.
#pragma once

#include "cuda/linear/lookup.cuh"
#include "cuda/linear/stream.cuh"
#include "cuda/linear/tiled.cuh"

struct Kernels {
  void (*few)(ProductArguments);
  void (*few_paired)(ProductArguments);
  void (*some)(ProductArguments);
  void (*tiled)(ProductArguments);
  void (*lookup)(LookupArguments);
};

template <class Codec>
const Kernels *kernels_of() {
  static const Kernels kernels = {stream_kernel<Codec, 1, kFewInputs / 8>,
                                  stream_kernel<Codec, kTileMultiple, kFewInputs / 8>,
                                  stream_kernel<Codec, kTileMultiple, kSomeInputs / 8>,
                                  tiled_kernel<Codec>, lookup_kernel<Codec>};
  return &kernels;
}

// Each is NULL for an encoding that it lacks.
const Kernels *dense_kernels(const encoding &scheme);
const Kernels *e2m1_kernels(const encoding &scheme);
template <int kExponentBits>
const Kernels *float8_kernels(const encoding &scheme);
template <int kBits>
const Kernels *integer_kernels(const encoding &scheme);
