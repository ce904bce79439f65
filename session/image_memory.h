// Limits the memory of the image files in running calls. It lives on the loop.
//
// Once it is full, it still takes a call from a tenant that holds less than an equal share, as
// session/queue_shares.h does. A zeroed one is empty.
#pragma once

#include "session/images.h"
#include "session/tally.h"

typedef struct {
  size_t total_bytes;
  tally tenant_bytes;
  map calls_by_file;  // by address, as the choices of a request share their files
} image_memory;

// Refuses with RESOURCE_EXHAUSTED. `images` may be NULL, and otherwise must outlive the charge.
MUST_USE status image_memory_charge(image_memory *self, size_t limit_bytes, const char *tenant,
                                    const session_images *images);

void image_memory_release(image_memory *self, const char *tenant, const session_images *images);

// Once every charge is released.
void image_memory_deinit(image_memory *self);
