// Finds where a prompt's images lie among its tokens. It reads their headers and hashes their
// files, but decodes none. Hashing takes a while, so call it off the loop.
#pragma once

#include "image/processor.h"
#include "rpc/inference.h"
#include "text/chat/chat.h"

// A zeroed list is empty.
typedef struct image_entry image_entry;
typedef ARRAY(image_entry) image_list;

// Borrows the file. `number` is as in sheaf.v1.PromptImage.
MUST_USE status image_list_add(image_list *self, const image_processor *processor, byte_string file,
                               uint32_t number);

// A chat template has written one placeholder for each image. This expands each to the image's full
// run of placeholders. `numbers` has the images' order in the prompt.
MUST_USE status image_list_expand(image_list *self, const image_processor *processor,
                                  const image_numbers *numbers, token_array *tokens);

// Sends `reply` with the list's images.
void image_list_reply(image_list *self, tokenize_reply reply, call *incoming);

// Answers a Tokenize call that holds tokens, but does not finish it.
MUST_USE status measure_images(const image_processor *processor, call *incoming);
