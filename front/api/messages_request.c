// The conversation of /v1/messages.
#include "front/api/constraints.h"
#include "front/api/errors.h"
#include "front/api/requests.h"

// A block that only Anthropic's servers write: for their hosted tools, or redacted reasoning.
static bool is_hosted_block(const json_t *type) {
  const char *name = json_string_value(type);
  return is_word(type, "redacted_thinking") ||
         (name && (strstr(name, "_tool_use") || strstr(name, "_tool_result")));
}

static void read_assistant_block(chat_request *chat, const fields *from, json_t *given) {
  chat_message *turn = continue_message(chat, "assistant");
  fields block = {given, .fault = from->fault};
  const json_t *type = any_field(&block, "type");
  if (is_word(type, "thinking")) {
    add_text(&turn->reasoning, "", view_string(string_field(&block, "thinking")));
  } else if (is_word(type, "tool_use")) {
    add_call(turn, string_field(&block, "id"), string_field(&block, "name"),
             any_field(&block, "input"));
  } else if (is_hosted_block(type)) {
    note_passed_over("content block", json_string_value(type));
  } else {
    add_part(chat, turn, "", from, given);
  }
}

// Each of a tool's results is a message of its own.
static void read_block(chat_request *chat, const char *role, const fields *from, json_t *given) {
  fields block = {given, .fault = from->fault};
  if (is_word(any_field(&block, "type"), "tool_result")) {
    chat_message *result = add_message(chat, byte_string_of("tool"));
    result->tool_call_id = copy_string(string_field(&block, "tool_use_id"));
    add_content(chat, result, "\n", &block, "content");
  } else if (strcmp(role, "assistant") == 0) {
    read_assistant_block(chat, from, given);
  } else {
    add_part(chat, continue_message(chat, role), "\n", from, given);
  }
}

// Messages of one role that follow one another are one turn.
static void read_message(chat_request *chat, fields from) {
  const json_t *role = string_field(&from, "role");
  if (!is_word(role, "user") && !is_word(role, "assistant") && !is_word(role, "system")) {
    fields_refuse(&from, "a message's role must be user, assistant or system");
    return;
  }
  json_t *content = any_field(&from, "content");
  if (!json_array_size(content)) {
    add_content(chat, continue_message(chat, json_string_value(role)), "\n", &from, "content");
  }
  for (size_t i = 0; i < json_array_size(content); i++) {
    read_block(chat, json_string_value(role), &from, json_array_get(content, i));
  }
}

static void read_tools(chat_request *chat, const fields *body) {
  tool_filter filter = {0};
  fields choice = object_field(body, "tool_choice");
  const json_t *mode = string_field(&choice, "type"), *tools = list_field(body, "tools");
  if (is_word(mode, "tool")) {
    require_tool(chat, body, string_field(&choice, "name"));
  } else {
    choose_tools(chat, &filter, body, mode);
  }
  chat->one_tool_call = flag_field(&choice, "disable_parallel_tool_use", false);
  for (size_t i = 0; i < json_array_size(tools); i++) {
    fields tool = fields_within(body, json_array_get(tools, i), "a tool");
    const json_t *type = string_field(&tool, "type");
    if (type && !is_word(type, "custom")) {
      note_passed_over("hosted tool", json_string_value(type));
    } else {
      add_flat_tool(chat, &filter, string_field(&tool, "name"), &tool, "input_schema");
    }
  }
}

static void read_output(chat_request *chat, const fields *body) {
  fields output = object_field(body, "output_config"), thinking = object_field(body, "thinking");
  fields format = any_field(&output, "format") ? object_field(&output, "format")
                                               : object_field(body, "output_format");
  chat->json_schema = read_format(&format, &format);
  chat->reasoning_effort = copy_string(string_field(&output, "effort"));
  const json_t *mode = string_field(&thinking, "type");
  read_template_arguments(chat, body, mode ? json_boolean(!is_word(mode, "disabled")) : NULL);
}

chat_request *read_messages_conversation(const fields *body) {
  chat_request *chat = NEW_MESSAGE(chat);
  // Such a request holds only the end of its conversation.
  fields thread = object_field(body, "thread");
  if (is_word(any_field(&thread, "type"), "continue")) fields_refuse(body, THREAD_REFUSAL);
  if (!is_blank(any_field(body, "system"))) {
    add_content(chat, add_message(chat, byte_string_of("system")), "\n", body, "system");
  }
  const json_t *messages = list_field(body, "messages");
  if (!json_array_size(messages)) fields_refuse(body, "messages must list at least one");
  for (size_t i = 0; i < json_array_size(messages); i++) {
    read_message(chat, fields_within(body, json_array_get(messages, i), "a message"));
  }
  const chat_message *last = chat->n_messages ? chat->messages[chat->n_messages - 1] : NULL;
  chat->continue_final_message =
      last && byte_string_equals(last->role, "assistant") && !last->n_tool_calls;
  read_tools(chat, body);
  read_output(chat, body);
  return chat;
}
