// Runs a vision tower for a runner: owns the image being encoded and the cache of encoded images,
// and records the pieces of model/step/images.h.
//
// The tower's passes borrow the step's working memory, a chunk of patches at a time. All layers
// share one array of keys and values, which is paged like a sequence's, so attention is the text
// model's. With several chunks, a layer's first piece stores the keys and values of all of them.
#pragma once

#include "model/backend.h"
#include "model/run/pass.h"
#include "model/tower/tower.h"

typedef struct image_encoder image_encoder;

// What `image_encoder_create` takes of a backend, with the tower's weights.
size_t image_encoder_bytes(const vision_tower *tower, const backend *device);

// The tower's weights must be placed. `out` needs destroying even after a failure. `capacity` gets
// all but its `chunk_patches`.
MUST_USE status image_encoder_create(const vision_tower *tower, backend *device,
                                     image_encoder **out, image_capacity *capacity);
void image_encoder_destroy(image_encoder *self);  // accepts NULL

// Chooses a chunk size that suits steps of `step_tokens`, and makes room for it: in the backend's
// workspace, and in the peak sizes of the arenas, which must not be allocated yet.
MUST_USE status image_encoder_reserve(image_encoder *self, int step_tokens, recording *shared,
                                      image_capacity *capacity);

// The rest need the arenas to have their memory.
void image_encoder_load_kernels(image_encoder *self, const recording *shared);

// `chunk_patches` is at most the capacity's, and the same for all of an image's pieces.
void image_encoder_run(image_encoder *self, const recording *shared, const step_encoding *pieces,
                       int chunk_patches);

// [cache rows][the text model's width]
const float *image_encoder_cache(const image_encoder *self);

size_t image_encoder_pixel_bytes(const image_encoder *self, const step_encoding *pieces);
