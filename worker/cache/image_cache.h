// Which image has which rows of the runner's image cache (model/step/images.h).
//
// An image's rows are consecutive. The scheduler starts a new round for each step that it plans,
// and "keeps" the images that it needs in that round. The least recently kept are evicted first,
// and never one that was kept in the present round. A step may overwrite rows that an earlier step
// under way still reads, since steps run in order.
#pragma once

#include <sys/queue.h>

#include "base/map.h"
#include "session/prompt.h"

// The scope keeps tenants apart. A key is compared as bytes, so it must have no padding.
typedef struct {
  sha256 scope;
  sha256 content;
  int32_t rows, columns;
} image_key;

typedef struct cached_image {
  image_key key;
  int first_row;
  uint8_t *pixels;    // owned, from their decoding until the image's first piece is queued
  int queued_pieces;  // of its encoding
  uint64_t kept_in;   // the last round in which it was kept
  TAILQ_ENTRY(cached_image) link;
} cached_image;

typedef struct {
  int rows;
  uint64_t round;                     // The owner advances it.
  TAILQ_HEAD(, cached_image) images;  // by their first rows
  map by_key;
} image_cache;

void image_cache_init(image_cache *self, int rows);
void image_cache_deinit(image_cache *self);

// NULL if the image is not cached.
cached_image *image_cache_find(const image_cache *self, const image_key *key);

// The same, and keeps the image for this round.
cached_image *image_cache_keep(image_cache *self, const image_key *key);

// Gives rows to a new image, and keeps it. NULL if the images kept in this round leave no room.
cached_image *image_cache_add(image_cache *self, const image_key *key);

void image_cache_remove(image_cache *self, cached_image *image);
