// /v1/responses. Each of the reply's blocks is one output item, and text is that item's one part.
#include "front/api/apis.h"
#include "front/api/errors.h"
#include "front/api/json_writer.h"
#include "front/api/requests.h"
#include "front/api/settings.h"

typedef struct {
  json_t *namespaces;
  byte_string repeated;  // the request's fields that a response repeats, as a JSON object
  byte_array output;     // the items that are done, without the list's brackets
  size_t item_count, event_count;
  reply_event *start;  // of the open block
  byte_array text;     // of the open block
  byte_array scores;   // its tokens' log-probabilities; in a stream, only the latest delta's
  size_t token_count;  // as of the latest event
  bool is_cut_short;
} response;

// ---- The request

#define LEAST_REPEATED "{\"parallel_tool_calls\":true,\"tool_choice\":\"auto\",\"tools\":[]}"

// The request's fields that a response echoes. A stream's events are written on the loop, so very
// long fields are replaced by the least that the API requires.
static byte_string copy_repeated(const fields *body) {
  enum { REPEATED_LIMIT_BYTES = 256 << 10 };
  static const char *const keys[] = {
      "instructions", "max_output_tokens",
      "metadata",     "parallel_tool_calls",
      "reasoning",    "temperature",
      "text",         "tool_choice",
      "tools",        "top_p",
  };
  json_t *repeated = json_loads(LEAST_REPEATED, 0, NULL);
  for (size_t i = 0; i < COUNT_OF(keys); i++) {
    if (any_field(body, keys[i])) json_object_set(repeated, keys[i], any_field(body, keys[i]));
  }
  char *text = json_dumps(repeated, JSON_COMPACT | JSON_REAL_PRECISION(15));
  json_decref(repeated);
  if (strlen(text) > REPEATED_LIMIT_BYTES) memcpy(text, LEAST_REPEATED, sizeof LEAST_REPEATED);
  return byte_string_of(text);
}

static bool includes_logprobs(const fields *body) {
  const json_t *included = list_field(body, "include");
  for (size_t i = 0; i < json_array_size(included); i++) {
    if (is_word(json_array_get(included, i), "message.output_text.logprobs")) return true;
  }
  return false;
}

static void read_request(const fields *body, generation *out) {
  static const char *const stored[] = {"previous_response_id", "conversation", "prompt"};
  for (size_t i = 0; i < COUNT_OF(stored); i++) {
    if (is_blank(any_field(body, stored[i]))) continue;
    fields_refuse(body,
                  "%s is not supported, as Sheaf stores nothing: send the whole input each time",
                  stored[i]);
  }
  if (flag_field(body, "background", false)) {
    fields_refuse(body, "background is not supported, as Sheaf stores nothing");
  }
  response *state = out->state = NEW(response);
  state->namespaces = json_object();
  read_settings(body, "max_output_tokens", "stop", &out->asked);
  read_logprobs(body, includes_logprobs(body), "top_logprobs", out->asked.settings);
  out->asked.settings->logprobs |= out->asked.settings->top_logprobs > 0;
  add_prompt(&out->asked, SHEAF__V1__PROMPT__KIND_CHAT)->chat =
      read_responses_conversation(body, state->namespaces);
  state->repeated = copy_repeated(body);
  fields_pass_over_rest(body);
}

static void free_state(void *context) {
  response *state = context;
  json_decref(state->namespaces);
  message_free((message *)state->start);
  free(state->repeated.data);
  free(state->output.items);
  free(state->text.items);
  free(state->scores.items);
  free(state);
}

// ---- Items

typedef struct {
  Sheaf__V1__BlockType block;
  const char *id_prefix, *type;
  const char *text_key;  // in the item, if it has no parts, and in the event that says it is done
  const char *delta_event, *done_event;
  const char *part;  // NULL for a call
} item_kind;

static const item_kind *kind_of(const response *state) {
  static const item_kind kinds[] = {
      {BLOCK(TEXT), "msg", "message", "text", "output_text.delta", "output_text.done",
       "{'type':'output_text','text':%b,'annotations':[],'logprobs':[%r]}"},
      {BLOCK(REASONING), "rs", "reasoning", "text", "reasoning_text.delta", "reasoning_text.done",
       "{'type':'reasoning_text','text':%b}"},
      {BLOCK(TOOL_CALL), "fc", "function_call", "arguments", "function_call_arguments.delta",
       "function_call_arguments.done", NULL},
      {BLOCK(CUSTOM_TOOL_CALL), "ctc", "custom_tool_call", "input", "custom_tool_call_input.delta",
       "custom_tool_call_input.done", NULL},
  };
  const item_kind *kind = kinds;
  while (kind->block != state->start->block) kind++;
  return kind;
}

