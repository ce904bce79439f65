#include "text/chat/call_parser.h"

#include <stdio.h>

#include "text/tokenizer/json_fields.h"

void call_parser_init(call_parser *self, const tool_call_format *format,
                      const reply_options *options, reply_events *out) {
  *self = (call_parser){format, options, out,
                        .json.is_gemma = format && format->syntax == ARGUMENTS_GEMMA,
                        .tagged = {format, .constrained = options->constrained}};
}

void call_parser_deinit(call_parser *self) {
  free(self->arguments.items);
  free(self->source.items);
  json_reader_reset(&self->json);
  tagged_reader_deinit(&self->tagged);
  custom_input_reset(&self->custom);
}

// ---- The call's block

static void begin_call(call_parser *self, call_state state) {
  self->state = state;
  self->tool = NULL;
  self->has_arguments = self->is_quoted = false;
  self->arguments.count = self->source.count = 0;
  json_reader_reset(&self->json);
  custom_input_reset(&self->custom);
}

static void name_call(call_parser *self, const reply_tool *tool) {
  bool is_custom = spans_equal(tool->signature, SPAN(CUSTOM_SIGNATURE));
  self->tool = tool;
  self->has_started = true;
  start_block(self->out, is_custom ? BLOCK_CUSTOM_TOOL_CALL : BLOCK_TOOL_CALL, tool->name);
  if (self->format->syntax != ARGUMENTS_TAGGED) return;
  char custom[32];  // a signature in which every parameter is a string
  snprintf(custom, sizeof custom, "{\"\":%d}", TYPE_STRING);
  tagged_reader_start(&self->tagged, is_custom ? span_of_text(custom) : tool->signature);
}

void call_parser_start(call_parser *self, const reply_tool *tool) {
  begin_call(self, CALL_ARGUMENTS);
  name_call(self, tool);
}

static void send_arguments(call_parser *self) {
  if (!self->tool || self->is_quoted) return;
  if (self->out->open == BLOCK_TOOL_CALL) {
    add_delta(self->out, span_of(&self->arguments));
  } else {
    byte_array input = {0};
    custom_input_add(&self->custom, span_of(&self->arguments), &input);
    add_delta(self->out, span_of(&input));
    free(input.items);
  }
  self->arguments.count = 0;
}

static void end_call(call_parser *self, bool is_whole, bool is_cut) {
  self->is_quoted = false;
  send_arguments(self);
  if (self->out->open == BLOCK_CUSTOM_TOOL_CALL) {
    // Free text cannot be malformed, so the call is complete even without the JSON around it.
    is_whole |= !is_cut;
    is_whole &= custom_input_finish(&self->custom, &self->arguments);
    add_delta(self->out, span_of(&self->arguments));
  }
  if (is_whole) {
    end_block(self->out);
  } else {
    end_incomplete_call(self->out, span_of(&self->source));
  }
  self->whole_calls += is_whole;
  bool is_last = self->whole_calls && self->options->one_call;
  begin_call(self, is_last ? CALL_NONE : CALL_LISTED);
}

// ---- Openings

const reply_tool *expect_tool(const call_parser *self, reply_cursor *look) {
  span name = expect_run(look, TOOL_NAME_BYTES, TOOL_NAME_LIMIT_BYTES);
  if (look->match != MATCH) return NULL;
  for (size_t i = 0; i < self->options->tool_count; i++) {
    if (spans_equal(self->options->tools[i].name, name)) return &self->options->tools[i];
  }
  look->match = NO_MATCH;
  return NULL;
}

// Where no control token follows the name, only the start of arguments tells a call from prose.
static match_result arguments_follow(const tool_call_format *format, reply_cursor look) {
  skip_space(&look);
  if (format->syntax != ARGUMENTS_TAGGED) return after_phrase(look, SPAN("{")).match;
  return either(after_phrase(look, span_of_text(format->before_key)),
                after_phrase(look, first_line(format->after_arguments)))
      .match;
}

// Starts the call that is at `look`, if there is one, and moves the cursor into it.
static match_result enter_call(call_parser *self, reply_cursor *cursor, reply_cursor look) {
  const tool_call_format *format = self->format;
  const reply_tool *tool = NULL;
  skip_space(&look);
  if (format->is_json_object) {
    expect(&look, "{");
  } else {
    expect(&look, format->before_name);
    tool = expect_tool(self, &look);
    if (format->ids == CALL_IDS_NAME_AND_NUMBER) {
      expect(&look, ":");
      expect_run(&look, "0123456789", TOOL_NAME_LIMIT_BYTES);
    }
    skip_space(&look);
    expect_phrase(&look, trimmed(span_of_text(format->after_name)));
    if (format->syntax != ARGUMENTS_JSON) look.match = arguments_follow(format, look);
  }
  if (look.match != MATCH) return look.match;
  begin_call(self, tool ? CALL_ARGUMENTS : CALL_MEMBERS);
  if (tool) name_call(self, tool);
  append_visible(&self->source, cursor, cursor->at, look.at);
  return advance_to(cursor, look);
}

