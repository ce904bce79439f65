// /v1/messages, Anthropic's API. Each of the reply's blocks is one of its content blocks.
#include "front/api/apis.h"
#include "front/api/errors.h"
#include "front/api/json_writer.h"
#include "front/api/requests.h"
#include "front/api/settings.h"

static void read_request(const fields *body, generation *out) {
  read_settings(body, "max_tokens", "stop_sequences", &out->asked);
  add_prompt(&out->asked, SHEAF__V1__PROMPT__KIND_CHAT)->chat = read_messages_conversation(body);
  fields thinking = object_field(body, "thinking");
  out->asked.hides_reasoning |= is_word(any_field(&thinking, "type"), "disabled");
  if (any_field(&thinking, "budget_tokens")) {
    SET_OPTIONAL(out->asked.settings, DECODE_REQUEST, thinking_token_budget, THINKING_TOKEN_BUDGET,
                 integer_field(&thinking, "budget_tokens", 0, UINT32_MAX, 0));
  }
  fields_pass_over_rest(body);
}

// ---- Shared by streams and whole responses

// `signature` is opaque to clients, but some send thinking back only if it has one.
static void write_block(byte_array *out, const reply_event *start, byte_string text,
                        const char *signature) {
  if (start->block == BLOCK(TEXT)) {
    put_json(out, "{'type':'text','text':%b}", text);
  } else if (start->block == BLOCK(REASONING)) {
    put_json(out, "{'type':'thinking','thinking':%b,'signature':%s}", text, signature);
  } else {
    put_json(out, "{'type':'tool_use','id':%b,'name':%b,'input':%r}", start->call_id, start->tool,
             text.len ? span_of_bytes(text) : SPAN("{}"));
  }
}

static void write_stop(byte_array *out, const decode_reply *reply) {
  const char *reason = FINISHED(reply, TOOL_CALLS) ? "tool_use"
                       : FINISHED(reply, LENGTH)   ? "max_tokens"
                       : reply->stop_string.len    ? "stop_sequence"
                                                   : "end_turn";
  put_json(out, ",'stop_reason':%s,'stop_sequence':", reason);
  put_json(out, reply->stop_string.len ? "%b" : "null", reply->stop_string);
}

// In this API, `input_tokens` leaves out the cached tokens.
static void write_usage(const generation *self, byte_array *out) {
  const token_counts *usage = &self->usage;
  put_json(out,
           ",'usage':{'input_tokens':%z,'cache_creation_input_tokens':0,"
           "'cache_read_input_tokens':%z,'output_tokens':%z,"
           "'output_tokens_details':{'thinking_tokens':%z}}",
           usage->prompt - usage->cached, usage->cached, usage->generated, usage->reasoning);
}

static void begin_message(const generation *self, byte_array *out) {
  put_json(out, "{'id':%s,'type':'message','role':'assistant','model':%b,'content':[", self->id,
           self->model);
}

static void write_whole(generation *self, byte_array *out) {
  const decode_reply *reply = self->choices->whole;
  const reply_event *start = NULL;
  byte_string text = {0};  // merged replies have at most one delta for a block
  begin_message(self, out);
  for (size_t i = 0; i < reply->n_events; i++) {
    const reply_event *event = reply->events[i];
    if (event->type == EVENT(BLOCK_START)) start = event;
    if (event->type != EVENT(BLOCK_END)) {
      text = event->text;
    } else if (start && is_shown(self, start)) {
      put_json(out, ",");
      write_block(out, start, event->incomplete ? (byte_string){0} : text, self->id);
    }
  }
  put_json(out, "]");
  write_stop(out, reply);
  write_usage(self, out);
  put_json(out, "}");
}

// ---- The stream

static void begin_event(byte_array *out, const char *type) {
  put_json(out, "event: %r\ndata: {'type':%s", span_of_text(type), type);
}

static void end_event(byte_array *out) {
  put_json(out, "}\n\n");
}

static void write_delta(byte_array *out, size_t index, const char *pattern, byte_string text) {
  begin_event(out, "content_block_delta");
  put_json(out, ",'index':%z,'delta':", index);
  put_json(out, pattern, text);
  end_event(out);
}

static void write_event(const generation *self, choice *from, const reply_event *event,
                        byte_array *out) {
  if (event->type == EVENT(BLOCK_START)) {
    begin_event(out, "content_block_start");
    put_json(out, ",'index':%z,'content_block':", from->blocks);
    write_block(out, event, (byte_string){0}, "");
    end_event(out);
  } else if (event->type == EVENT(DELTA)) {
    write_delta(out, from->blocks,
                event->block == BLOCK(TEXT) ? "{'type':'text_delta','text':%b}"
                : event->block == BLOCK(REASONING)
                    ? "{'type':'thinking_delta','thinking':%b}"
                    : "{'type':'input_json_delta','partial_json':%b}",
                event->text);
  } else {
    if (event->block == BLOCK(REASONING)) {
      write_delta(out, from->blocks, "{'type':'signature_delta','signature':%b}",
                  byte_string_of(self->id));
    }
    begin_event(out, "content_block_stop");
    put_json(out, ",'index':%z", from->blocks++);
    end_event(out);
  }
}

static void write_events(generation *self, choice *from, const decode_reply *reply,
                         byte_array *out) {
  if (!from->replies) {
    begin_event(out, "message_start");
    put_json(out, ",'message':");
    begin_message(self, out);
    put_json(out, "],'stop_reason':null,'stop_sequence':null");
    write_usage(self, out);
    put_json(out, "}");
    end_event(out);
  }
  for (size_t i = 0; i < reply->n_events; i++) {
    if (is_shown(self, reply->events[i])) write_event(self, from, reply->events[i], out);
  }
  if (!reply->finish_reason) return;
  begin_event(out, "message_delta");
  put_json(out, ",'delta':{");
  write_stop(out, reply);
  put_json(out, "}");
  write_usage(self, out);
  end_event(out);
}

static void write_ping(generation *self, byte_array *out) {
  (void)self;
  begin_event(out, "ping");
  end_event(out);
}

static void write_end(generation *self, const status *result, byte_array *out) {
  (void)self;
  if (result->code == STATUS_OK) {
    begin_event(out, "message_stop");
    end_event(out);
    return;
  }
  put_json(out, "event: error\ndata: ");
  write_anthropic_error(out, result);
  put_json(out, "\n\n");
}

const generation_api messages_api = {
    .id_prefix = "msg_",
    .read = read_request,
    .write_events = write_events,
    .write_keep_alive = write_ping,
    .write_end = write_end,
    .write_whole = write_whole,
};
