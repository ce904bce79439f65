// What chat completions and completions share: an object with a list of choices, whole or as the
// chunks of a stream.
#pragma once

#include "front/api/generation.h"

// Writes the members that hold what a choice says in this reply, each after a comma.
typedef void choice_writer(const generation *self, choice *from, const decode_reply *reply,
                           byte_array *out);

struct choices_form {
  const char *whole_object, *chunk_object;
  choice_writer *write;
  bool has_one_prompt;  // `prompt_token_ids` then goes beside the choices, and not in each
};

// Writers for a `generation_api` that has a `form`.
void write_chunk(generation *self, choice *from, const decode_reply *reply, byte_array *out);
void write_last_chunks(generation *self, const status *result, byte_array *out);
void write_all_choices(generation *self, byte_array *out);

// A comment, which readers of server-sent events skip.
void write_comment(generation *self, byte_array *out);

// Whether nothing of the choice has been written yet.
static inline bool is_opening(const generation *self, const choice *from) {
  return !self->asked.stream || !from->replies;
}
