// A request to generate, in any API: its prompts fan out to a Decode for each choice, and the API's
// writers turn the replies into a stream or a whole response.
#pragma once

#include "front/api/echo.h"
#include "front/api/fields.h"

enum { CHOICE_LIMIT = 256 };

typedef struct generation generation;
typedef struct choices_form choices_form;

typedef struct {
  Sheaf__V1__Prompt *content;      // becomes tokens where `returns_ids` or `echo` is set
  Sheaf__V1__ReplyFormat *format;  // once a chat has become tokens
  echoed_prompt echoed;

  // Private to generation.c.
  generation *owner;
  call *tokenizing;
} generation_prompt;

typedef struct {
  decode_request *settings;  // all but the prompt
  ARRAY(generation_prompt) prompts;
  int choices_each;
  bool stream, echo, returns_ids, hides_reasoning;
  bool final_usage, running_usage;  // in a stream
} generation_request;

typedef struct {
  size_t index;
  generation_prompt *prompt;
  decode_reply *whole;  // if not streaming: its replies, merged, without log-probabilities
  score_lists scores;   // those that are not yet written, which the writer clears
  size_t replies;       // how many came before the current one
  size_t blocks;        // for the writer to count with

  // Private to generation.c.
  call *running;
  size_t request_bytes;
  size_t charged_score_bytes;  // the most that `scores` has held between replies
} choice;

typedef struct {
  size_t prompt, cached, generated, reasoning;
} token_counts;

// One API's parser and writers. The writers append to `out`. Only `read` and `write_whole` run off
// the loop.
typedef struct {
  const char *id_prefix;
  void (*read)(const fields *body, generation *out);  // fills in `asked`, and maybe `state`
  score_adder *add_scores;                            // where it can ask for log-probabilities
  void (*write_events)(generation *self, choice *from, const decode_reply *reply, byte_array *out);
  void (*write_keep_alive)(generation *self, byte_array *out);
  void (*write_end)(generation *self, const status *result, byte_array *out);
  void (*write_whole)(generation *self, byte_array *out);
  void (*free_state)(void *state);  // optional
  const choices_form *form;         // for an API that uses the writers of choices.h
} generation_api;

struct generation {
  const generation_api *api;
  generation_request asked;
  void *state;  // the API's own
  char id[48];
  size_t created;     // Unix time
  byte_string model;  // the request's, or else the one that is served
  choice *choices;
  size_t choice_count;
  token_counts usage;  // so far
};

// Adds an empty prompt of this kind, for a reader to fill in.
Sheaf__V1__Prompt *add_prompt(generation_request *self, Sheaf__V1__Prompt__KindCase kind);

// The `read` and `start` of an `http_route` whose `detail` is a `generation_api`.
void *generation_read(const void *api, span body, status *fault);
void generation_start_route(void *task, exchange *client, const status *fault);

static inline bool is_shown(const generation *self, const reply_event *event) {
  return event->block != BLOCK(REASONING) || !self->asked.hides_reasoning;
}