static match_result open_with(call_parser *self, reply_cursor *cursor, const char *phrase) {
  span opening = span_of_text(phrase);
  reply_cursor look = *cursor;
  if (self->format->is_json_object && opening.size) {  // the "[" of a list is optional
    opening.size -= opening.bytes[opening.size - 1] == '[';
    expect_phrase(&look, opening);
    skip_space(&look);
    self->in_json_list = take_optional(&look, SPAN("["));
  } else {
    expect_phrase(&look, opening);
    self->in_json_list = false;
  }
  return enter_call(self, cursor, look);
}

match_result call_parser_open(call_parser *self, reply_cursor *cursor, call_place place) {
  const tool_call_format *format = self->format;
  if (!format || !self->options->tool_count) return NO_MATCH;
  if (place == IN_REASONING) {
    bool may_open = format->ends_reasoning && !self->options->constrained;
    return may_open ? open_with(self, cursor, format->open) : NO_MATCH;
  }
  match_result result = NO_MATCH;
  if (!format->is_bare || place == AT_START_OF_TEXT) result = open_with(self, cursor, format->open);
  return result == NO_MATCH && format->other_open ? open_with(self, cursor, format->other_open)
                                                  : result;
}

// ---- Steps. Each returns MATCH to go on, MAY_MATCH for more text, or NO_MATCH for malformed text.

static match_result step_member(call_parser *self, reply_cursor *cursor) {
  reply_cursor look = *cursor;
  skip_space(&look);
  if (take_optional(&look, SPAN("}"))) {
    if (!self->tool) return NO_MATCH;
    if (!self->has_arguments) append_span(&self->arguments, SPAN("{}"));
    self->state = CALL_CLOSING;
    return advance_to(cursor, look);
  }
  take_optional(&look, SPAN(","));
  skip_space(&look);
  expect(&look, "\"");
  span key = expect_run(&look, TOOL_NAME_BYTES, TOOL_NAME_LIMIT_BYTES);
  expect(&look, "\" :");
  skip_space(&look);
  if (look.match != MATCH) return look.match;

  json_reader_reset(&self->json);
  if (spans_equal(key, SPAN("name")) && !self->tool) {
    expect(&look, "\"");
    const reply_tool *tool = expect_tool(self, &look);
    expect(&look, "\"");
    if (look.match == MATCH) name_call(self, tool);
  } else if (spans_equal(key, SPAN("arguments")) || spans_equal(key, SPAN("parameters"))) {
    if (self->has_arguments) return NO_MATCH;
    if (!take_optional(&look, SPAN("null")) && look.match == MATCH) self->state = CALL_ARGUMENTS;
  } else if (self->tool || spans_equal(key, SPAN("type")) || spans_equal(key, SPAN("id"))) {
    self->state = CALL_IGNORED;
  } else {
    return NO_MATCH;
  }
  return advance_to(cursor, look);
}

static match_result step_ignored(call_parser *self, reply_cursor *cursor) {
  size_t kept = self->arguments.count;
  match_result result = read_json(&self->json, cursor, &self->arguments);
  self->arguments.count = kept;
  if (result == MATCH) self->state = CALL_MEMBERS;
  return result;
}

// Replaces arguments that are a JSON string by its contents. Returns false unless those are a JSON
// object.
static bool unquote_arguments(call_parser *self) {
  json_t *quoted = json_loadb(self->arguments.items, self->arguments.count, JSON_DECODE_ANY, NULL);
  span text = trimmed(span_of_json(quoted));
  bool is_object = text.size && *text.bytes == '{' && is_json(text);
  if (is_object) {
    self->arguments.count = 0;
    append_span(&self->arguments, text);
  }
  json_decref(quoted);
  self->is_quoted = false;
  return is_object;
}

static match_result step_json_arguments(call_parser *self, reply_cursor *cursor) {
  if (self->json.scanner.state == SCAN_VALUE && !self->json.scanner.closers.count) {
    drop_space(cursor);
    if (cursor->at == cursor->size) return MAY_MATCH;
    self->is_quoted = cursor->bytes[cursor->at] == '"';
    if (!self->is_quoted && cursor->bytes[cursor->at] != '{') return NO_MATCH;
  }
  match_result result = read_json(&self->json, cursor, &self->arguments);
  return result == MATCH && self->is_quoted && !unquote_arguments(self) ? NO_MATCH : result;
}

