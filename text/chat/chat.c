#include <ctype.h>

#include "base/byte_order_mark.h"
#include "text/chat/builtin_templates.h"
#include "text/chat/chat_style.h"
#include "text/chat/history.h"
#include "text/chat/marked_text.h"
#include "text/files.h"
#include "text/tokenizer/json_fields.h"

static span text_of_file(const named_file *file) {
  return (span){file->bytes, file->size_bytes};
}

static status parse_template(const char *prelude, span source, jinja_template **out) {
  byte_array whole = {0};
  append_span(&whole, span_of_text(prelude ? prelude : ""));
  append_span(&whole,
              span_slice(source, byte_order_mark_bytes(source.bytes, source.size), source.size));
  status result = jinja_parse(span_of(&whole), out);
  free(whole.items);
  if (result.code == STATUS_OK) return result;
  return failure(STATUS_FAILED_PRECONDITION, "the chat template: %s", result.message);
}

// Renders a made-up chat, to learn what the template can show. Takes ownership of `messages`. `out`
// is empty if the template refuses them.
static void render_probe(const chat_style *self, json_t *messages, rendered_text *out) {
  json_t *variables =
      json_pack("{so sn sb}", "messages", messages, "tools", "add_generation_prompt", true);
  status result = jinja_render(self->plain, self->special_tokens, variables, JINJA_FORGIVING, out);
  if (result.code != STATUS_OK) out->size = 0;
  json_decref(variables);
}

// Whether the template shows a first message with this role and, with `also_late`, a later one too.
static bool shows_role(const chat_style *self, const char *role, bool also_late) {
  const char *const turns[][2] = {
      {role, "ProbeFirst"}, {"user", "a"}, {"assistant", "b"}, {role, "ProbeLate"}, {"user", "c"}};
  json_t *messages = json_array();
  for (size_t i = 0; i < COUNT_OF(turns); i++) {
    if (i && turns[i][0] == role && !also_late) continue;
    json_array_append_new(messages,
                          json_pack("{ss ss}", "role", turns[i][0], "content", turns[i][1]));
  }
  rendered_text text = {0};
  render_probe(self, messages, &text);
  span shown = {text.bytes, text.size};
  bool shows = span_find(shown, "ProbeFirst") && (!also_late || span_find(shown, "ProbeLate"));
  rendered_text_deinit(&text);
  return shows;
}

// A chat in which the assistant calls a tool, with `content` beside the call, and gets `result`.
// Takes ownership of both.
static json_t *probe_with_call(json_t *content, json_t *result) {
  json_t *call = json_pack("{ss ss s{ss s{}}}", "id", "123456789", "type", "function", "function",
                           "name", "ProbeCall", "arguments");
  return json_pack("[{ss ss} {ss so s[o]} {ss ss so}]", "role", "user", "content", "a", "role",
                   "assistant", "content", content, "tool_calls", call, "role", "tool",
                   "tool_call_id", "123456789", "content", result);
}

// The size of a prompt that ends with a tool's result, with or without an image.
static size_t size_with_result(const chat_style *self, bool has_image) {
  json_t *parts = json_pack("[{ss ss}]", "type", "text", "text", "b");
  if (has_image) json_array_append_new(parts, json_pack("{ss}", "type", "image"));
  rendered_text text = {0};
  render_probe(self, probe_with_call(json_string(""), parts), &text);
  size_t size = text.size;
  rendered_text_deinit(&text);
  return size;
}

// Whether the template shows a call in a message with this content. Takes ownership of `content`.
static bool shows_call_beside(const chat_style *self, json_t *content) {
  rendered_text text = {0};
  render_probe(self, probe_with_call(content, json_string("b")), &text);
  bool shows = span_find((span){text.bytes, text.size}, "ProbeCall");
  rendered_text_deinit(&text);
  return shows;
}

static void probe_template(chat_style *self, span source) {
  bool shows_late_system = shows_role(self, "system", true);
  self->loses_late_system = !shows_late_system && shows_role(self, "system", false);
  self->knows_developer =
      span_find(source, "developer") && shows_role(self, "developer", shows_late_system);
  self->loses_tool_images = size_with_result(self, true) <= size_with_result(self, false);
  self->loses_calls_beside_content =
      !shows_call_beside(self, json_string("")) && shows_call_beside(self, json_null());
}

static status load_templates(chat_style *self, const named_files *files) {
  const named_file *plain = named_files_find(files, CHAT_TEMPLATE_FILE);
  const named_file *with_tools = named_files_find(files, TOOL_TEMPLATE_FILE);
  const named_file *special_tokens = named_files_find(files, SPECIAL_TOKENS_FILE);
  span source =
      plain && plain->size_bytes ? text_of_file(plain) : builtin_template(self->vocabulary);
  if (!source.size || !special_tokens) {
    return failure(STATUS_FAILED_PRECONDITION,
                   "the model has no chat template: give the server one with --chat-template");
  }
  TRY(json_parse_object(special_tokens->bytes, special_tokens->size_bytes, &self->special_tokens));
  TRY(parse_template(NULL, source, &self->plain));

  if (with_tools) source = text_of_file(with_tools);
  self->knows_tool_calls = span_find(source, "tool_calls");
  self->reasoning = find_reasoning_format(source, self->vocabulary);
  self->calls = find_tool_call_format(source, self->vocabulary);
  const char *prelude = tool_prelude(source, self->calls, self->special_tokens);
  if (with_tools || prelude) TRY(parse_template(prelude, source, &self->with_tools));
  self->knows_tools = prelude || span_find(source, "tools");
  self->has_typescript_tools = shows_tools_as_typescript(source);
  self->reads_thinking =
      span_find(source, " thinking is ") && !span_find(source, "enable_thinking");
  probe_template(self, source);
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
  free(self->reasoning);
  free(self->calls);
  free(self);
}

