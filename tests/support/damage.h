// Seeded damage to a file's bytes, for fuzzing its reader.
#pragma once

#include <ctype.h>

#include "base/numbers.h"
#include "tests/support/check.h"

// Numbers that sit on the edges of limits and of types.
static inline uint64_t awkward_number(uint64_t *seed) {
  uint64_t power = UINT64_C(1) << random_below(seed, random_below(seed, 2) ? 10 : 64);
  return random_below(seed, 2) ? (uint64_t)random_below(seed, 42) : power - random_below(seed, 2);
}

// Keeps the length, so that a change of one number or name leaves the rest readable.
static inline void mutate(uint8_t *bytes, int size, uint64_t *seed) {
  int at = random_below(seed, size);
  int other = random_below(seed, size);
  int kind = random_below(seed, 8);
  if (kind == 0) {
    bytes[at] ^= 1 << random_below(seed, 8);
  } else if (kind == 1) {
    memmove(bytes + at, bytes + other, 1 + random_below(seed, MIN(24, size - MAX(at, other))));
  } else if (kind < 5) {
    while (at + 1 < size && !isdigit(bytes[at]) && !iscntrl(bytes[at])) at++;
    int digit = random_below(seed, 12);
    bytes[at] = isdigit(bytes[at]) ? (uint8_t)"0123456789-e"[digit] : (uint8_t)awkward_number(seed);
  } else if (kind < 7) {
    uint64_t number = awkward_number(seed);
    memcpy(bytes + at, &number, MIN(kind == 5 ? 4 : 8, size - at));
  } else {
    bytes[at] = 'a' + random_below(seed, 26);
  }
}
