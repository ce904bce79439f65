// /v1/chat/completions.
#include "front/api/apis.h"
#include "front/api/choices.h"
#include "front/api/json_writer.h"
#include "front/api/requests.h"
#include "front/api/settings.h"

static void read_request(const fields *body, generation *out) {
  read_openai_settings(body, &out->asked);
  read_logprobs(body, flag_field(body, "logprobs", false), "top_logprobs", out->asked.settings);
  add_prompt(&out->asked, SHEAF__V1__PROMPT__KIND_CHAT)->chat = read_chat_conversation(body);
}

static bool is_call(const reply_event *event) {
  return event->block == BLOCK(TOOL_CALL) || event->block == BLOCK(CUSTOM_TOOL_CALL);
}

static bool adds_to_message(const generation *self, const reply_event *event) {
  return is_shown(self, event) &&
         (event->type == EVENT(DELTA) || (event->type == EVENT(BLOCK_START) && is_call(event)));
}

// Writes the text of the reply's blocks of this kind. Returns false, with nothing written, if none.
static bool write_text(byte_array *out, const char *key, const decode_reply *reply,
                       Sheaf__V1__BlockType kind) {
  bool has_text = false;
  for (size_t i = 0; i < reply->n_events; i++) {
    const reply_event *event = reply->events[i];
    if (event->block != kind || event->type != EVENT(DELTA)) continue;
    if (!has_text) put_json(out, ",%s:'", key);
    write_escaped(out, event->text);
    has_text = true;
  }
  if (has_text) put_json(out, "'");
  return has_text;
}

// Writes this reply's part of the tool call whose first event is at `at`. Returns the index of the
// next event.
static size_t write_call(const generation *self, choice *from, const decode_reply *reply, size_t at,
                         byte_array *out) {
  const reply_event *first = reply->events[at];
  bool starts = first->type == EVENT(BLOCK_START), is_custom = first->block != BLOCK(TOOL_CALL);
  const char *type = is_custom ? "custom" : "function";
  from->blocks += starts;
  put_json(out, self->asked.stream ? ",{'index':%z" : ",{", from->blocks - 1);
  if (starts) put_json(out, ",'id':%b,'type':%s", first->call_id, type);
  put_json(out, starts ? ",%s:{'name':%b" : ",%s:{", type, first->tool);
  put_json(out, ",%s:'", is_custom ? "input" : "arguments");
  for (at += starts; at < reply->n_events && reply->events[at]->type == EVENT(DELTA); at++) {
    write_escaped(out, reply->events[at]->text);
  }
  put_json(out, "'}}");
  return at;
}

static bool write_calls(const generation *self, choice *from, const decode_reply *reply,
                        byte_array *out) {
  bool has_calls = false;
  for (size_t at = 0; at < reply->n_events;) {
    if (!is_call(reply->events[at]) || reply->events[at]->type == EVENT(BLOCK_END)) {
      at++;
      continue;
    }
    if (!has_calls) put_json(out, ",'tool_calls':[");
    at = write_call(self, from, reply, at, out);
    has_calls = true;
  }
  if (has_calls) put_json(out, "]");
  return has_calls;
}

static void write_message(const generation *self, choice *from, const decode_reply *reply,
                          byte_array *out) {
  put_json(out, ",%s:{", self->asked.stream ? "delta" : "message");
  if (is_opening(self, from)) put_json(out, "'role':'assistant'");
  // Clients differ in which name they know reasoning by.
  if (!self->asked.hides_reasoning && write_text(out, "reasoning", reply, BLOCK(REASONING))) {
    write_text(out, "reasoning_content", reply, BLOCK(REASONING));
  }
  bool has_text = write_text(out, "content", reply, BLOCK(TEXT));
  bool has_calls = write_calls(self, from, reply, out);
  if (!has_text && is_opening(self, from)) put_json(out, ",'content':%s", has_calls ? NULL : "");
  put_json(out, "}");
  if (!self->asked.settings->logprobs) return;
  put_json(out, ",'logprobs':");
  write_chat_scores(out, &from->scores);
}

static const choices_form form = {"chat.completion", "chat.completion.chunk", write_message,
                                  .has_one_prompt = true};

static void write_events(generation *self, choice *from, const decode_reply *reply,
                         byte_array *out) {
  bool has_news =
      !from->replies || reply->finish_reason || reply->n_logprobs || self->asked.returns_ids;
  for (size_t i = 0; i < reply->n_events; i++) has_news |= adds_to_message(self, reply->events[i]);
  if (has_news) write_chunk(self, from, reply, out);
}

const generation_api chat_api = {
    .id_prefix = "chatcmpl-",
    .read = read_request,
    .add_scores = add_chat_scores,
    .write_events = write_events,
    .write_keep_alive = write_comment,
    .write_end = write_last_chunks,
    .write_whole = write_all_choices,
    .form = &form,
};
