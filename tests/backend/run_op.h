// Runs one operation on any backend, with the working memory that it needs.
#pragma once

#include "model/backend.h"
#include "tests/support/check.h"

static inline void run_op(backend *device, any_op op) {
  assert_ok(device->reserve(device, &op, 1));
  device->run(device, &op, 1, NO_GRAPH);
}
