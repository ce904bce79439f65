#include "text/chat/reply_rules.h"

#include "text/chat/chat_style.h"
#include "text/chat/marked_text.h"
#include "text/chat/schema_check.h"
#include "text/tokenizer/json_fields.h"

// Without a limit, a model that wants to say something else writes spaces for ever.
enum { WHITE_SPACE_LIMIT = 32 };

// Each of these returns a new part of a grammar, or NULL for nothing, and takes those it is given.

static json_t *sequence(json_t *first, json_t *second, json_t *third) {
  if (!first && !second && !third) return NULL;
  return json_pack("{ss s[o* o* o*]}", "type", "sequence", "elements", first, second, third);
}

static json_t *wrap(const char *type, json_t *content) {
  return json_pack("{ss so}", "type", type, "content", content);
}

static json_t *one_of(json_t *choices) {
  return json_pack("{ss so}", "type", "or", "elements", choices);
}

static json_t *phrase(const chat_style *style, const char *text) {
  if (!*text) return NULL;
  char *spelled = spell_phrase(style->vocabulary, text);
  json_t *part = json_pack("{ss ss}", "type", "const_string", "value", spelled);
  free(spelled);
  return part;
}

// Text that the parser would leave in this part.
static json_t *text_before(const char *marker) {
  json_t *markers = json_pack("[s]", MARK);
  size_t size = strcspn(marker, ">]");
  if (*marker != *MARK && marker[size])
    json_array_append_new(markers, json_stringn(marker, size + 1));
  return json_pack("{ss so}", "type", "any_text", "excludes", markers);
}

static json_t *matching(json_t *schema, const char *schema_style) {
  return json_pack("{ss so ss si}", "type", "json_schema", "json_schema", schema, "style",
                   schema_style, "max_whitespace_cnt", WHITE_SPACE_LIMIT);
}

static json_t *reasoning(const chat_style *style, const token_array *prompt) {
  reasoning_state state = reasoning_after(style, prompt->items, prompt->count);
  if (!style->reasoning || state == REASONING_CLOSED) return NULL;
  json_t *whole =
      sequence(state == REASONING_OPEN ? NULL : phrase(style, style->reasoning->open),
               text_before(style->reasoning->close), phrase(style, style->reasoning->close));
  return state == REASONING_OPEN ? whole : wrap("optional", whole);
}

static json_t *function_of(const json_t *tools, size_t index) {
  return json_object_get(json_array_get(tools, index), "function");
}

// A tool that is not strict keeps to its schema too, if that can be enforced.
static json_t *arguments(const json_t *function) {
  json_t *schema = json_object_get(function, "parameters");
  if (!json_object_size(schema)) {
    return json_pack("{ss s{} sb}", "type", "object", "properties", "additionalProperties", false);
  }
  if (check_schema(schema).code != STATUS_OK) {
    return json_pack("{ss sb}", "type", "object", "additionalProperties", true);
  }
  json_t *typed = json_copy(schema);
  json_object_update_missing_new(typed, json_pack("{ss}", "type", "object"));
  return typed;
}

static json_t *any_call(const chat_style *style, const json_t *tools) {
  const tool_call_format *form = style->calls;
  json_t *choices = json_array();
  for (size_t i = 0; i < json_array_size(tools); i++) {
    const json_t *function = function_of(tools, i);
    char *start = format_string("%s%s%s", form->before_name, text_field(function, "name").bytes,
                                form->after_name);
    json_array_append_new(
        choices,
        sequence(phrase(style, start),
                 matching(arguments(function), form->syntax == ARGUMENTS_GEMMA ? "gemma" : "json"),
                 phrase(style, form->after_arguments)));
    free(start);
  }
  return one_of(choices);
}

static json_t *calls(const chat_style *style, const reply_rules *rules) {
  const tool_call_format *form = style->calls;
  json_t *call = any_call(style, rules->tools);
  json_t *more =
      rules->one_call || !form->between
          ? NULL
          : wrap("star", sequence(phrase(style, form->between), json_incref(call), NULL));
  return sequence(phrase(style, form->open), sequence(call, more, NULL),
                  phrase(style, form->close));
}

static json_t *answer_or_calls(const chat_style *style, const reply_rules *rules) {
  if (rules->must_call) return calls(style, rules);
  json_t *start = style->reasoning ? phrase(style, style->reasoning->before_answer) : NULL;
  if (rules->schema) {
    json_t *answer = sequence(start, matching(json_incref(rules->schema), "json"), NULL);
    if (!json_array_size(rules->tools)) return answer;
    return one_of(json_pack("[o o]", answer, calls(style, rules)));
  }
  if (style->calls->is_bare)
    start = json_pack("{ss ss}", "type", "regex", "pattern", "[^{\\n\\x01]");
  if (!start)
    return sequence(text_before(style->calls->open), wrap("optional", calls(style, rules)), NULL);
  return one_of(json_pack("[o o]", sequence(start, text_before(style->calls->open), NULL),
                          calls(style, rules)));
}

static status check_strict_tools(const json_t *tools, bool *out_found) {
  for (size_t i = 0; i < json_array_size(tools); i++) {
    const json_t *function = function_of(tools, i);
    if (!flag_field(function, "strict", false)) continue;
    *out_found = true;
    TRY(with_context(check_schema(json_object_get(function, "parameters")), "tool %s",
                     text_field(function, "name").bytes));
  }
  return ok();
}

status reply_grammar(const chat_style *style, const reply_rules *rules, const token_array *prompt,
                     char **out) {
  *out = NULL;
  bool has_strict_tool = false;
  TRY(check_strict_tools(rules->tools, &has_strict_tool));
  TRY(check_schema(rules->schema));
  if (!rules->schema && !rules->must_call && !has_strict_tool) return ok();
  if (json_array_size(rules->tools) &&
      (style->calls->syntax == ARGUMENTS_TAGGED || style->calls->ids == CALL_IDS_NAME_AND_NUMBER)) {
    return failure(STATUS_INVALID_ARGUMENT, "this model's tool calls cannot be constrained");
  }
  json_t *tag = json_pack("{ss so}", "type", "structural_tag", "format",
                          sequence(reasoning(style, prompt), answer_or_calls(style, rules), NULL));
  *out = json_dumps(tag, JSON_COMPACT);
  json_decref(tag);
  return ok();
}
