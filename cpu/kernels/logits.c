// The passes over a row of logits that take an exponential of each.
#include <string.h>

#include "cpu/kernels/exponential.h"

typedef double doubles __attribute__((vector_size(8 * LANES)));

// The last values of a row, which do not fill a vector.
INLINE floats read_tail(const float *values, int count, float padding) {
  floats tail = splat(padding);
  memcpy(&tail, values, count * sizeof *values);
  return tail;
}

// As `finish_logit`. Clears the lanes of `finite` whose logit is not finite.
INLINE floats finish(floats sums, float scale, float cap, integers *finite) {
  floats logits = sums * scale;
  if (cap > 0) logits = cap * hyperbolic_tangent(logits / cap);
  *finite &= (sums * 0 == 0) & (logits * 0 == 0);
  return logits;
}

bool FOR_LEVEL(finish_logits)(float *sums, int count, float scale, float cap) {
  integers finite = ~(integers){0};
  for (; count >= LANES; count -= LANES, sums += LANES) {
    *(floats *)sums = finish(*(floats *)sums, scale, cap, &finite);
  }
  floats tail = finish(read_tail(sums, count, 0), scale, cap, &finite);
  memcpy(sums, &tail, count * sizeof *sums);
  for (int lane = 1; lane < LANES; lane++) finite[0] &= finite[lane];
  return finite[0];
}

double FOR_LEVEL(sum_exponentials)(const float *values, int count, float highest) {
  doubles totals = {0};
  for (; count > 0; count -= LANES, values += LANES) {
    floats some = count >= LANES ? *(const floats *)values : read_tail(values, count, -INFINITY);
    totals += __builtin_convertvector(exponential(some - highest), doubles);
  }
  for (int lane = 1; lane < LANES; lane++) totals[0] += totals[lane];
  return totals[0];
}
