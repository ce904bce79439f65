#include "front/api/conversation.h"

#include "front/api/image_parts.h"

chat_message *add_message(chat_request *chat, byte_string role) {
  chat_message *added = NEW_MESSAGE(chat_message);
  byte_string_append(&added->role, role);
  APPEND_TO(chat, messages, added);
  return added;
}

chat_message *continue_message(chat_request *chat, const char *role) {
  chat_message *last = chat->n_messages ? chat->messages[chat->n_messages - 1] : NULL;
  return last && byte_string_equals(last->role, role) ? last
                                                      : add_message(chat, byte_string_of(role));
}

void add_text(byte_string *text, const char *separator, byte_string more) {
  if (text->len) byte_string_append(text, byte_string_of(separator));
  byte_string_append(text, more);
}

// Claude Code starts its system prompt with a part for Anthropic's billing. It differs from one
// request to the next, so no prefix would ever be found in the cache.
static bool is_billing_note(const chat_message *in, byte_string text) {
  static const char start[] = "x-anthropic-billing-header:";
  return byte_string_equals(in->role, "system") && text.len >= strlen(start) &&
         memcmp(text.data, start, strlen(start)) == 0 && !memchr(text.data, '\n', text.len - 1);
}

static const json_t *text_of_part(const fields *from, json_t *given) {
  if (json_is_string(given)) return given;
  fields part = fields_within(from, given, "a part of a message's content");
  const json_t *type = string_field(&part, "type");
  if (is_word(type, "refusal")) return string_field(&part, "refusal");
  if (!type || is_word(type, "text") || is_word(type, "input_text") ||
      is_word(type, "output_text")) {
    return string_field(&part, "text");
  }
  fields source = {json_object_get(given, "source"), .fault = from->fault};
  if (is_word(type, "document") && is_word(any_field(&source, "type"), "text")) {
    return string_field(&source, "data");
  }
  fields_refuse(from,
                "content of type \"%.40s\" is not supported: Sheaf takes only text and images",
                json_string_value(type));
  return NULL;
}

static Sheaf__V1__ContentPart *append_part(chat_message *to,
                                           Sheaf__V1__ContentPart__KindCase kind) {
  Sheaf__V1__ContentPart *added = NEW_MESSAGE(content_part);
  added->kind_case = kind;
  APPEND_TO(to, parts, added);
  return added;
}

// Where a message's next text goes.
static byte_string *last_text(chat_message *in) {
  if (!in->n_parts) return &in->content;
  Sheaf__V1__ContentPart *last = in->parts[in->n_parts - 1];
  return &(part_is_image(last) ? append_part(in, SHEAF__V1__CONTENT_PART__KIND_TEXT) : last)->text;
}

static void add_image(const chat_request *chat, chat_message *to, const fields *part) {
  if (part->fault->code != STATUS_OK) return;
  status result =
      read_image_part(part, &append_part(to, SHEAF__V1__CONTENT_PART__KIND_IMAGE)->image);
  if (result.code == STATUS_OK) return;
  fields_refuse(part, "image %zu: %s", images_of_chat(chat).count, result.message);
}

void add_part(const chat_request *chat, chat_message *to, const char *separator, const fields *from,
              json_t *part) {
  fields members = {part, .fault = from->fault};
  if (is_image_part(&members)) {
    add_image(chat, to, &members);
    return;
  }
  const json_t *text = text_of_part(from, part);
  if (!text) fields_refuse(from, "a part of a message's content has no text");
  if (!is_billing_note(to, view_string(text)))
    add_text(last_text(to), separator, view_string(text));
}

void add_content(const chat_request *chat, chat_message *to, const char *separator,
                 const fields *from, const char *key) {
  json_t *content = any_field(from, key);
  bool is_value = content && !json_is_array(content) && !json_is_string(content);
  if (is_value && byte_string_equals(to->role, "tool")) {  // a result that was not made text
    byte_string text = copy_as_json(content);
    add_text(last_text(to), separator, text);
    free(text.data);
  } else if (!json_is_array(content) && !is_blank(content)) {
    add_text(last_text(to), separator, view_string(string_field(from, key)));
  }
  for (size_t i = 0; i < json_array_size(content); i++) {
    add_part(chat, to, separator, from, json_array_get(content, i));
  }
}

Sheaf__V1__ToolCall *add_call(chat_message *to, const json_t *id, const json_t *name,
                              const json_t *arguments) {
  Sheaf__V1__ToolCall *added = NEW_MESSAGE(tool_call);
  added->id = copy_string(id);
  added->name = copy_string(name);
  added->arguments = json_is_string(arguments) ? copy_string(arguments) : copy_as_json(arguments);
  APPEND_TO(to, tool_calls, added);
  return added;
}

void choose_tools(chat_request *chat, tool_filter *filter, const fields *body, const json_t *mode) {
  filter->none = is_word(mode, "none");
  chat->require_tool_call = is_word(mode, "required") || is_word(mode, "any");
  if (!is_blank(mode) && !is_word(mode, "auto") && !filter->none && !chat->require_tool_call) {
    fields_refuse(body, "tool_choice must be \"none\", \"auto\", \"required\" or a tool");
  }
}

void require_tool(chat_request *chat, const fields *body, const json_t *name) {
  chat->required_tool = copy_string(name);
  if (!chat->required_tool.len) fields_refuse(body, "tool_choice names no function");
}

void add_tool(chat_request *chat, const tool_filter *filter, const json_t *name,
              const json_t *tool) {
  if (filter->none) return;
  if (filter->allowed && !json_object_get(filter->allowed, json_string_value(name))) return;
  APPEND_TO(chat, tools, copy_as_json(tool));
}

void add_flat_tool(chat_request *chat, const tool_filter *filter, json_t *name, const fields *tool,
                   const char *schema_key) {
  const char *type = schema_key ? "function" : "custom";
  json_t *nested = json_pack("{ss s{sO* sO* sO* sO*}}", "type", type, type, "name", name,  //
                             "description", string_field(tool, "description"),
                             schema_key ? "parameters" : "format",
                             any_field(tool, schema_key ? schema_key : "format"),  //
                             "strict", any_field(tool, "strict"));
  add_tool(chat, filter, name, nested);
  json_decref(nested);
}

void read_template_arguments(chat_request *chat, const fields *body, json_t *thinks) {
  json_t *arguments = json_pack("{sO*}", "enable_thinking", thinks);
  json_object_update(arguments, object_field(body, "chat_template_kwargs").object);
  if (json_object_size(arguments)) chat->template_arguments = copy_as_json(arguments);
  json_decref(arguments);
}