static byte_string text_so_far(const response *state) {
  return bytes_of_span(span_of(&state->text));
}

static void write_item_id(const generation *self, const char *key, byte_array *out) {
  const response *state = self->state;
  put_json(out, ",%s:'%r_%r%z'", key, span_of_text(kind_of(state)->id_prefix),
           span_of_text(self->id + strlen(self->api->id_prefix)), state->item_count);
}

static void write_tool_name(const response *state, byte_array *out) {
  span name = span_of_bytes(state->start->tool);
  size_t cut = json_integer_value(json_object_getn(state->namespaces, name.bytes, name.size));
  if (cut) put_json(out, ",'namespace':%b", bytes_of_span(span_slice(name, 0, cut)));
  put_json(out, ",'name':%b", bytes_of_span(span_slice(name, cut ? cut + 1 : 0, name.size)));
}

// The open block, as far as it has come.
static void write_item(const generation *self, const char *item_status, byte_array *out) {
  const response *state = self->state;
  const item_kind *kind = kind_of(state);
  put_json(out, "{'type':%s,'status':%s", kind->type, item_status);
  write_item_id(self, "id", out);
  if (kind->part) {
    put_json(out, state->start->block == BLOCK(TEXT) ? ",'role':'assistant'" : ",'summary':[]");
    put_json(out, ",'content':[");
    if (state->text.count) put_json(out, kind->part, text_so_far(state), span_of(&state->scores));
    put_json(out, "]}");
  } else {
    write_tool_name(state, out);
    put_json(out, ",'call_id':%b,%s:%b}", state->start->call_id, kind->text_key,
             text_so_far(state));
  }
}

// ---- Events

static void begin_event(response *state, const char *type, byte_array *out) {
  put_json(out, "event: response.%r\ndata: {'type':'response.%r','sequence_number':%z",
           span_of_text(type), span_of_text(type), state->event_count++);
}

static void write_item_event(const generation *self, const char *type, const char *item_status,
                             byte_array *out) {
  response *state = self->state;
  begin_event(state, type, out);
  put_json(out, ",'output_index':%z,'item':", state->item_count);
  write_item(self, item_status, out);
  put_json(out, "}\n\n");
}

// An event within the open item, with one more member, whose value `pattern` makes of `text`.
static void write_inner_event(const generation *self, const char *type, const char *key,
                              const char *pattern, byte_string text, byte_array *out) {
  response *state = self->state;
  begin_event(state, type, out);
  write_item_id(self, "item_id", out);
  put_json(out, ",'output_index':%z", state->item_count);
  if (kind_of(state)->part) put_json(out, ",'content_index':0");
  if (strstr(type, "output_text")) put_json(out, ",'logprobs':[%r]", span_of(&state->scores));
  put_json(out, ",%s:", key);
  put_json(out, pattern, text, span_of(&state->scores));
  put_json(out, "}\n\n");
}

static void write_event(const generation *self, const reply_event *event, const char *item_status,
                        byte_array *out) {
  const item_kind *kind = kind_of(self->state);
  byte_string text = text_so_far(self->state);
  if (event->type == EVENT(BLOCK_START)) {
    write_item_event(self, "output_item.added", "in_progress", out);
    if (kind->part) write_inner_event(self, "content_part.added", "part", kind->part, text, out);
  } else if (event->type == EVENT(DELTA)) {
    write_inner_event(self, kind->delta_event, "delta", "%b", event->text, out);
  } else {
    write_inner_event(self, kind->done_event, kind->text_key, "%b", text, out);
    if (kind->part) write_inner_event(self, "content_part.done", "part", kind->part, text, out);
    write_item_event(self, "output_item.done", item_status, out);
  }
}

// Only text has log-probabilities in this API, so those of other blocks are dropped.
static void take_scores(generation *self, const reply_event *event) {
  response *state = self->state;
  if (event->type == EVENT(DELTA)) {
    size_t first = event->block == BLOCK(TEXT) ? state->token_count : event->token_count;
    take_chat_entries(&state->scores, &self->choices->scores, first, event->token_count);
  }
  state->token_count = event->token_count;
}

