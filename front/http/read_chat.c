#include "front/http/read_chat.h"

#include "text/span.h"

// A string, or a list of text parts, which become lines.
static byte_string read_content(const fields *from) {
  const json_t *content = any_field(from, "content");
  if (!json_is_array(content)) return copy_string(string_field(from, "content"));
  byte_array text = {0};
  for (size_t i = 0; i < json_array_size(content); i++) {
    fields part = fields_within(from, json_array_get(content, i), "a part of a message's content");
    const json_t *type = string_field(&part, "type");
    const json_t *words = string_field(&part, is_word(type, "refusal") ? "refusal" : "text");
    if (type && !is_word(type, "text") && !is_word(type, "refusal")) {
      fields_refuse(from, "content of type \"%.40s\" is not supported: Sheaf takes only text",
                    json_string_value(type));
    }
    if (!words) fields_refuse(from, "a part of a message's content has no text");
    if (i) ARRAY_PUSH(&text, '\n');
    ARRAY_APPEND(&text, json_string_value(words), json_string_length(words));
  }
  return (byte_string){.len = text.count, .data = (uint8_t *)text.items};
}

static Sheaf__V1__ToolCall *read_call(fields from) {
  Sheaf__V1__ToolCall *made = NEW_MESSAGE(tool_call);
  fields function = object_field(&from, "function");
  if (!function.object) fields_refuse(&from, "a tool call has no function");
  const json_t *arguments = any_field(&function, "arguments");
  made->id = copy_string(string_field(&from, "id"));
  made->name = copy_string(string_field(&function, "name"));
  made->arguments = json_is_string(arguments) ? copy_string(arguments) : copy_as_json(arguments);
  return made;
}

// Clients send back the messages that they got, so a message's unknown fields are let pass.
static Sheaf__V1__ChatMessage *read_message(fields from) {
  static const char *const unsupported[] = {"audio", "function_call", "images"};
  for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
    if (any_field(&from, unsupported[i])) {
      fields_refuse(&from, "a message's \"%s\" is not supported", unsupported[i]);
    }
  }
  Sheaf__V1__ChatMessage *made = NEW_MESSAGE(chat_message);
  const json_t *reasoning = string_field(&from, "reasoning"),
               *calls = list_field(&from, "tool_calls");
  made->role = copy_string(string_field(&from, "role"));
  made->content = read_content(&from);
  made->reasoning = copy_string(reasoning ? reasoning : string_field(&from, "reasoning_content"));
  made->tool_call_id = copy_string(string_field(&from, "tool_call_id"));
  made->name = copy_string(string_field(&from, "name"));
  made->tool_calls = NEW_ARRAY(Sheaf__V1__ToolCall *, json_array_size(calls));
  for (size_t i = 0; i < json_array_size(calls); i++) {
    made->tool_calls[made->n_tool_calls++] =
        read_call(fields_within(&from, json_array_get(calls, i), "a tool call"));
  }
  return made;
}

static const json_t *name_of(const fields *body, json_t *tool) {
  fields outer = fields_within(body, tool, "a tool"), function = object_field(&outer, "function");
  if (!is_word(any_field(&outer, "type"), "function")) {
    fields_refuse(body, "only tools of type \"function\" are supported");
  }
  return string_field(&function, "name");
}

static bool is_listed(const fields *body, const json_t *tools, const json_t *name) {
  for (size_t i = 0; i < json_array_size(tools); i++) {
    if (json_equal(name_of(body, json_array_get(tools, i)), name)) return true;
  }
  return false;
}

// The model is shown only the tools that it may call, but with one by name it is shown them all.
static void read_tools(const fields *body, Sheaf__V1__Chat *chat) {
  enum { ALLOWED_LIMIT = 128 };
  json_t *tools = list_field(body, "tools"), *choice = any_field(body, "tool_choice"),
         *allowed = NULL;
  if (is_word(json_object_get(choice, "type"), "allowed_tools")) {
    fields subset = fields_within(body, json_object_get(choice, "allowed_tools"), "allowed_tools");
    allowed = list_field(&subset, "tools");
    choice = string_field(&subset, "mode");
    if (!allowed || json_array_size(allowed) > ALLOWED_LIMIT) {
      fields_refuse(body, "allowed_tools must list at most %d tools", ALLOWED_LIMIT);
      return;
    }
  }
  if (json_is_object(choice)) {
    chat->required_tool = copy_string(name_of(body, choice));
    if (!chat->required_tool.len) fields_refuse(body, "tool_choice names no function");
  } else if (choice && !is_word(choice, "none") && !is_word(choice, "auto") &&
             !is_word(choice, "required")) {
    fields_refuse(body, "tool_choice must be \"none\", \"auto\", \"required\" or an object");
  }
  chat->require_tool_call = is_word(choice, "required");
  chat->one_tool_call = !flag_field(body, "parallel_tool_calls", true);
  chat->tools = NEW_ARRAY(byte_string, json_array_size(tools));
  for (size_t i = 0; i < json_array_size(tools) && !is_word(choice, "none"); i++) {
    const json_t *name = name_of(body, json_array_get(tools, i));
    if (allowed && !is_listed(body, allowed, name)) continue;
    chat->tools[chat->n_tools++] = copy_as_json(json_array_get(tools, i));
  }
}

static byte_string read_schema(const fields *body) {
  fields format = object_field(body, "response_format");
  const json_t *type = string_field(&format, "type");
  if (!format.object || is_word(type, "text")) return (byte_string){0};
  fields named = object_field(&format, "json_schema"), schema = object_field(&named, "schema");
  if (is_word(type, "json_schema") && schema.object) return copy_as_json(schema.object);
  if (!is_word(type, "json_object")) {
    fields_refuse(body, "response_format must be text, json_object, or json_schema with a schema");
  }
  return byte_string_of(format_string("{\"type\":\"object\",\"additionalProperties\":true}"));
}

Sheaf__V1__Chat *read_chat(const fields *body) {
  Sheaf__V1__Chat *chat = NEW_MESSAGE(chat);
  const json_t *messages = list_field(body, "messages");
  if (!json_array_size(messages)) fields_refuse(body, "messages must list at least one");
  chat->messages = NEW_ARRAY(Sheaf__V1__ChatMessage *, json_array_size(messages));
  for (size_t i = 0; i < json_array_size(messages); i++) {
    chat->messages[chat->n_messages++] =
        read_message(fields_within(body, json_array_get(messages, i), "a message"));
  }
  read_tools(body, chat);
  chat->json_schema = read_schema(body);
  chat->reasoning_effort = copy_string(string_field(body, "reasoning_effort"));
  chat->template_arguments = copy_as_json(object_field(body, "chat_template_kwargs").object);
  chat->omit_generation_prompt = !flag_field(body, "add_generation_prompt", true);
  return chat;
}
