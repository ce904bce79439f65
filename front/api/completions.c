// /v1/completions.
#include <limits.h>

#include "front/api/apis.h"
#include "front/api/choices.h"
#include "front/api/constraints.h"
#include "front/api/json_writer.h"
#include "front/api/settings.h"

enum { USUAL_MAX_TOKENS = 16 };

static void read_prompt(const fields *body, const json_t *given, generation_request *out) {
  if (json_string_length(given)) {
    add_prompt(out, SHEAF__V1__PROMPT__KIND_TEXT)->text = copy_string(given);
    if (out->echo) out->prompts.items[out->prompts.count - 1].echoed.text = copy_string(given);
    return;
  }
  if (!json_is_array(given) && !json_is_string(given)) {
    fields_refuse(body, "prompt must be text, token ids, or a list of either");
  }
  Sheaf__V1__Tokens *tokens = NEW_MESSAGE(tokens);
  tokens->ids = copy_ids(body, given, &tokens->n_ids);
  add_prompt(out, SHEAF__V1__PROMPT__KIND_TOKENS)->tokens = tokens;
}

static void read_request(const fields *body, generation *self) {
  generation_request *out = &self->asked;
  SET_OPTIONAL(out->settings, DECODE_REQUEST, max_tokens, MAX_TOKENS, USUAL_MAX_TOKENS);
  read_openai_settings(body, out);
  const json_t *logprobs = any_field(body, "logprobs");
  read_logprobs(body, logprobs && !json_is_false(logprobs),
                json_is_boolean(logprobs) ? NULL : "logprobs", out->settings);
  out->settings->constraint = read_asked_constraint(body);
  out->echo = flag_field(body, "echo", false);

  const json_t *given = any_field(body, "prompt"), *first = json_array_get(given, 0);
  bool is_batch = json_is_string(first) || json_is_array(first);
  for (size_t i = 0; i < (is_batch ? json_array_size(given) : 1) && i <= CHOICE_LIMIT; i++) {
    read_prompt(body, is_batch ? json_array_get(given, i) : given, out);
  }
  if (integer_field(body, "best_of", 1, INT_MAX, 1) > out->choices_each) {
    fields_refuse(body, "a best_of above n is not supported");
  }
}

static void write_text(const generation *self, choice *from, const decode_reply *reply,
                       byte_array *out) {
  const echoed_prompt *echoed = is_opening(self, from) ? &from->prompt->echoed : NULL;
  put_json(out, ",'text':'");
  if (echoed) write_escaped(out, echoed->text);
  write_escaped(out, reply->text);
  put_json(out, "'");
  if (!self->asked.settings->logprobs) return;
  put_json(out, ",'logprobs':");
  write_completion_scores(out, echoed ? &echoed->scores : NULL, &from->scores);
}

static const choices_form form = {"text_completion", "text_completion", write_text,
                                  .has_one_prompt = false};

const generation_api completions_api = {
    .id_prefix = "cmpl-",
    .read = read_request,
    .add_scores = add_completion_scores,
    .write_events = write_chunk,  // for every reply, as without a tokenizer none has text
    .write_keep_alive = write_comment,
    .write_end = write_last_chunks,
    .write_whole = write_all_choices,
    .form = &form,
};
