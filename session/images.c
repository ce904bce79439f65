#include "session/images.h"

#include "base/memory.h"
#include "session/prompt.h"

session_images *session_images_copy(const session_images *self) {
  return self ? (session_images *)message_copy(&self->base) : NULL;
}

size_t session_images_tokens(const session_images *self) {
  return self ? protobuf_c_message_get_packed_size(&self->base) / sizeof(int32_t) : 0;
}

static uint64_t end_of(const prompt_image *image) {
  return image->position + (uint64_t)image->rows * image->columns;
}

static prompt_image *add_copy(session_images **list, const prompt_image *image) {
  if (!*list) sheaf__v1__tokens__init(*list = NEW(session_images));
  prompt_image *copy = (prompt_image *)message_copy(&image->base);
  (*list)->images = (prompt_image **)list_join((void *)(*list)->images, &(*list)->n_images,
                                               (void *)&copy, 1, sizeof(prompt_image *));
  return copy;
}

status session_images_join(const session_images *before, size_t kept,
                           const Sheaf__V1__Tokens *appended, session_images **out) {
  for (size_t i = 0; before && i < before->n_images && before->images[i]->position < kept; i++) {
    const prompt_image *image = before->images[i];
    if (end_of(image) > kept) {
      return failure(STATUS_INVALID_ARGUMENT,
                     "offset is %zu, inside the image at tokens %u to %lu: cut before or after it",
                     kept, image->position, end_of(image) - 1);
    }
    add_copy(out, image);
  }
  for (size_t i = 0; i < appended->n_images; i++) {
    const prompt_image *image = appended->images[i];
    if (image->position >= appended->n_ids) {
      return failure(STATUS_INVALID_ARGUMENT, "image %u: its position is past the prompt's end",
                     image->number);
    }
    add_copy(out, image)->position += kept;
  }
  return ok();
}

status check_image_totals(const image_processor *processor, image_totals totals) {
  if (totals.count && !processor->sizing) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "this model takes no images here, as it has no vision tower or was started "
                   "without it: send only text");
  }
  if (totals.count > IMAGE_COUNT_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "there are %zu images, and a prompt may have %d",
                   totals.count, IMAGE_COUNT_LIMIT);
  }
  if (totals.size_bytes <= IMAGES_LIMIT_BYTES) return ok();
  return failure(STATUS_INVALID_ARGUMENT,
                 "the images have %zu bytes, and a prompt's may have %d MiB", totals.size_bytes,
                 IMAGES_LIMIT_BYTES >> 20);
}

static status check_place(const image_processor *processor, const Sheaf__V1__Tokens *whole,
                          const prompt_image *image, uint64_t free_from) {
  uint64_t end = end_of(image), count = end - image->position;
  if (!count || count > (uint64_t)image_token_limit(processor) ||
      image->digest.len != sizeof(sha256)) {
    return IMAGE_MISFIT;
  }
  bool fits = image->position >= free_from && end <= whole->n_ids;
  for (uint64_t at = image->position; fits && at < end; at++)
    fits = whole->ids[at] == processor->placeholder;
  if (fits) return ok();
  return failure(STATUS_INVALID_ARGUMENT,
                 "it needs %lu placeholders of its own, with the id %d, from position %u", count,
                 processor->placeholder, image->position);
}

status check_images(const image_processor *processor, const Sheaf__V1__Tokens *whole) {
  TRY(check_image_totals(processor, images_of_tokens(whole)));
  for (size_t i = 0; i < whole->n_images; i++) {
    const prompt_image *image = whole->images[i];
    TRY(with_context(check_place(processor, whole, image, i ? end_of(whole->images[i - 1]) : 0),
                     "image %u", image->number));
  }
  return ok();
}
