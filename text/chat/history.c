#include "text/chat/history.h"

#include "text/chat/chat_style.h"
#include "text/chat/marked_text.h"
#include "text/tokenizer/json_fields.h"

bool is_role(span word) {
  static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
  for (size_t i = 0; i < COUNT_OF(roles); i++) {
    if (spans_equal(word, span_of_text(roles[i]))) return true;
  }
  return false;
}

// Frees `text`.
static void set_text(json_t *message, const char *key, byte_array text) {
  json_object_set_new(message, key, json_stringn_nocheck(text.count ? text.items : "", text.count));
  free(text.items);
}

// Releases `items`.
static void replace_items(json_t *list, json_t *items) {
  json_array_clear(list);
  json_array_extend(list, items);
  json_decref(items);
}

// ---- Roles

static status adapt_roles(const chat_style *style, json_t *messages) {
  size_t index;
  json_t *message;
  json_array_foreach(messages, index, message) {
    if (!is_role(text_field(message, "role"))) {
      return failure(STATUS_INVALID_ARGUMENT,
                     "message %zu: the role must be system, developer, user, assistant or tool",
                     index);
    }
    if (json_is_array(json_object_get(message, "content")) && !field_is(message, "role", "user") &&
        !field_is(message, "role", "tool")) {
      return failure(STATUS_INVALID_ARGUMENT,
                     "message %zu: only a user's or a tool's message may have images", index);
    }
    if (!style->knows_developer && field_is(message, "role", "developer")) {
      json_object_set_new(message, "role", json_string("system"));
    }
  }
  return ok();
}

static bool instructs(const json_t *message) {
  return field_is(message, "role", "system") || field_is(message, "role", "developer");
}

// The system and developer messages at the start are joined into one. Later ones stay in place as
// user messages, so that the prompt before them still hits the prefix cache.
static void keep_one_system_message(json_t *messages) {
  json_t *kept = json_array(), *first = json_array_get(messages, 0);
  json_array_append(kept, first);
  size_t index = 0;
  byte_array joined = {0};
  for (; instructs(json_array_get(messages, index)); index++) {
    if (index) append_span(&joined, SPAN("\n\n"));
    append_span(&joined, text_field(json_array_get(messages, index), "content"));
  }
  if (index) set_text(first, "content", joined);
  for (index += !index; index < json_array_size(messages); index++) {
    json_t *message = json_array_get(messages, index);
    if (instructs(message)) json_object_set_new(message, "role", json_string("user"));
    json_array_append(kept, message);
  }
  replace_items(messages, kept);
}

// ---- Tool calls

static json_t *name_of(const json_t *call) {
  return json_object_get(json_object_get(call, "function"), "name");
}

static void adapt_id(call_id_form form, json_t *call, size_t number) {
  if (form == CALL_IDS_NAME_AND_NUMBER) {
    json_object_set_new(call, "id",
                        json_sprintf("functions.%s:%zu", json_string_value(name_of(call)), number));
  } else if (form == CALL_IDS_NINE_CHARACTERS && text_field(call, "id").size != 9) {
    json_object_set_new(call, "id", json_sprintf("%09zu", number));
  }
}

// Gives each call an id of the template's form, and each result that id and the tool's name.
static void link_results(call_id_form form, json_t *messages) {
  json_t *calls_by_id = json_object(), *message, *call;
  size_t index, position, number = 0;
  json_array_foreach(messages, index, message) {
    json_array_foreach(json_object_get(message, "tool_calls"), position, call) {
      span id = text_field(call, "id");
      if (id.size) json_object_setn(calls_by_id, id.bytes, id.size, call);
      adapt_id(form, call, number++);
    }
    span id = text_field(message, "tool_call_id");
    call = json_object_getn(calls_by_id, id.bytes, id.size);
    if (!call) continue;
    json_object_set(message, "tool_call_id", json_object_get(call, "id"));
    if (!json_object_get(message, "name")) json_object_set(message, "name", name_of(call));
  }
  json_decref(calls_by_id);
}

// Splits the message at `index` into one message for each call, each followed by its result.
// Returns the index after the results.
static size_t add_calls_one_by_one(const json_t *messages, size_t index, json_t *out) {
  json_t *message = json_array_get(messages, index++), *results = json_object(),
         *others = json_array(), *call;
  for (; field_is(json_array_get(messages, index), "role", "tool"); index++) {
    json_t *result = json_array_get(messages, index);
    const char *id = text_field(result, "tool_call_id").bytes;
    if (json_object_get(results, id) || json_object_set(results, id, result) != 0) {
      json_array_append(others, result);
    }
  }
  json_t *calls = json_incref(json_object_get(message, "tool_calls"));
  size_t position;
  json_array_foreach(calls, position, call) {
    json_t *turn =
        position ? json_pack("{ss ss}", "role", "assistant", "content", "") : json_incref(message);
    json_object_set_new(turn, "tool_calls", json_pack("[O]", call));
    json_array_append_new(out, turn);
    const char *id = text_field(call, "id").bytes;
    if (json_array_append(out, json_object_get(results, id)) == 0) json_object_del(results, id);
  }
  const char *id;
  json_object_foreach(results, id, call) json_array_append(out, call);
  json_array_extend(out, others);
  json_decref(calls);
  json_decref(results);
  json_decref(others);
  return index;
}

static void keep_one_call_each(json_t *messages) {
  json_t *split = json_array();
  for (size_t index = 0; index < json_array_size(messages);) {
    json_t *message = json_array_get(messages, index);
    if (json_array_size(json_object_get(message, "tool_calls")) > 1) {
      index = add_calls_one_by_one(messages, index, split);
    } else {
      json_array_append(split, message);
      index++;
    }
  }
  replace_items(messages, split);
}

