#include "front/text/chat_prompt.h"

#include "base/json_input.h"
#include "front/text/constraint.h"
#include "front/text/image_tokens.h"
#include "front/text/spans.h"
#include "text/chat/custom_input.h"
#include "text/chat/json_repair.h"
#include "text/chat/reply_parser.h"
#include "text/chat/reply_rules.h"
#include "text/chat/tool_signature.h"

enum { JSON_ITEM_LIMIT = 1 << 19 };

typedef struct {
  const Sheaf__V1__Chat *asked;
  const chat_style *style;
  const image_processor *processor;
  image_list images;
  image_numbers image_order;
  size_t json_items;  // about how many, in all its texts
  conversation chat;
  reply_rules rules;
  ARRAY(byte_string) tool_names;
  ARRAY(byte_string) signatures;  // which it owns
  token_array tokens;
  char *grammar;
} chat_prompt;

static status set_text(json_t *object, const char *key, byte_string text) {
  json_t *value = json_stringn(span_of_bytes(text).bytes, text.len);
  if (json_object_set_new(object, key, value) == 0) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s is not UTF-8", key);
}

static status set_text_if_any(json_t *object, const char *key, byte_string text) {
  return text.len ? set_text(object, key, text) : ok();
}

// The list owns the result.
static json_t *append(json_t *list, json_t *item) {
  json_array_append_new(list, item);
  return item;
}

static status count_items(chat_prompt *self, byte_string text) {
  for (size_t i = 0; i < text.len; i++) {
    self->json_items += text.data[i] == ',' || text.data[i] == '{' || text.data[i] == '[';
  }
  if (self->json_items <= JSON_ITEM_LIMIT) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "the chat's JSON has over %d items", JSON_ITEM_LIMIT);
}

static status parse_object(chat_prompt *self, byte_string text, json_t **out) {
  TRY(count_items(self, text));
  TRY(json_parse_input(text.len ? (char *)text.data : "{}", text.len ? text.len : 2, out));
  return json_is_object(*out) ? ok() : failure(STATUS_INVALID_ARGUMENT, "it is not a JSON object");
}

static status add_call(chat_prompt *self, const Sheaf__V1__ToolCall *given, json_t *calls) {
  json_t *function = json_object();
  json_t *added = append(calls, json_object());
  status result = set_text_if_any(added, "id", given->id);
  json_object_update_new(added, json_pack("{ss so}", "type", "function", "function", function));
  TRY(result);
  TRY(set_text(function, "name", given->name));
  if (given->custom) {
    json_t *arguments = json_object();
    json_object_set_new(function, "arguments", arguments);
    return set_text(arguments, CUSTOM_PARAMETER, given->arguments);
  }
  span text = span_of_bytes(given->arguments);
  TRY(with_context(utf8_check(text), "a tool call's arguments"));
  TRY(count_items(self, given->arguments));
  json_object_set_new(function, "arguments", repair_arguments(text));
  return ok();
}

static status add_text_part(json_t *parts, byte_string text) {
  return text.len ? set_text(append(parts, json_pack("{ss}", "type", "text")), "text", text) : ok();
}

static status add_parts(chat_prompt *self, const Sheaf__V1__ChatMessage *given, json_t *parts) {
  TRY(add_text_part(parts, given->content));
  for (size_t i = 0; i < given->n_parts; i++) {
    const Sheaf__V1__ContentPart *part = given->parts[i];
    if (part_is_image(part)) {
      uint32_t number = self->images.count + 1;
      TRY(image_list_add(&self->images, self->processor, part->image, number));
      append(parts, json_pack("{ss si}", "type", "image", IMAGE_NUMBER_KEY, (int)number));
    } else {
      TRY(add_text_part(parts, part->text));
    }
  }
  return ok();
}

// The content is a list of parts only if there is an image, as not all templates handle lists.
static status set_content(chat_prompt *self, const Sheaf__V1__ChatMessage *given, json_t *added) {
  for (size_t i = 0; i < given->n_parts; i++) {
    if (!part_is_image(given->parts[i])) continue;
    json_object_set_new(added, "content", json_array());
    return add_parts(self, given, json_object_get(added, "content"));
  }
  if (!given->n_parts) return set_text(added, "content", given->content);
  byte_string whole = {0};
  byte_string_append(&whole, given->content);
  for (size_t i = 0; i < given->n_parts; i++) byte_string_append(&whole, given->parts[i]->text);
  status result = set_text(added, "content", whole);
  free(whole.data);
  return result;
}