static match_result step_arguments(call_parser *self, reply_cursor *cursor, bool is_cut) {
  bool may_end = cursor->is_final && !is_cut;
  match_result result = self->format->syntax == ARGUMENTS_TAGGED
                            ? read_tagged(&self->tagged, cursor, may_end, &self->arguments)
                            : step_json_arguments(self, cursor);
  if (result != MATCH) return result;
  self->has_arguments = true;
  self->state = self->format->is_json_object ? CALL_MEMBERS : CALL_CLOSING;
  return MATCH;
}

// The marker after a call, or after a JSON list of them. It may be empty.
static span closing_marker(const tool_call_format *format) {
  return trimmed(
      span_of_text(format->after_arguments + (format->is_json_object ? strlen("}") : 0)));
}

// Consumes a closing marker if it is there. The start of one is enough if the reply ends within it.
static match_result take_closing(reply_cursor *cursor, span marker) {
  if (!marker.size) return NO_MATCH;
  reply_cursor look = *cursor;
  look.is_final = false;
  skip_space(&look);
  expect_phrase(&look, marker);
  if (look.match == MAY_MATCH && cursor->is_final) look.match = MATCH;
  return advance_to(cursor, look);
}

static match_result step_closing(call_parser *self, reply_cursor *cursor) {
  const tool_call_format *format = self->format;
  match_result result = self->in_json_list ? MATCH : take_closing(cursor, closing_marker(format));
  if (result == NO_MATCH && !format->is_json_object) {
    result = take_closing(cursor, first_line(format->after_arguments));
  }
  if (result == MAY_MATCH) return result;
  end_call(self, true, false);
  return MATCH;
}

// Passes the rest of the arguments on unchanged, up to the closing marker or, if the format has
// none, up to the next special token.
static match_result step_malformed(call_parser *self, reply_cursor *cursor) {
  span marker = closing_marker(self->format);
  size_t start = cursor->at;
  match_result end = NO_MATCH;
  reply_cursor look = *cursor;
  for (; cursor->at < cursor->size; cursor->at++) {
    look = after_phrase(*cursor, marker);
    end = marker.size || cursor->origins[cursor->at] == FROM_SPECIAL ? look.match : NO_MATCH;
    if (end != NO_MATCH) break;
  }
  append_visible(&self->arguments, cursor, start, cursor->at);
  if (end != MATCH) return MAY_MATCH;
  append_visible(&self->source, cursor, start, look.at);
  end_call(self, false, false);
  return advance_to(cursor, look);
}

static match_result step_listed(call_parser *self, reply_cursor *cursor) {
  const tool_call_format *format = self->format;
  match_result result = NO_MATCH;
  if (format->is_json_object) {
    reply_cursor look = *cursor;
    skip_space(&look);
    expect_one_of(&look, ",;");
    result = enter_call(self, cursor, look);
  } else if (*format->close) {
    result = enter_call(self, cursor, *cursor);
  }
  if (result != NO_MATCH) return result;
  if (self->in_json_list) {
    if (take_closing(cursor, SPAN("]")) == MAY_MATCH) return MAY_MATCH;
    self->in_json_list = false;
    return MATCH;
  }
  span marker = format->is_json_object ? closing_marker(format) : span_of_text(format->close);
  if (take_closing(cursor, marker) == MAY_MATCH) return MAY_MATCH;
  self->state = CALL_NONE;
  return MATCH;
}

static match_result step(call_parser *self, reply_cursor *cursor, bool is_cut) {
  size_t start = cursor->at;
  call_state before = self->state;
  match_result result = before == CALL_MEMBERS     ? step_member(self, cursor)
                        : before == CALL_IGNORED   ? step_ignored(self, cursor)
                        : before == CALL_ARGUMENTS ? step_arguments(self, cursor, is_cut)
                        : before == CALL_MALFORMED ? step_malformed(self, cursor)
                        : before == CALL_CLOSING   ? step_closing(self, cursor)
                                                   : step_listed(self, cursor);
  bool is_same_call =
      before != CALL_LISTED && self->state != CALL_LISTED && self->state != CALL_NONE;
  if (is_same_call) append_visible(&self->source, cursor, start, cursor->at);
  return result;
}

span call_parser_read(call_parser *self, reply_cursor *cursor, bool is_cut) {
  while (self->state != CALL_NONE) {
    match_result result = step(self, cursor, is_cut);
    if (result == MATCH) continue;
    if (result == MAY_MATCH && !cursor->is_final) break;
    if (!self->tool) {
      self->state = CALL_NONE;
      return span_of(&self->source);
    }
    if (self->has_arguments) {
      self->state = CALL_CLOSING;  // only the object around the arguments is malformed
    } else if (result == NO_MATCH) {
      self->is_quoted = false;
      self->state = CALL_MALFORMED;
    } else {
      end_call(self, false, is_cut);
    }
  }
  if (self->state != CALL_NONE) send_arguments(self);
  return SPAN("");
}