// Builds up the output. `out` gets the stream's events, unless it is NULL.
static void take_reply(generation *self, const decode_reply *reply, byte_array *out) {
  response *state = self->state;
  state->is_cut_short = FINISHED(reply, LENGTH);
  for (size_t i = 0; i < reply->n_events; i++) {
    const reply_event *event = reply->events[i];
    if (out || event->type == EVENT(BLOCK_START)) state->scores.count = 0;
    take_scores(self, event);
    if (!is_shown(self, event)) continue;
    if (event->type == EVENT(BLOCK_START)) {
      message_free((message *)state->start);
      state->start = (reply_event *)message_copy(&event->base);
      state->text.count = 0;
    }
    append_span(&state->text, span_of_bytes(event->text));
    const char *item_status = event->incomplete ? "incomplete" : "completed";
    if (out) write_event(self, event, item_status, out);
    if (event->type != EVENT(BLOCK_END)) continue;
    put_json(&state->output, ",");
    write_item(self, item_status, &state->output);
    state->item_count++;
  }
}

// ---- The response

// Leaves the object open.
static void begin_response(const generation *self, const char *response_status, span repeated,
                           byte_array *out) {
  const response *state = self->state;
  put_json(out,
           "%r,'id':%s,'object':'response','created_at':%z,'model':%b,'status':%s,'store':false,"
           "'output':[%r]",
           span_slice(repeated, 0, repeated.size - 1), self->id, self->created, self->model,
           response_status, span_of(&state->output));
}

static const char *final_status(const response *state, const status *result) {
  return result->code != STATUS_OK ? "failed" : state->is_cut_short ? "incomplete" : "completed";
}

static const char *error_code(status_code code) {
  if (code == STATUS_RESOURCE_EXHAUSTED) return "rate_limit_exceeded";
  return http_status_of(code) / 100 == 4 ? "invalid_prompt" : "server_error";
}

static void write_final(const generation *self, const status *result, byte_array *out) {
  const response *state = self->state;
  const token_counts *usage = &self->usage;
  status shown = printable(result);
  begin_response(self, final_status(state, result), span_of_bytes(state->repeated), out);
  put_json(out, result->code == STATUS_OK ? ",'error':null" : ",'error':{'code':%s,'message':%s}",
           error_code(result->code), shown.message);
  put_json(out, ",'incomplete_details':");
  put_json(out, state->is_cut_short ? "{'reason':'max_output_tokens'}" : "null");
  put_json(out,
           ",'usage':{'input_tokens':%z,'input_tokens_details':{'cached_tokens':%z,"
           "'cache_write_tokens':0},'output_tokens':%z,"
           "'output_tokens_details':{'reasoning_tokens':%z},'total_tokens':%z}}",
           usage->prompt, usage->cached, usage->generated, usage->reasoning,
           usage->prompt + usage->generated);
}

static void write_whole(generation *self, byte_array *out) {
  take_reply(self, self->choices->whole, NULL);
  write_final(self, &(status){.code = STATUS_OK}, out);
}

static void write_progress(generation *self, const char *type, span repeated, byte_array *out) {
  begin_event(self->state, type, out);
  put_json(out, ",'response':");
  begin_response(self, "in_progress", repeated, out);
  put_json(out, "}}\n\n");
}

// An event, since clients that time a silent stream don't count comments. It also opens the stream.
static void write_keep_alive(generation *self, byte_array *out) {
  const response *state = self->state;
  if (!state->event_count) write_progress(self, "created", span_of_bytes(state->repeated), out);
  write_progress(self, "in_progress", SPAN(LEAST_REPEATED), out);
}

static void write_events(generation *self, choice *from, const decode_reply *reply,
                         byte_array *out) {
  (void)from;
  if (!((response *)self->state)->event_count) write_keep_alive(self, out);
  take_reply(self, reply, out);
}

static void write_end(generation *self, const status *result, byte_array *out) {
  begin_event(self->state, final_status(self->state, result), out);
  put_json(out, ",'response':");
  write_final(self, result, out);
  put_json(out, "}\n\n");
}

const generation_api responses_api = {
    .id_prefix = "resp_",
    .read = read_request,
    .add_scores = add_chat_scores,
    .write_events = write_events,
    .write_keep_alive = write_keep_alive,
    .write_end = write_end,
    .write_whole = write_whole,
    .free_state = free_state,
};
