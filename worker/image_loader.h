// Decodes and resizes the images of the engine's calls, on threads that tenants share fairly.
//
// An agent sends all its screenshots again with each turn, so the engine asks only for those that
// neither the prefix cache nor the cache of encoded images covers.
#pragma once

#include "image/pixels.h"
#include "image/processor.h"
#include "rpc/inference.h"

typedef struct image_loader image_loader;

image_loader *image_loader_create(const image_processor *processor);

// Once every load has ended. Accepts NULL.
void image_loader_destroy(image_loader *self);

// Runs on one of the loader's threads, and must free the pixels, which are laid out as in
// `rgb_image`. After a failure they are NULL, and `result` names the image and should end its call.
typedef void image_loaded(void *context, const status *result, uint8_t *pixels);

// From any thread, without blocking. `index` counts the media of the call's prompt
// (session/request_fields.h). The call must not finish before `done`, which comes soon after a
// cancellation.
void image_loader_load(image_loader *self, const call *incoming, int index, image_loaded *done,
                       void *context);
