#include "worker/image_loader.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/metrics.h"
#include "base/thread_pool.h"
#include "image/file.h"
#include "session/images.h"
#include "session/request_fields.h"
#include "session/tally.h"

COUNTER(images_decoded_total, "Images decoded because no cache covered them.");
COUNTER(image_decoding_seconds_total, "The time that decoding and resizing them took.");

enum {
  QUICK_PIXELS = 2560 * 1600,  // A larger image is a slow task for the thread pool.
  // A larger image may take half a gigabyte to decode, so only a few do at once, and no two of one
  // tenant.
  LARGE_PIXELS = 16 << 20,
  LARGE_AT_ONCE = 2,
};

struct image_loader {
  image_processor processor;
  thread_pool *threads;
  pthread_mutex_t lock;
  pthread_cond_t large_has_ended;
  tally large;  // the large images being decoded, by tenant; under the lock
};

typedef struct {
  image_loader *loader;
  const call *incoming;
  int index;
  image_loaded *done;
  void *context;
  int pixel_count;  // 0 until the header is read
} image_load;

static image_file file_of(const prompt_image *image) {
  return (image_file){image->data.data, image->data.len};
}

static status measure(image_load *self, const prompt_image *image) {
  int width, height;
  TRY(image_file_measure(file_of(image), &width, &height));
  image_grid grid;
  TRY(image_grid_of(&self->loader->processor, width, height, &grid));
  self->pixel_count = width * height;
  return (uint32_t)grid.rows == image->rows && (uint32_t)grid.columns == image->columns
             ? ok()
             : IMAGE_MISFIT;
}

static status decode(const image_load *self, const prompt_image *image, rgb_image *out) {
  if (call_cancelled(self->incoming)) return failure(STATUS_CANCELLED, "cancelled");
  double start = clock_seconds();
  TRY(image_file_decode(file_of(image), out));
  int side = image_token_side(&self->loader->processor);
  rgb_image_resize(out, (int)image->columns * side, (int)image->rows * side);
  metric_add(&images_decoded_total, 1);
  metric_add(&image_decoding_seconds_total, clock_seconds() - start);
  return ok();
}

static status decode_large(const image_load *self, const prompt_image *image, rgb_image *out) {
  image_loader *loader = self->loader;
  const char *tenant = call_get_origin(self->incoming)->tenant;
  pthread_mutex_lock(&loader->lock);
  while (loader->large.by_tenant.count == LARGE_AT_ONCE || tally_get(&loader->large, tenant)) {
    pthread_cond_wait(&loader->large_has_ended, &loader->lock);
  }
  tally_add(&loader->large, tenant, 1);
  pthread_mutex_unlock(&loader->lock);
  status result = decode(self, image, out);
  pthread_mutex_lock(&loader->lock);
  tally_add(&loader->large, tenant, -1);
  pthread_cond_broadcast(&loader->large_has_ended);
  pthread_mutex_unlock(&loader->lock);
  return result;
}

static void post(image_load *self, task_kind kind);

static void run_load(void *context) {
  image_load *self = context;
  const prompt_image *image = common_fields_of(self->incoming).tokens->images[self->index];
  bool was_measured = self->pixel_count;
  status result = was_measured ? ok() : measure(self, image);
  if (result.code == STATUS_OK && !was_measured && self->pixel_count > QUICK_PIXELS) {
    post(self, TASK_SLOW);
    return;
  }
  rgb_image pixels = {0};
  if (result.code == STATUS_OK) {
    result = (self->pixel_count > LARGE_PIXELS ? decode_large : decode)(self, image, &pixels);
  }
  result = with_context(result, "image %u", image->number);
  self->done(self->context, &result, pixels.bytes);
  free(self);
}

static void post(image_load *self, task_kind kind) {
  thread_pool_post(self->loader->threads, kind, call_get_origin(self->incoming)->tenant, run_load,
                   self);
}

void image_loader_load(image_loader *self, const call *incoming, int index, image_loaded *done,
                       void *context) {
  image_load *load = NEW(image_load);
  *load = (image_load){self, incoming, index, done, .context = context};
  post(load, TASK_QUICK);
}

image_loader *image_loader_create(const image_processor *processor) {
  image_loader *self = NEW(image_loader);
  self->processor = *processor;
  self->threads = thread_pool_create("images");
  pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->large_has_ended, NULL);
  return self;
}

void image_loader_destroy(image_loader *self) {
  if (!self) return;
  thread_pool_destroy(self->threads);
  tally_deinit(&self->large);
  pthread_cond_destroy(&self->large_has_ended);
  pthread_mutex_destroy(&self->lock);
  free(self);
}
