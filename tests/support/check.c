#include "tests/support/check.h"

#include "model/sampling/formulas.h"

uint64_t random_bits(uint64_t *seed) {
  return scramble(*seed += 0x9e3779b97f4a7c15U);
}
