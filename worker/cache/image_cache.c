#include "worker/cache/image_cache.h"

#include "base/memory.h"
#include "base/numbers.h"

void image_cache_init(image_cache *self, int rows) {
  *self = (image_cache){.rows = rows, .round = 1};
  TAILQ_INIT(&self->images);
}

void image_cache_deinit(image_cache *self) {
  for (cached_image *each = TAILQ_FIRST(&self->images), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    image_cache_remove(self, each);
  }
  map_deinit(&self->by_key);
}

cached_image *image_cache_find(const image_cache *self, const image_key *key) {
  return map_get(&self->by_key, key, sizeof *key);
}

cached_image *image_cache_keep(image_cache *self, const image_key *key) {
  cached_image *found = image_cache_find(self, key);
  if (found) found->kept_in = self->round;
  return found;
}

void image_cache_remove(image_cache *self, cached_image *image) {
  map_remove(&self->by_key, &image->key, sizeof image->key);
  TAILQ_REMOVE(&self->images, image, link);
  free(image->pixels);
  free(image);
}

// A candidate place for a new image: at row 0, or just after another image.
typedef struct {
  int first_row;
  cached_image *next;  // the first image at or after that row, or NULL
  uint64_t kept_in;    // the latest round of the images in the way; 0 if there are none
} place;

// The place at which only the least recently kept images must be evicted.
static place find_place(const image_cache *self, int rows) {
  place best = {.kept_in = self->round};
  for (place at = {0, TAILQ_FIRST(&self->images), 0}; at.first_row + rows <= self->rows;) {
    for (const cached_image *each = at.next; each && each->first_row < at.first_row + rows;
         each = TAILQ_NEXT(each, link)) {
      at.kept_in = MAX(at.kept_in, each->kept_in);
    }
    if (at.kept_in < best.kept_in) best = at;
    if (!at.next) break;
    at = (place){at.next->first_row + at.next->key.rows * at.next->key.columns,
                 TAILQ_NEXT(at.next, link), 0};
  }
  return best;
}

cached_image *image_cache_add(image_cache *self, const image_key *key) {
  int rows = key->rows * key->columns;
  place at = find_place(self, rows);
  if (at.kept_in == self->round) return NULL;
  while (at.next && at.next->first_row < at.first_row + rows) {
    cached_image *evicted = at.next;
    at.next = TAILQ_NEXT(evicted, link);
    image_cache_remove(self, evicted);
  }
  cached_image *added = NEW(cached_image);
  *added = (cached_image){*key, at.first_row, .kept_in = self->round};
  if (at.next) {
    TAILQ_INSERT_BEFORE(at.next, added, link);
  } else {
    TAILQ_INSERT_TAIL(&self->images, added, link);
  }
  map_put(&self->by_key, &added->key, sizeof added->key, added);
  return added;
}
