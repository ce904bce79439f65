// The exponential and its kin in each lane, to a few units in the last place.
#pragma once

#include <math.h>

#include "cpu/kernels/lanes.h"

// e^x = power * (1 + rest * series), where `power` is a power of 2.
typedef struct {
  floats power, rest, series;
} exponential_parts;

// For x <= 0. `power` is 0 where it would be subnormal.
INLINE exponential_parts split_exponential(floats x) {
  integers vanishes = x < -87.0F;
  x = choose(vanishes, splat(0), x);
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  floats rounded = multiply_add(x, splat((float)M_LOG2E), splat(0x1.8p23F));
  floats whole = rounded - 0x1.8p23F;
  floats rest = multiply_add(whole, splat(-0x1.62e4p-1F), x);  // ln 2, in two parts
  rest = multiply_add(whole, splat(-0x1.7f7d1cp-20F), rest);
  const float taylor[] = {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1};
  floats series = splat(1 / 5040.0F);
  UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, rest, splat(taylor[i]));
  floats power = (floats)(((words)rounded + 127) << 23);
  return (exponential_parts){choose(vanishes, splat(0), power), rest, series};
}

// For x <= 0.
INLINE floats exponential(floats x) {
  exponential_parts e = split_exponential(x);
  return multiply_add(e.series, e.rest, splat(1)) * e.power;
}

// From e^(-2|x|) - 1, taken so that nothing cancels near 0.
INLINE floats hyperbolic_tangent(floats x) {
  words sign = (words)x & 0x80000000U;
  exponential_parts e = split_exponential(-2 * (floats)((words)x ^ sign));
  floats less_one = multiply_add(e.series * e.rest, e.power, e.power - 1);
  return (floats)((words)((0 - less_one) / (2 + less_one)) | sign);
}
