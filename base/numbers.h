// Small arithmetic that every layer needs. Arguments may be evaluated twice.
#pragma once

#include <sys/param.h>  // MIN and MAX

#define DIVIDE_UP(value, divisor) (((value) + (divisor) - 1) / (divisor))
#define ROUND_UP(value, multiple) (DIVIDE_UP(value, multiple) * (multiple))

// For qsort, in ascending order.
static inline int compare_doubles(const void *a, const void *b) {
  double first = *(const double *)a, second = *(const double *)b;
  return (first > second) - (first < second);
}
