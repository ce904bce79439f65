// Random numbers from the kernel, for ids and seeds that nobody can guess.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>

static inline uint64_t secret_bits(void) {
  uint64_t bits;
  if (getentropy(&bits, sizeof bits) != 0) abort();
  return bits;
}
