#include "text/chat/chat_style.h"
#include "text/chat/marked_text.h"
#include "text/files.h"
#include "text/tokenizer/json_fields.h"

static span text_of_file(const named_file *file) {
  return (span){file->bytes, file->size_bytes};
}

static status parse_template(const named_file *file, jinja_template **out) {
  status result = jinja_parse(text_of_file(file), out);
  if (result.code == STATUS_OK) return result;
  return failure(STATUS_FAILED_PRECONDITION, "the chat template: %s", result.message);
}

static void add_turns(chat_style *self, const reply_turn *turns) {
  for (size_t i = 0; i < DIALECT_TURNS && turns[i].marker; i++) {
    self->turns_on_text[self->turn_count] =
        !tokenizer_has_control(self->vocabulary, span_of_text(turns[i].marker));
    self->turns[self->turn_count++] = turns[i];
  }
}

static status load_templates(chat_style *self, const named_files *files) {
  const named_file *plain = named_files_find(files, CHAT_TEMPLATE_FILE);
  const named_file *with_tools = named_files_find(files, TOOL_TEMPLATE_FILE);
  const named_file *special_tokens = named_files_find(files, SPECIAL_TOKENS_FILE);
  if (!plain || !special_tokens) {
    return failure(STATUS_FAILED_PRECONDITION,
                   "the model has no chat template: give the server one with --chat-template");
  }
  TRY(json_parse_object(special_tokens->bytes, special_tokens->size_bytes, &self->special_tokens));
  TRY(parse_template(plain, &self->plain));
  if (with_tools) TRY(parse_template(with_tools, &self->with_tools));

  span source = text_of_file(with_tools ? with_tools : plain);
  self->knows_tools = span_find(source, "tools");
  self->knows_developer = span_find(source, "developer");
  self->reasoning = find_reasoning_dialect(source);
  self->calls = find_call_dialect(source);
  if (self->reasoning) add_turns(self, self->reasoning->turns);
  if (self->calls) add_turns(self, self->calls->turns);
  return ok();
}

chat_style *chat_style_create(const named_files *files, const tokenizer *vocabulary) {
  chat_style *self = NEW(chat_style);
  self->vocabulary = vocabulary;
  self->fault = load_templates(self, files);
  return self;
}

void chat_style_destroy(chat_style *self) {
  jinja_destroy(self->plain);
  jinja_destroy(self->with_tools);
  json_decref(self->special_tokens);
  free(self);
}

status chat_check_template(const named_file *file) {
  jinja_template *parsed;
  TRY(jinja_parse(text_of_file(file), &parsed));
  jinja_destroy(parsed);
  return ok();
}

static bool is_role(span word) {
  static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
  for (size_t i = 0; i < COUNT_OF(roles); i++) {
    if (spans_equal(word, span_of_text(roles[i]))) return true;
  }
  return false;
}

static status adapt_roles(const chat_style *self, json_t *messages) {
  if (!json_array_size(messages)) return failure(STATUS_INVALID_ARGUMENT, "there are no messages");
  size_t index;
  json_t *message;
  json_array_foreach(messages, index, message) {
    if (!is_role(text_field(message, "role"))) {
      return failure(STATUS_INVALID_ARGUMENT,
                     "message %zu: the role must be system, developer, user, assistant or tool",
                     index);
    }
    if (!self->knows_developer && field_is(message, "role", "developer")) {
      json_object_set_new(message, "role", json_string("system"));
    }
  }
  return ok();
}

// Some templates make a control token of a role, as in '<|' + role + '|>'.
static void trust_roles(rendered_text *text) {
  for (size_t start = 0, end = 0; start < text->size; start = end) {
    while (end < text->size && text->foreign[end] == text->foreign[start]) end++;
    if (is_role((span){text->bytes + start, end - start}))
      memset(text->foreign + start, false, end - start);
  }
}

static status render(const chat_style *self, const conversation *chat, rendered_text *out) {
  bool has_tools = json_array_size(chat->tools) > 0;
  if (has_tools && !(self->knows_tools && self->calls)) {
    return failure(STATUS_INVALID_ARGUMENT, "the model's chat template %s",
                   self->knows_tools ? "writes tool calls in a form that is not supported"
                                     : "has no place for tools");
  }
  json_object_update_missing_new(chat->arguments, json_pack("{sn}", "documents"));
  json_object_update_new(
      chat->arguments,
      json_pack("{sO sO? sb}", "messages", chat->messages, "tools", has_tools ? chat->tools : NULL,
                "add_generation_prompt", chat->generation_prompt));
  const jinja_template *chosen = has_tools && self->with_tools ? self->with_tools : self->plain;
  return with_context(jinja_render(chosen, self->special_tokens, chat->arguments, out),
                      "the chat template");
}

status chat_encode(const chat_style *self, const conversation *chat, token_array *tokens) {
  TRY(self->fault);
  TRY(adapt_roles(self, chat->messages));
  rendered_text text = {0};
  TRY(render(self, chat, &text));
  trust_roles(&text);
  encode_options options = {.parse_special = true, .foreign = text.foreign};
  status result = tokenizer_encode(self->vocabulary, text.bytes, text.size, options, tokens);
  free(text.bytes);
  free(text.foreign);
  return result;
}

static span without_last_newlines(span text) {
  while (text.size && text.bytes[text.size - 1] == '\n') text.size--;
  return text;
}

static bool ends_with(const chat_style *self, span text, const char *phrase) {
  char *spelled = spell_phrase(self->vocabulary, phrase);
  span ending = without_last_newlines(span_of_text(spelled));
  text = without_last_newlines(text);
  bool found = text.size >= ending.size &&
               spans_equal(span_slice(text, text.size - ending.size, text.size), ending);
  free(spelled);
  return found;
}

reasoning_state reasoning_after(const chat_style *self, const int32_t *prompt, size_t count) {
  enum { TAIL_TOKENS = 24 };
  if (!self->reasoning || self->reasoning->has_headers) return REASONING_UNSAID;
  byte_array tail = {0};
  for (size_t i = count > TAIL_TOKENS ? count - TAIL_TOKENS : 0; i < count; i++) {
    append_marked(&tail, self->vocabulary, prompt[i]);
  }
  bool is_open = ends_with(self, span_of(&tail), self->reasoning->open);
  bool is_closed = ends_with(self, span_of(&tail), self->reasoning->close);
  free(tail.items);
  return is_open ? REASONING_OPEN : is_closed ? REASONING_CLOSED : REASONING_UNSAID;
}
