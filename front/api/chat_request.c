// The conversation of /v1/chat/completions.
#include "front/api/constraints.h"
#include "front/api/requests.h"

// A tool, a tool call and a tool_choice all have the form {"type": T, T: {...}}. This returns the
// inner object.
static fields typed_members(const fields *outer, bool *out_is_custom) {
  const json_t *type = string_field(outer, "type");
  *out_is_custom = is_word(type, "custom");
  if (!is_blank(type) && !*out_is_custom && !is_word(type, "function")) {
    fields_refuse(outer, "only tools of type \"function\" or \"custom\" are supported");
  }
  return object_field(outer, *out_is_custom ? "custom" : "function");
}

static void read_call(chat_message *to, fields from) {
  bool is_custom;
  fields called = typed_members(&from, &is_custom);
  if (!called.object) fields_refuse(&from, "a tool call has no function");
  add_call(to, string_field(&from, "id"), string_field(&called, "name"),
           any_field(&called, is_custom ? "input" : "arguments"))
      ->custom = is_custom;
}

// Clients send back the messages that they got, so a message's unknown fields are ignored.
static void read_message(chat_request *chat, fields from) {
  static const char *const unsupported[] = {"audio", "function_call", "images"};
  for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
    if (!is_blank(any_field(&from, unsupported[i]))) {
      fields_refuse(&from, "a message's \"%s\" is not supported", unsupported[i]);
    }
  }
  chat_message *added = add_message(chat, view_string(string_field(&from, "role")));
  const json_t *reasoning = string_field(&from, "reasoning"),
               *calls = list_field(&from, "tool_calls");
  add_content(chat, added, "\n", &from, "content");
  added->reasoning =
      copy_string(is_blank(reasoning) ? string_field(&from, "reasoning_content") : reasoning);
  added->tool_call_id = copy_string(string_field(&from, "tool_call_id"));
  added->name = copy_string(string_field(&from, "name"));
  for (size_t i = 0; i < json_array_size(calls); i++) {
    read_call(added, fields_within(&from, json_array_get(calls, i), "a tool call"));
  }
}

static const json_t *name_of(const fields *body, json_t *tool) {
  bool is_custom;
  fields outer = fields_within(body, tool, "a tool"), members = typed_members(&outer, &is_custom);
  return string_field(&members, "name");
}

static void read_tool_choice(chat_request *chat, tool_filter *filter, const fields *body) {
  json_t *choice = any_field(body, "tool_choice");
  if (is_word(json_object_get(choice, "type"), "allowed_tools")) {
    fields subset = fields_within(body, json_object_get(choice, "allowed_tools"), "allowed_tools");
    const json_t *listed = list_field(&subset, "tools");
    if (!listed) fields_refuse(body, "allowed_tools must list tools");
    filter->allowed = json_object();
    for (size_t i = 0; i < json_array_size(listed); i++) {
      const json_t *name = name_of(body, json_array_get(listed, i));
      json_object_set(filter->allowed, json_string_value(name), json_true());
    }
    choose_tools(chat, filter, body, string_field(&subset, "mode"));
  } else if (json_object_size(choice)) {
    require_tool(chat, body, name_of(body, choice));
  } else {
    choose_tools(chat, filter, body, choice);
  }
}

static void read_tools(chat_request *chat, const fields *body) {
  tool_filter filter = {0};
  read_tool_choice(chat, &filter, body);
  chat->one_tool_call = !flag_field(body, "parallel_tool_calls", true);
  const json_t *tools = list_field(body, "tools");
  for (size_t i = 0; i < json_array_size(tools); i++) {
    json_t *tool = json_array_get(tools, i);
    add_tool(chat, &filter, name_of(body, tool), tool);
  }
  json_decref(filter.allowed);
}

chat_request *read_chat_conversation(const fields *body) {
  chat_request *chat = NEW_MESSAGE(chat);
  const json_t *messages = list_field(body, "messages");
  if (!json_array_size(messages)) fields_refuse(body, "messages must list at least one");
  for (size_t i = 0; i < json_array_size(messages); i++) {
    read_message(chat, fields_within(body, json_array_get(messages, i), "a message"));
  }
  read_tools(chat, body);
  read_chat_constraint(chat, body);
  chat->reasoning_effort = copy_string(string_field(body, "reasoning_effort"));
  read_template_arguments(chat, body, NULL);
  chat->omit_generation_prompt = !flag_field(body, "add_generation_prompt", true);
  chat->continue_final_message = flag_field(body, "continue_final_message", false);
  return chat;
}