static status add_message(chat_prompt *self, const Sheaf__V1__ChatMessage *given) {
  json_t *added = append(self->chat.messages, json_object());
  TRY(set_text(added, "role", given->role));
  TRY(set_content(self, given, added));
  TRY(set_text_if_any(added, "name", given->name));
  TRY(set_text_if_any(added, "tool_call_id", given->tool_call_id));
  TRY(set_text_if_any(added, "reasoning_content", given->reasoning));
  // gpt-oss has its own name for it, and refuses it beside content.
  if (!given->content.len) TRY(set_text_if_any(added, "thinking", given->reasoning));
  if (given->n_tool_calls) json_object_set_new(added, "tool_calls", json_array());
  for (size_t i = 0; i < given->n_tool_calls; i++) {
    TRY(add_call(self, given->tool_calls[i], json_object_get(added, "tool_calls")));
  }
  return ok();
}

static bool is_tool_name(const json_t *name) {
  size_t size = json_string_length(name);
  return size > 0 && size <= TOOL_NAME_LIMIT_BYTES &&
         strspn(json_string_value(name), TOOL_NAME_BYTES) == size;
}

// Templates and models know only functions. The input's grammar is shown, and not enforced.
static json_t *custom_tool_as_function(json_t *custom) {
  const json_t *format = json_object_get(custom, "format"),
               *nested = json_object_get(format, "grammar"), *grammar = nested ? nested : format;
  const char *syntax = json_string_value(json_object_get(grammar, "syntax")),
             *definition = json_string_value(json_object_get(grammar, "definition"));
  json_t *about =
      syntax && definition
          ? json_sprintf("The input, which must match this %s grammar:\n%s", syntax, definition)
          : json_string("The input, as free text.");
  return json_pack("{ss s{sO* sO* s{ss s{s{ss so}} s[s]}}}", "type", "function", "function", "name",
                   json_object_get(custom, "name"), "description",
                   json_object_get(custom, "description"), "parameters", "type", "object",
                   "properties", CUSTOM_PARAMETER, "type", "string", "description", about,
                   "required", CUSTOM_PARAMETER);
}

static status add_tool(chat_prompt *self, byte_string text) {
  json_t *tool = NULL;
  status result = parse_object(self, text, &tool);
  bool is_custom = json_is_object(json_object_get(tool, "custom"));
  if (is_custom) {
    json_t *given = tool;
    tool = custom_tool_as_function(json_object_get(given, "custom"));
    json_decref(given);
  }
  append(self->chat.tools, tool);
  TRY(result);
  const json_t *function = json_object_get(tool, "function"),
               *name = json_object_get(function, "name");
  if (!is_tool_name(name)) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "function.name must be 1 to %d letters, digits, dots, dashes or underscores",
                   TOOL_NAME_LIMIT_BYTES);
  }
  json_t *parameters = json_object_get(function, "parameters");
  if (parameters && !json_is_null(parameters) && !json_is_object(parameters)) {
    return failure(STATUS_INVALID_ARGUMENT, "function.parameters must be an object");
  }
  byte_string only = self->asked->required_tool;
  if (only.len && !byte_string_equals(only, json_string_value(name))) return ok();
  json_array_append(self->rules.tools, tool);
  ARRAY_PUSH(&self->tool_names, byte_string_of(json_string_value(name)));
  ARRAY_PUSH(&self->signatures,
             byte_string_of(is_custom ? format_string(CUSTOM_SIGNATURE)
                                      : function_signature(self->style, parameters)));
  return ok();
}

static status read_tools(chat_prompt *self) {
  const Sheaf__V1__Chat *asked = self->asked;
  if (asked->n_tools > TOOL_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "there are more than %d tools", TOOL_LIMIT);
  }
  for (size_t i = 0; i < asked->n_tools; i++) {
    TRY(with_context(add_tool(self, asked->tools[i]), "tool %zu", i));
  }
  self->rules.must_call = asked->require_tool_call || asked->required_tool.len;
  self->rules.one_call = asked->one_tool_call || asked->required_tool.len;
  if (self->rules.must_call && !self->tool_names.count) {
    return failure(STATUS_INVALID_ARGUMENT, "a tool call is required, but no such tool is given");
  }
  return ok();
}

