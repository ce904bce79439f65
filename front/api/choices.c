#include "front/api/choices.h"

#include "front/api/errors.h"
#include "front/api/json_writer.h"

static void write_prompt_ids(const choice *from, byte_array *out) {
  const Sheaf__V1__Tokens *tokens = from->prompt->content->tokens;
  put_json(out, ",'prompt_token_ids':");
  write_ids(out, tokens->ids, tokens->n_ids);
}

static void begin_object(const generation *self, bool with_prompt, byte_array *out) {
  const choices_form *form = self->api->form;
  put_json(out, "{'id':%s,'object':%s,'created':%z,'model':%b", self->id,
           self->asked.stream ? form->chunk_object : form->whole_object, self->created,
           self->model);
  if (with_prompt && form->has_one_prompt && self->asked.returns_ids) {
    write_prompt_ids(self->choices, out);
  }
  put_json(out, ",'choices':[");
}

static void end_object(const generation *self, bool with_usage, byte_array *out) {
  const token_counts *usage = &self->usage;
  put_json(out, "]");
  if (with_usage) {
    put_json(out,
             ",'usage':{'prompt_tokens':%z,'completion_tokens':%z,'total_tokens':%z,"
             "'prompt_tokens_details':{'cached_tokens':%z},"
             "'completion_tokens_details':{'reasoning_tokens':%z}}",
             usage->prompt, usage->generated, usage->prompt + usage->generated, usage->cached,
             usage->reasoning);
  }
  put_json(out, "}");
}

static const char *finish_name(const decode_reply *reply) {
  if (FINISHED(reply, UNSPECIFIED)) return NULL;
  return FINISHED(reply, LENGTH) ? "length" : FINISHED(reply, TOOL_CALLS) ? "tool_calls" : "stop";
}

static void write_choice(const generation *self, choice *from, const decode_reply *reply,
                         byte_array *out) {
  const choices_form *form = self->api->form;
  put_json(out, ",{'index':%z", from->index);
  form->write(self, from, reply, out);
  if (!self->asked.settings->logprobs) put_json(out, ",'logprobs':null");
  put_json(out, ",'finish_reason':%s", finish_name(reply));
  if (reply->stop_string.len) put_json(out, ",'stop_reason':%b", reply->stop_string);
  if (self->asked.returns_ids) {
    if (!form->has_one_prompt && is_opening(self, from)) write_prompt_ids(from, out);
    put_json(out, ",'token_ids':");
    write_ids(out, reply->tokens, reply->n_tokens);
  }
  put_json(out, "}");
}

void write_chunk(generation *self, choice *from, const decode_reply *reply, byte_array *out) {
  put_json(out, "data: ");
  begin_object(self, from->index == 0 && is_opening(self, from), out);
  write_choice(self, from, reply, out);
  score_lists_clear(&from->scores);
  end_object(self, self->asked.running_usage, out);
  put_json(out, "\n\n");
}

void write_last_chunks(generation *self, const status *result, byte_array *out) {
  put_json(out, "data: ");
  if (result->code != STATUS_OK) {
    write_openai_error(out, result);
    put_json(out, "\n\n");
    return;
  }
  if (self->asked.final_usage) {
    begin_object(self, false, out);
    end_object(self, true, out);
    put_json(out, "\n\ndata: ");
  }
  put_json(out, "[DONE]\n\n");
}

void write_all_choices(generation *self, byte_array *out) {
  begin_object(self, true, out);
  for (choice *each = self->choices; each < self->choices + self->choice_count; each++) {
    write_choice(self, each, each->whole, out);
    score_lists_clear(&each->scores);  // so that they are not held twice
  }
  end_object(self, true, out);
}

void write_comment(generation *self, byte_array *out) {
  (void)self;
  put_json(out, ": keep-alive\n\n");
}
