#include "session/image_memory.h"

#include "base/memory.h"
#include "base/metrics.h"
#include "base/numbers.h"

GAUGE(image_bytes, "The image files that calls under way hold.");

typedef struct {
  const uint8_t *data;
  int calls;
} held_file;

static held_file *find(const image_memory *self, const prompt_image *image) {
  return map_get(&self->calls_by_file, (void *)&image->data.data, sizeof image->data.data);
}

// `change` is 1 or -1.
static void count_file(image_memory *self, const char *tenant, const prompt_image *image,
                       int change) {
  held_file *file = find(self, image);
  if (!file) {
    file = duplicate(&(held_file){image->data.data, 0}, sizeof *file);
    map_put(&self->calls_by_file, (void *)&file->data, sizeof file->data, file);
  }
  file->calls += change;
  if (file->calls != (change > 0)) return;  // only the first and the last call change the total
  int size_bytes = change * (int)image->data.len;
  self->total_bytes += size_bytes;
  tally_add(&self->tenant_bytes, tenant, size_bytes);
  metric_add(&image_bytes, size_bytes);
  if (!file->calls) free(map_remove(&self->calls_by_file, (void *)&file->data, sizeof file->data));
}

status image_memory_charge(image_memory *self, size_t limit_bytes, const char *tenant,
                           const session_images *images) {
  if (!images) return ok();
  size_t before = self->total_bytes;
  for (size_t i = 0; i < images->n_images; i++) count_file(self, tenant, images->images[i], 1);
  size_t share = limit_bytes / MAX(self->tenant_bytes.by_tenant.count, 1);
  if (self->total_bytes <= MAX(limit_bytes, before) ||
      tally_get(&self->tenant_bytes, tenant) <= share)
    return ok();
  image_memory_release(self, tenant, images);
  return failure(STATUS_RESOURCE_EXHAUSTED,
                 "calls under way hold %zu MiB of images: retry in a second", before >> 20);
}

void image_memory_release(image_memory *self, const char *tenant, const session_images *images) {
  for (size_t i = 0; images && i < images->n_images; i++)
    count_file(self, tenant, images->images[i], -1);
}

void image_memory_deinit(image_memory *self) {
  tally_deinit(&self->tenant_bytes);
  map_deinit(&self->calls_by_file);
}
