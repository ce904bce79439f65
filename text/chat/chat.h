// Turns a conversation into a prompt, through the checkpoint's chat template.
//
// Only the template's own text can become a control token (text/tokenizer/tokenizer.h). The same
// characters in a message, a tool or a template argument stay text.
#pragma once

#include <jansson.h>

#include "base/named_file.h"
#include "text/chat/reply_events.h"
#include "text/tokenizer/tokenizer.h"

// A model's chat templates, and the formats of its reasoning and tool calls. It is immutable, so
// threads may share it.
typedef struct chat_style chat_style;

// Borrows the tokenizer. If the template is missing or does not parse, `chat_encode` returns that
// error, so that the model can still serve completions.
chat_style *chat_style_create(const named_files *files, const tokenizer *vocabulary);
void chat_style_destroy(chat_style *self);

MUST_USE status chat_check_template(const named_file *file);

typedef struct {
  json_t *messages;   // a list in transformers' form; rewritten in place to suit the template
  json_t *tools;      // a list, which may be empty; its keys may be reordered
  json_t *arguments;  // like chat_template_kwargs; `messages` and the rest are added to it
  bool generation_prompt;
  block_type continues;  // if set, the prompt ends within the last message's text or reasoning
} conversation;

MUST_USE status chat_encode(const chat_style *self, const conversation *chat, token_array *tokens);

// A message's content may be a list of parts. An image part is {"type": "image"}, with the caller's
// number for the image under this key.
#define IMAGE_NUMBER_KEY "number"

typedef ARRAY(int) image_numbers;

// Appends the numbers of the messages' images. After `chat_encode` they are in the prompt's order.
void list_image_numbers(const json_t *messages, image_numbers *out);

// Appends the tokens that close the reasoning. The model must have a reasoning format. With
// `opens_answer` they also open the answer, where the format has a marker for that, so that the
// model cannot start to reason again.
MUST_USE status chat_close_reasoning(const chat_style *self, bool opens_answer,
                                     token_array *tokens);
