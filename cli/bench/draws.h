// The seeded random numbers of a load.
#pragma once

#include <math.h>
#include <stdlib.h>

typedef struct drand48_data generator;

// From 0 to 2^31 - 1.
static inline long draw_number(generator *self) {
  long value;
  lrand48_r(self, &value);
  return value;
}

// The time from one event of a Poisson process to the next.
static inline double draw_wait_seconds(generator *self, double mean_seconds) {
  double uniform;
  drand48_r(self, &uniform);
  return -log1p(-uniform) * mean_seconds;
}