// Some templates read `reasoning_effort`, and others only `enable_thinking`, so both are set.
static status read_arguments(chat_prompt *self) {
  const Sheaf__V1__Chat *asked = self->asked;
  TRY(with_context(parse_object(self, asked->template_arguments, &self->chat.arguments),
                   "the template's arguments"));
  if (!asked->reasoning_effort.len) return ok();
  bool thinks = !byte_string_equals(asked->reasoning_effort, "none");
  json_object_update_missing_new(self->chat.arguments,
                                 json_pack("{sb}", "enable_thinking", thinks));
  return set_text(self->chat.arguments, "reasoning_effort", asked->reasoning_effort);
}

static block_type continued_block(const Sheaf__V1__Chat *asked) {
  if (!asked->continue_final_message || !asked->n_messages) return BLOCK_NONE;
  const Sheaf__V1__ChatMessage *last = asked->messages[asked->n_messages - 1];
  return last->reasoning.len && !last->content.len ? BLOCK_REASONING : BLOCK_TEXT;
}

static status build(chat_prompt *self) {
  const Sheaf__V1__Chat *asked = self->asked;
  for (size_t i = 0; i < asked->n_messages; i++) {
    self->json_items += asked->messages[i]->n_parts;
    TRY(count_items(self, (byte_string){0}));
    TRY(with_context(add_message(self, asked->messages[i]), "message %zu", i));
  }
  if (self->chat.continues && asked->messages[asked->n_messages - 1]->n_parts) {
    return failure(STATUS_INVALID_ARGUMENT, "a message that has parts cannot be continued");
  }
  TRY(read_tools(self));
  TRY(read_arguments(self));
  Sheaf__V1__Constraint constraint = SHEAF__V1__CONSTRAINT__INIT;
  constraint.json_schema = asked->json_schema;
  constraint.regex = asked->regex;
  constraint.choices = asked->choices;
  constraint.n_choices = asked->n_choices;
  TRY(constraint_to_json(&constraint, &self->rules.constraint));
  TRY(chat_encode(self->style, &self->chat, &self->tokens));
  list_image_numbers(self->chat.messages, &self->image_order);
  TRY(image_list_expand(&self->images, self->processor, &self->image_order, &self->tokens));
  self->grammar = reply_grammar(self->style, &self->rules, &self->tokens);
  if (!self->grammar || !self->chat.continues) return ok();
  return failure(
      STATUS_INVALID_ARGUMENT,
      "continue_final_message cannot go with structured output, or a required or strict tool");
}

static void send_reply(chat_prompt *self, call *incoming) {
  Sheaf__V1__ReplyFormat format = SHEAF__V1__REPLY_FORMAT__INIT;
  format.tools = self->tool_names.items;
  format.n_tools = self->tool_names.count;
  format.signatures = self->signatures.items;
  format.n_signatures = self->signatures.count;
  format.continues = (Sheaf__V1__BlockType)self->chat.continues;
  format.verbatim_text = self->rules.constraint != NULL;
  format.one_tool_call = self->rules.one_call;
  if (self->grammar) format.grammar = byte_string_of(self->grammar);
  tokenize_reply reply = SHEAF__V1__TOKENIZE_RESPONSE__INIT;
  reply.ids = self->tokens.items;
  reply.n_ids = self->tokens.count;
  reply.reply_format = &format;
  image_list_reply(&self->images, reply, incoming);
}

status tokenize_chat(const language *lang, const image_processor *processor, call *incoming) {
  const Sheaf__V1__Chat *asked = ((const tokenize_request *)call_request(incoming))->chat;
  chat_prompt self = {
      .asked = asked,
      .style = lang->chat,
      .processor = processor,
      .chat = {json_array(), json_array(), .generation_prompt = !asked->omit_generation_prompt,
               .continues = continued_block(asked)},
      .rules.tools = json_array(),
  };
  status result = build(&self);
  if (result.code == STATUS_OK) send_reply(&self, incoming);
  json_decref(self.chat.messages);
  json_decref(self.chat.tools);
  json_decref(self.chat.arguments);
  json_decref(self.rules.constraint);
  json_decref(self.rules.tools);
  free(self.tool_names.items);
  for (size_t i = 0; i < self.signatures.count; i++) free(self.signatures.items[i].data);
  free(self.signatures.items);
  free(self.images.items);
  free(self.image_order.items);
  free(self.tokens.items);
  free(self.grammar);
  return result;
}
