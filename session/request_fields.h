// What the layers below the sessions read from a stateless Prefill or Decode (rpc/inference.h).
#pragma once

#include "base/memory.h"
#include "rpc/inference.h"
#include "session/prompt.h"

// The fields that both have.
typedef struct {
  const Sheaf__V1__Tokens *tokens;
  byte_string cache_salt;
  int32_t priority;
  uint64_t group_id;
} common_fields;

#define COMMON_FIELDS_OF(request)                                                         \
  ((common_fields){(request)->prompt->tokens, (request)->cache_salt, (request)->priority, \
                   (request)->group_id})

static inline common_fields common_fields_of(const call *incoming) {
  const message *request = call_request(incoming);
  return call_method(incoming) == &inference_decode
             ? COMMON_FIELDS_OF((const decode_request *)request)
             : COMMON_FIELDS_OF((const prefill_request *)request);
}

typedef ARRAY(prompt_media) media_list;

static inline prompt_media media_of_image(const prompt_image *image) {
  prompt_media media = {.first = image->position,
                        .count = image->rows * image->columns,
                        .rows = image->rows,
                        .columns = image->columns};
  memcpy(&media.content, image->digest.data, sizeof media.content);
  return media;
}

// Accepts NULL, which has none.
static inline void list_media(const Sheaf__V1__Tokens *tokens, media_list *out) {
  out->count = 0;
  for (size_t i = 0; tokens && i < tokens->n_images; i++)
    ARRAY_PUSH(out, media_of_image(tokens->images[i]));
}

// Borrows from the call, and from `media`, which it fills. `weights` and `cache_type` are as in
// `scope_parts`.
static inline scoped_prompt prompt_of_call(const call *incoming, const char *weights,
                                           const char *cache_type, media_list *media) {
  common_fields asked = common_fields_of(incoming);
  scope_parts parts = {weights, cache_type, call_get_origin(incoming)->tenant,
                       asked.cache_salt.data, asked.cache_salt.len};
  list_media(asked.tokens, media);
  return (scoped_prompt){prompt_scope(&parts), asked.tokens->ids, asked.tokens->n_ids, media->items,
                         media->count};
}

// The sampling fields for which a model has defaults. They have the same names in `sampling`,
// sheaf.v1.Sampling and sheaf.v1.DescribeResponse. This calls X(name, NAME, to, from) for each.
#define EACH_SAMPLING_DEFAULT(X, to, from)            \
  X(temperature, TEMPERATURE, to, from)               \
  X(top_k, TOP_K, to, from)                           \
  X(top_p, TOP_P, to, from)                           \
  X(min_p, MIN_P, to, from)                           \
  X(repetition_penalty, REPETITION_PENALTY, to, from) \
  X(presence_penalty, PRESENCE_PENALTY, to, from)     \
  X(frequency_penalty, FREQUENCY_PENALTY, to, from)

#define COPY_FIELD(name, NAME, to, from) (to)->name = (from)->name;

// Copies those fields between any two of the three types.
#define COPY_SAMPLING(to, from)                 \
  do {                                          \
    EACH_SAMPLING_DEFAULT(COPY_FIELD, to, from) \
  } while (0)

// Copies between an `image_processor` and a sheaf.v1.ImageProcessor, either way.
#define COPY_IMAGE_PROCESSOR(to, from)       \
  do {                                       \
    (to)->sizing = (from)->sizing;           \
    (to)->patch_side = (from)->patch_side;   \
    (to)->merge_side = (from)->merge_side;   \
    (to)->min_pixels = (from)->min_pixels;   \
    (to)->max_pixels = (from)->max_pixels;   \
    (to)->placeholder = (from)->placeholder; \
    (to)->open = (from)->open;               \
    (to)->close = (from)->close;             \
  } while (0)
