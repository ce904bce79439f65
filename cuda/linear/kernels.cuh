// The kernels of each encoding. codecs/ compiles them, a file for each kind of code, so that they
// build side by side.
#pragma once

#include "cuda/linear/lookup.cuh"
#include "cuda/linear/stream.cuh"
#include "cuda/linear/tiled.cuh"

struct Kernels {
  void (*few)(ProductArguments);
  void (*some)(ProductArguments);
  void (*tiled)(ProductArguments);
  void (*lookup)(LookupArguments);
};

template <class Codec>
const Kernels *kernels_of() {
  static const Kernels kernels = {stream_kernel<Codec, 1, kFewInputs / 8>,
                                  stream_kernel<Codec, kTileMultiple, kSomeInputs / 8>,
                                  tiled_kernel<Codec>, lookup_kernel<Codec>};
  return &kernels;
}

// Each is NULL for a type of scale that it lacks.
const Kernels *dense_kernels(number_type scale);
const Kernels *e2m1_kernels(number_type scale);
template <int kExponentBits>
const Kernels *float8_kernels(number_type scale);
template <int kBits>
const Kernels *integer_kernels(number_type scale);
