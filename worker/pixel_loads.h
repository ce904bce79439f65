// Hands the scheduler's requests for pixels to the image loader, and brings the results back to the
// engine's thread.
#pragma once

#include "worker/image_loader.h"
#include "worker/job.h"

typedef struct pixel_loads pixel_loads;

// `on_end` is called on a loader's thread, once a load can be taken.
pixel_loads *pixel_loads_create(const image_processor *processor, void (*on_end)(void *context),
                                void *context);

// Once every load has been taken. Accepts NULL.
void pixel_loads_destroy(pixel_loads *self);

// Starts the loads that the scheduler has asked for, and counts each in its job's `loading_images`.
void pixel_loads_start(pixel_loads *self, scheduler *asker);

// Gives the scheduler the pixels of one load that has ended. Returns its job, or NULL if none has
// ended.
job *pixel_loads_take(pixel_loads *self, scheduler *asker, status *result);