status chat_check_template(const named_file *file) {
  jinja_template *parsed;
  TRY(jinja_parse(text_of_file(file), &parsed));
  jinja_destroy(parsed);
  return ok();
}

// Some templates build a control token from a role, as in '<|' + role + '|>'. So a run of foreign
// text that is exactly a role's name counts as the template's own.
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
  json_t *thinking =
      self->reads_thinking ? json_object_get(chat->arguments, "enable_thinking") : NULL;
  json_object_update_missing_new(chat->arguments,
                                 json_pack("{sn sO*}", "documents", "thinking", thinking));
  json_object_update_new(
      chat->arguments,
      json_pack("{sO sO? sb}", "messages", chat->messages, "tools", has_tools ? chat->tools : NULL,
                "add_generation_prompt", chat->generation_prompt && !chat->continues));
  const jinja_template *chosen = has_tools && self->with_tools ? self->with_tools : self->plain;
  return with_context(
      jinja_render(chosen, self->special_tokens, chat->arguments, JINJA_FORGIVING, out),
      "the chat template");
}

// For continue_final_message. As in transformers, the last message is rendered with this tag at its
// end, and the prompt is cut at the tag. A space after the tag shows whether the template trims
// messages.
#define CONTINUATION_TAG "ContinueFinalMessageHere"

static void tag_end(json_t *message, const char *key) {
  span text = text_field(message, key);
  byte_array tagged = {0};
  append_span(&tagged, text);
  append_span(&tagged, SPAN(CONTINUATION_TAG " "));
  if (json_object_get(message, key)) {
    json_object_set_new(message, key, json_stringn_nocheck(tagged.items, tagged.count));
  }
  free(tagged.items);
}

static void tag_final_message(const conversation *chat) {
  json_t *last = json_array_get(chat->messages, json_array_size(chat->messages) - 1);
  tag_end(last, chat->continues == BLOCK_TEXT ? "content" : "reasoning_content");
  if (chat->continues == BLOCK_REASONING) tag_end(last, "thinking");
}

static status cut_at_tag(rendered_text *text) {
  span tag = SPAN(CONTINUATION_TAG), whole = {text->bytes, text->size};
  for (size_t end = whole.size; end >= tag.size; end--) {
    if (!spans_equal(span_slice(whole, end - tag.size, end), tag)) continue;
    bool trims = end == whole.size || text->bytes[end] != ' ';
    text->size = end - tag.size;
    while (trims && text->size && text->foreign[text->size - 1] &&
           isspace((uint8_t)text->bytes[text->size - 1])) {
      text->size--;
    }
    return ok();
  }
  return failure(STATUS_INVALID_ARGUMENT,
                 "the last message cannot be continued, as the chat template leaves its end out");
}

status chat_encode(const chat_style *self, const conversation *chat, token_array *tokens) {
  TRY(self->fault);
  TRY(adapt_history(self, chat->messages));
  if (chat->continues) tag_final_message(chat);
  rendered_text text = {0};
  if (self->has_typescript_tools) sort_keys(chat->tools);
  TRY(render(self, chat, &text));
  if (self->has_typescript_tools) put_required_first(chat->tools);  // for a grammar to follow
  status result = chat->continues ? cut_at_tag(&text) : ok();
  if (result.code == STATUS_OK) {
    trust_roles(&text);
    encode_options options = {.parse_special = true, .foreign = text.foreign};
    result = tokenizer_encode(self->vocabulary, text.bytes, text.size, options, tokens);
  }
  rendered_text_deinit(&text);
  return result;
}

status chat_close_reasoning(const chat_style *self, bool opens_answer, token_array *tokens) {
  byte_array text = {0};
  append_unmarked(&text, self->reasoning->close);
  if (opens_answer) append_unmarked(&text, self->reasoning->before_answer);
  status result = tokenizer_encode(self->vocabulary, text.items, text.count,
                                   (encode_options){.parse_special = true}, tokens);
  free(text.items);
  return result;
}

static span without_last_newlines(span text) {
  while (text.size && text.bytes[text.size - 1] == '\n') text.size--;
  return text;
}

static bool ends_with(span text, const char *phrase) {
  span ending = without_last_newlines(span_of_text(phrase));
  text = without_last_newlines(text);
  return text.size >= ending.size &&
         spans_equal(span_slice(text, text.size - ending.size, text.size), ending);
}

reasoning_state reasoning_after(const chat_style *self, const int32_t *prompt, size_t count) {
  enum { TAIL_TOKENS = 24 };
  if (!self->reasoning || self->reasoning->has_headers) return REASONING_UNSAID;
  byte_array tail = {0};
  for (size_t i = count > TAIL_TOKENS ? count - TAIL_TOKENS : 0; i < count; i++) {
    append_marked(&tail, self->vocabulary, prompt[i]);
  }
  bool is_open = ends_with(span_of(&tail), self->reasoning->open);
  bool is_closed = ends_with(span_of(&tail), self->reasoning->close);
  free(tail.items);
  return is_open ? REASONING_OPEN : is_closed ? REASONING_CLOSED : REASONING_UNSAID;
}