// Any text beside calls becomes a message of its own before them.
static void give_calls_null_content(json_t *messages) {
  json_t *split = json_array(), *message;
  size_t index;
  json_array_foreach(messages, index, message) {
    if (field_is(message, "role", "assistant") && json_object_get(message, "tool_calls")) {
      json_t *content = json_object_get(message, "content");
      if (json_string_length(content)) {
        json_array_append_new(split, json_pack("{ss sO}", "role", "assistant", "content", content));
      }
      json_object_set_new(message, "content", json_null());
    }
    json_array_append(split, message);
  }
  replace_items(messages, split);
}

// Reduces a tool result's content to its text, and appends its images to `images`.
static void take_images(json_t *result, json_t *images) {
  json_t *parts = json_object_get(result, "content"), *part;
  if (!json_is_array(parts)) return;
  byte_array text = {0};
  size_t index;
  json_array_foreach(parts, index, part) {
    span more = text_field(part, "text");
    if (text.count && more.size) ARRAY_PUSH(&text, '\n');
    append_span(&text, more);
    if (field_is(part, "type", "image")) json_array_append(images, part);
  }
  set_text(result, "content", text);
}

// The images of a run of results go in a user's message after it.
static void move_tool_images(json_t *messages) {
  json_t *moved = json_array(), *images = json_array(), *message;
  size_t index;
  json_array_foreach(messages, index, message) {
    json_array_append(moved, message);
    if (field_is(message, "role", "tool")) take_images(message, images);
    if (!json_array_size(images) || field_is(json_array_get(messages, index + 1), "role", "tool"))
      continue;
    json_array_append_new(moved, json_pack("{ss so}", "role", "user", "content", images));
    images = json_array();
  }
  json_decref(images);
  replace_items(messages, moved);
}

void list_image_numbers(const json_t *messages, image_numbers *out) {
  json_t *message, *part;
  size_t index, position;
  json_array_foreach(messages, index, message) {
    json_array_foreach(json_object_get(message, "content"), position, part) {
      const json_t *number = json_object_get(part, IMAGE_NUMBER_KEY);
      if (number) ARRAY_PUSH(out, (int)json_integer_value(number));
    }
  }
}

// Appends a message's calls to its content, in the model's own format. Content cannot hold control
// tokens, so this prefers `other_open`, which is plain text.
static void write_calls_as_content(const tool_call_format *format, json_t *message) {
  json_t *calls = json_object_get(message, "tool_calls"), *call;
  if (!json_array_size(calls)) return;
  byte_array text = {0};
  append_span(&text, text_field(message, "content"));
  append_unmarked(&text,
                  format->other_open && !format->is_bare ? format->other_open : format->open);
  size_t index;
  json_array_foreach(calls, index, call) {
    if (index && format->between) append_unmarked(&text, format->between);
    append_unmarked(&text, format->before_name);
    append_span(&text, span_of_json(name_of(call)));
    append_unmarked(&text, format->after_name);
    char *arguments =
        json_dumps(json_object_get(json_object_get(call, "function"), "arguments"), 0);
    append_span(&text, span_of_text(arguments));
    free(arguments);
    append_unmarked(&text, format->after_arguments);
  }
  append_unmarked(&text, format->close);
  set_text(message, "content", text);
}

// gpt-oss's template refuses an assistant message whose text contains a harmony header, as a reply
// about that format might. A space after the marker avoids that.
static void break_up_headers(json_t *message, const char *key) {
  static const char marker[] = "<|channel|>";
  span rest = text_field(message, key);
  if (!span_find(rest, marker)) return;
  byte_array text = {0};
  for (const char *found; (found = span_find(rest, marker));) {
    size_t size = found - rest.bytes + strlen(marker);
    append_span(&text, span_slice(rest, 0, size));
    ARRAY_PUSH(&text, ' ');
    rest = span_slice(rest, size, rest.size);
  }
  append_span(&text, rest);
  set_text(message, key, text);
}

// If a message has no reasoning_content, templates treat everything before a "</think>" in its
// content as reasoning, and drop it. That is right only if the content starts with "<think>", so
// any other such message gets an empty reasoning_content.
static void keep_text_before_closing_tag(json_t *message) {
  span content = text_field(message, "content");
  if (span_find(content, "</think>") && span_find(content, "<think>") != content.bytes) {
    json_object_update_missing_new(message, json_pack("{ss}", "reasoning_content", ""));
  }
}

status adapt_history(const chat_style *style, json_t *messages) {
  if (!json_array_size(messages)) return failure(STATUS_INVALID_ARGUMENT, "there are no messages");
  TRY(adapt_roles(style, messages));
  if (style->loses_late_system) keep_one_system_message(messages);
  const tool_call_format *format = style->calls;
  link_results(format ? format->ids : CALL_IDS_ANY, messages);
  if (format && !format->between) keep_one_call_each(messages);
  if (style->loses_tool_images) move_tool_images(messages);
  if (style->loses_calls_beside_content) give_calls_null_content(messages);
  size_t index;
  json_t *message;
  json_array_foreach(messages, index, message) {
    if (format && format->syntax == ARGUMENTS_JSON && !style->knows_tool_calls) {
      write_calls_as_content(format, message);
    }
    if (!style->reasoning || !field_is(message, "role", "assistant")) continue;
    keep_text_before_closing_tag(message);
    if (style->reasoning->has_headers) {
      break_up_headers(message, "content");
      break_up_headers(message, "thinking");
    }
  }
  return ok();
}
