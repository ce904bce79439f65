// cmocka, with assertions on a status and a seeded source of random numbers.
#pragma once

#include <cmocka.h>
#include <stdint.h>
#include <string.h>

#include "base/status.h"

// Declares a test that needs no state.
#define TEST(name) static void name(void **state __attribute__((unused)))

// Fails unless `call` gives `expected` with a message that holds `words`.
#define assert_status(call, expected, words)                                             \
  do {                                                                                   \
    status checked = (call);                                                             \
    if (checked.code != (expected) || !strstr(checked.message, words)) {                 \
      fail_msg("expected %s with \"%s\", got %s: %s", status_code_name(expected), words, \
               status_code_name(checked.code), checked.message);                         \
    }                                                                                    \
  } while (0)

#define assert_ok(call) assert_status(call, STATUS_OK, "")

// The next 64 bits of the sequence that `seed` stands at (SplitMix64).
uint64_t random_bits(uint64_t *seed);

// Uniform in [0, limit).
static inline int random_below(uint64_t *seed, int limit) {
  return (int)(random_bits(seed) % (uint64_t)limit);
}

// Uniform in [-1, 1).
static inline float random_float(uint64_t *seed) {
  return (float)(random_bits(seed) >> 40) * 0x1p-23F - 1;
}
