// Runs single operations on any backend, and moves their data to the device and back.
#pragma once

#include "model/backend.h"
#include "tests/support/check.h"

// Queues one operation, with the working memory that it needs.
static inline void run_op(backend *device, any_op op) {
  assert_ok(device->reserve(device, &op, 1));
  device->run(device, &op, 1, NO_GRAPH);
}

static inline void finish_queued(backend *device) {
  assert_ok(backend_finish(device));
}

// Returns a copy of host memory on the device.
static inline void *copy_in(backend *device, const void *from, size_t size_bytes) {
  void *memory;
  assert_ok(device->allocate(device, size_bytes, &memory));
  device->upload(device, memory, from, size_bytes);
  return memory;
}

// Copies device memory to the host, once all that is queued has run.
static inline void copy_out(backend *device, void *to, const void *from, size_t size_bytes) {
  device->download(device, to, from, size_bytes);
  finish_queued(device);
}
