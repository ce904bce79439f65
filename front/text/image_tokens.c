#include "front/text/image_tokens.h"

#include <openssl/sha.h>

#include "image/file.h"

struct image_entry {
  prompt_image image;  // without its digest, as the list may move
  uint8_t digest[SHA256_DIGEST_LENGTH];
};

static status measure(const image_processor *processor, image_entry *entry) {
  image_file file = {entry->image.data.data, entry->image.data.len};
  int width, height;
  TRY(image_file_measure(file, &width, &height));
  image_grid grid;
  TRY(image_grid_of(processor, width, height, &grid));
  entry->image.rows = grid.rows;
  entry->image.columns = grid.columns;
  SHA256(file.bytes, file.size_bytes, entry->digest);
  return ok();
}

status image_list_add(image_list *self, const image_processor *processor, byte_string file,
                      uint32_t number) {
  image_entry added = {.image = SHEAF__V1__PROMPT_IMAGE__INIT};
  added.image.data = file;
  added.image.number = number;
  TRY(with_context(measure(processor, &added), "image %u", number));
  ARRAY_PUSH(self, added);
  return ok();
}

status image_list_expand(image_list *self, const image_processor *processor,
                         const image_numbers *numbers, token_array *tokens) {
  if (!self->count) return ok();
  size_t written = 0;
  for (size_t i = 0; i < tokens->count; i++) written += tokens->items[i] == processor->placeholder;
  if (written != self->count) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "the chat has %zu images, but its template wrote a place for %zu", self->count,
                   written);
  }
  image_list placed = {0};
  token_array expanded = {0};
  for (size_t i = 0; i < tokens->count; i++) {
    if (tokens->items[i] != processor->placeholder) {
      ARRAY_PUSH(&expanded, tokens->items[i]);
      continue;
    }
    image_entry next = self->items[numbers->items[placed.count] - 1];
    if (processor->open >= 0) ARRAY_PUSH(&expanded, processor->open);
    next.image.position = expanded.count;
    for (uint32_t left = next.image.rows * next.image.columns; left > 0; left--) {
      ARRAY_PUSH(&expanded, processor->placeholder);
    }
    if (processor->close >= 0) ARRAY_PUSH(&expanded, processor->close);
    ARRAY_PUSH(&placed, next);
  }
  free(self->items);
  free(tokens->items);
  *self = placed;
  *tokens = expanded;
  return ok();
}

void image_list_reply(image_list *self, tokenize_reply reply, call *incoming) {
  bool returns_data = ((const tokenize_request *)call_request(incoming))->return_image_data;
  reply.images = NEW_ARRAY(prompt_image *, self->count);
  for (; reply.n_images < self->count; reply.n_images++) {
    image_entry *entry = &self->items[reply.n_images];
    entry->image.digest = (byte_string){sizeof entry->digest, entry->digest};
    if (!returns_data) entry->image.data = (byte_string){0};
    reply.images[reply.n_images] = &entry->image;
  }
  call_reply(incoming, &reply.base);
  free(reply.images);
}

static status list_images(const image_processor *processor, const Sheaf__V1__Tokens *given,
                          image_list *out) {
  for (size_t i = 0; i < given->n_images; i++) {
    TRY(image_list_add(out, processor, given->images[i]->data, i + 1));
    out->items[i].image.position = given->images[i]->position;
  }
  return ok();
}

status measure_images(const image_processor *processor, call *incoming) {
  const Sheaf__V1__Tokens *given = ((const tokenize_request *)call_request(incoming))->tokens;
  image_list images = {0};
  status result = list_images(processor, given, &images);
  tokenize_reply reply = SHEAF__V1__TOKENIZE_RESPONSE__INIT;
  reply.ids = given->ids;
  reply.n_ids = given->n_ids;
  if (result.code == STATUS_OK) image_list_reply(&images, reply, incoming);
  free(images.items);
  return result;
}
