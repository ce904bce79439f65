// Turns a conversation into a prompt, through the checkpoint's template.
//
// A style is immutable and may be shared. Nothing that a conversation holds can become a control
// token: only the template's own text can.
#pragma once

#include <jansson.h>

#include "base/named_file.h"
#include "text/chat/reply_events.h"
#include "text/tokenizer/tokenizer.h"

// A model's templates, and how it writes its replies.
typedef struct chat_style chat_style;

// It borrows the tokenizer. A template that is missing or does not parse fails only the chats.
chat_style *chat_style_create(const named_files *files, const tokenizer *vocabulary);
void chat_style_destroy(chat_style *self);

MUST_USE status chat_check_template(const named_file *file);

typedef struct {
  json_t *messages;   // a list, as transformers takes it, which is changed to suit the template
  json_t *tools;      // a list, which may be empty, and whose keys may be reordered
  json_t *arguments;  // an object of further variables, to which the others are added
  bool generation_prompt;
  block_type continues;  // if set, the prompt ends within the last message's text or reasoning
} conversation;

MUST_USE status chat_encode(const chat_style *self, const conversation *chat, token_array *tokens);

// A message's content may be a list of parts. An image's is {"type": "image"} with this key too.
#define IMAGE_NUMBER_KEY "number"

typedef ARRAY(int) image_numbers;

// Appends those of the messages' images. After `chat_encode`, their order is the prompt's.
void list_image_numbers(const json_t *messages, image_numbers *out);

// Appends the tokens that end the reasoning of a model that reasons. With `opens_answer`, they also
// keep it from reasoning again, where its format has a way to.
MUST_USE status chat_close_reasoning(const chat_style *self, bool opens_answer,
                                     token_array *tokens);
