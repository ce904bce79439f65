// The conversation of /v1/responses.
#include "front/api/constraints.h"
#include "front/api/requests.h"

typedef struct {
  chat_request *chat;
  tool_filter filter;
  json_t *namespaces;
} reader;

// The name that the model knows a tool by: a new reference, or NULL.
static json_t *full_name(const json_t *namespace, json_t *name) {
  if (is_blank(namespace) || !name) return json_incref(name);
  return json_sprintf("%s.%s", json_string_value(namespace), json_string_value(name));
}

static json_t *full_name_in(const fields *from) {
  return full_name(string_field(from, "namespace"), string_field(from, "name"));
}

// ---- Tools

static void read_tools(reader *self, const fields *from, const json_t *namespace) {
  const json_t *tools = list_field(from, "tools");
  for (size_t i = 0; i < json_array_size(tools); i++) {
    fields tool = fields_within(from, json_array_get(tools, i), "a tool");
    const json_t *type = string_field(&tool, "type");
    if (is_word(type, "namespace")) {
      read_tools(self, &tool, string_field(&tool, "name"));
    } else if (!type || is_word(type, "function") || is_word(type, "custom")) {
      json_t *name = full_name(namespace, string_field(&tool, "name"));
      if (!name) fields_refuse(from, "a tool has no name");
      add_flat_tool(self->chat, &self->filter, name, &tool,
                    is_word(type, "custom") ? NULL : "parameters");
      if (!is_blank(namespace)) {
        json_object_set_new(self->namespaces, json_string_value(name),
                            json_integer((json_int_t)strlen(json_string_value(namespace))));
      }
      json_decref(name);
    } else {
      note_passed_over("hosted tool", json_string_value(type));
    }
  }
}

static void read_tool_choice(reader *self, const fields *body) {
  json_t *given = any_field(body, "tool_choice");
  if (!json_object_size(given)) {
    choose_tools(self->chat, &self->filter, body, given);
    return;
  }
  fields choice = fields_within(body, given, "tool_choice");
  if (!is_word(any_field(&choice, "type"), "allowed_tools")) {
    json_t *name = full_name_in(&choice);
    require_tool(self->chat, body, name);
    json_decref(name);
    return;
  }
  choose_tools(self->chat, &self->filter, body, string_field(&choice, "mode"));
  self->filter.allowed = json_object();
  const json_t *listed = list_field(&choice, "tools");
  for (size_t i = 0; i < json_array_size(listed); i++) {
    fields tool = fields_within(body, json_array_get(listed, i), "a tool");
    json_t *name = full_name_in(&tool);
    json_object_set(self->filter.allowed, json_string_value(name), json_true());
    json_decref(name);
  }
}

// ---- Items. Consecutive items of the assistant make one message, as the model wrote them.

static void read_message(reader *self, const fields *item) {
  const json_t *role = string_field(item, "role");
  if (is_word(role, "assistant")) {
    add_content(self->chat, continue_message(self->chat, "assistant"), "", item, "content");
  } else {
    add_content(self->chat, add_message(self->chat, view_string(role)), "\n", item, "content");
  }
}

static void read_reasoning(reader *self, const fields *item) {
  const json_t *parts = list_field(item, "content");
  if (is_blank(parts)) parts = list_field(item, "summary");
  for (size_t i = 0; i < json_array_size(parts); i++) {
    fields part = fields_within(item, json_array_get(parts, i), "a part of reasoning");
    add_text(&continue_message(self->chat, "assistant")->reasoning, "",
             view_string(string_field(&part, "text")));
  }
}

static void read_call(reader *self, const fields *item, bool is_custom) {
  json_t *name = full_name_in(item);
  add_call(continue_message(self->chat, "assistant"), string_field(item, "call_id"), name,
           any_field(item, is_custom ? "input" : "arguments"))
      ->custom = is_custom;
  json_decref(name);
}

static void read_item(reader *self, const fields *item) {
  const json_t *type = string_field(item, "type");
  if (is_word(type, "message") || (!type && any_field(item, "role"))) {
    read_message(self, item);
  } else if (is_word(type, "reasoning")) {
    read_reasoning(self, item);
  } else if (is_word(type, "function_call") || is_word(type, "custom_tool_call")) {
    read_call(self, item, is_word(type, "custom_tool_call"));
  } else if (is_word(type, "function_call_output") || is_word(type, "custom_tool_call_output")) {
    chat_message *result = add_message(self->chat, byte_string_of("tool"));
    result->tool_call_id = copy_string(string_field(item, "call_id"));
    add_content(self->chat, result, "\n", item, "output");
  } else if (is_word(type, "additional_tools")) {
    read_tools(self, item, NULL);
  } else if (!type || is_word(type, "item_reference") || is_word(type, "compaction")) {
    fields_refuse(item,
                  "Sheaf stores nothing, so an input item must hold its own content: set "
                  "store to false in the client");
  } else {
    note_passed_over("input item", json_string_value(type));
  }
}

static void read_input(reader *self, const fields *body) {
  if (!is_blank(any_field(body, "instructions"))) {
    add_content(self->chat, add_message(self->chat, byte_string_of("system")), "\n", body,
                "instructions");
  }
  json_t *input = any_field(body, "input");
  if (json_is_string(input)) {
    add_content(self->chat, add_message(self->chat, byte_string_of("user")), "\n", body, "input");
    return;
  }
  for (size_t i = 0; i < json_array_size(list_field(body, "input")); i++) {
    fields item = fields_within(body, json_array_get(input, i), "an input item");
    read_item(self, &item);
  }
  if (!self->chat->n_messages) fields_refuse(body, "input must be text, or list at least one item");
}

chat_request *read_responses_conversation(const fields *body, json_t *namespaces) {
  reader self = {NEW_MESSAGE(chat), .namespaces = namespaces};
  read_tool_choice(&self, body);
  read_tools(&self, body, NULL);
  self.chat->one_tool_call = !flag_field(body, "parallel_tool_calls", true);
  read_input(&self, body);
  json_decref(self.filter.allowed);

  fields text = object_field(body, "text"), format = object_field(&text, "format"),
         reasoning = object_field(body, "reasoning");
  self.chat->json_schema = read_format(&format, &format);
  self.chat->reasoning_effort = copy_string(string_field(&reasoning, "effort"));
  read_template_arguments(self.chat, body, NULL);
  return self.chat;
}
