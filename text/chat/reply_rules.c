#include "text/chat/reply_rules.h"

#include "text/chat/chat_style.h"
#include "text/chat/marked_text.h"
#include "text/chat/reply_cursor.h"
#include "text/chat/tool_signature.h"
#include "text/tokenizer/json_fields.h"

// Each function returns a new part of a grammar, and takes ownership of the parts that it is given.
// A NULL part is left out.

static json_t *either_of(json_t *first, json_t *second) {
  return json_pack("{s[o* o*]}", "any_of", first, second);
}

static json_t *optional(json_t *part) {
  return either_of(part, json_string(""));
}

// Free text that contains no control token, nor the first tag of either phrase, as the parser would
// take that for a marker.
static json_t *text_before(const char *phrase, const char *other_phrase) {
  json_t *markers = json_pack("[s]", MARK);
  const char *phrases[] = {phrase, other_phrase};
  for (size_t i = 0; i < COUNT_OF(phrases) && phrases[i]; i++) {
    span marker = trimmed(span_of_text(phrases[i]));
    size_t tag_size = strcspn(marker.bytes, ">]") + 1;
    if (tag_size < marker.size) marker.size = tag_size;
    json_array_append_new(markers, json_stringn(marker.bytes, marker.size));
  }
  return json_pack("{so}", "text_without", markers);
}

static json_t *reasoning(const chat_style *style, const token_array *prompt) {
  const reasoning_format *format = style->reasoning;
  reasoning_state state = reasoning_after(style, prompt->items, prompt->count);
  if (!format || state == REASONING_CLOSED) return NULL;
  json_t *rest = json_pack("[o s]", text_before(format->close, NULL), format->close);
  return state == REASONING_OPEN ? rest : optional(json_pack("[s o]", format->open, rest));
}

static json_t *function_of(const json_t *tools, size_t index) {
  return json_object_get(json_array_get(tools, index), "function");
}

static json_t *arguments(const chat_style *style, const json_t *function) {
  json_t *schema = json_object_get(function, "parameters");
  char *signature = function_signature(style, schema);
  schema = json_object_size(schema) ? json_incref(schema) : json_pack("{s{}}", "properties");
  json_t *part = json_pack(
      "{so sO sb so*}", "arguments", schema, "tool", json_object_get(function, "name"), "strict",
      flag_field(function, "strict", false), "signature", json_loads(signature, 0, NULL));
  free(signature);
  return part;
}

static json_t *any_call(const chat_style *style, const json_t *tools) {
  const tool_call_format *format = style->calls;
  json_t *choices = json_array();
  for (size_t i = 0; i < json_array_size(tools); i++) {
    const json_t *function = function_of(tools, i);
    bool is_numbered = format->ids == CALL_IDS_NAME_AND_NUMBER;
    json_t *number = is_numbered ? json_pack("{ss}", "regex", ":\\d{1,9}") : NULL;
    json_array_append_new(choices,
                          json_pack("[O o* s o]", json_object_get(function, "name"), number,
                                    format->after_name, arguments(style, function)));
  }
  return json_pack("[s {so} s]", format->before_name, "any_of", choices, format->after_arguments);
}

static json_t *calls(const chat_style *style, const reply_rules *rules) {
  const tool_call_format *format = style->calls;
  json_t *list = any_call(style, rules->tools);
  if (!rules->one_call && format->between) {
    list = json_pack("{so s{s[s s*]}}", "list", list, "between", "any_of", format->between,
                     format->other_between);
  }
  // Nemotron ends its last call with a newline too, which must not force another call on it.
  bool has_lines = format->between && *format->between == '\n';
  return json_pack("[{s[s s*]} o o* s]", "any_of", format->open, format->other_open, list,
                   has_lines ? optional(json_string("\n")) : NULL, format->close);
}

static json_t *free_text(const tool_call_format *format) {
  if (format->is_bare) {  // an object would be a call, but only at the start
    return json_pack("[{ss} o]", "regex", "\\s*[^\\s{]", text_before(format->other_open, NULL));
  }
  const char *other = format->other_open;
  return text_before(format->open, other && !*other ? format->before_name : other);
}

static json_t *answer_or_calls(const chat_style *style, const reply_rules *rules) {
  if (rules->must_call) return calls(style, rules);
  const char *start = style->reasoning ? style->reasoning->before_answer : "";
  json_t *text = rules->constraint ? json_incref(rules->constraint) : free_text(style->calls);
  json_t *answer = json_pack("[s o]", start, text);
  if (!json_array_size(rules->tools)) return answer;
  bool calls_may_follow = !rules->constraint && !*start && !style->calls->is_bare;
  if (calls_may_follow) return json_pack("[o o]", answer, optional(calls(style, rules)));
  return either_of(answer, calls(style, rules));
}

static json_t *notation(const chat_style *style) {
  const tool_call_format *format = style->calls;
  if (!format || format->syntax == ARGUMENTS_JSON) return NULL;
  if (format->syntax == ARGUMENTS_TAGGED) {
    return json_pack("{ss ss ss* ss}", "before_key", format->before_key, "after_key",
                     format->after_key, "after_json_key", format->after_json_key, "after_value",
                     format->after_value);
  }
  char *quote = spell_phrase(style->vocabulary, MARK GEMMA_QUOTE);
  json_t *gemma = json_pack("{ss}", "quote", quote);
  free(quote);
  return gemma;
}

static char *grammar_of(json_t *reply, json_t *arguments_notation) {
  json_t *grammar = json_pack("{so so*}", "reply", reply, "notation", arguments_notation);
  char *text = json_dumps(grammar, JSON_COMPACT);
  json_decref(grammar);
  return text;
}

char *reply_grammar(const chat_style *style, const reply_rules *rules, const token_array *prompt) {
  bool is_needed = rules->constraint || rules->must_call;
  for (size_t i = 0; i < json_array_size(rules->tools); i++) {
    is_needed |= flag_field(function_of(rules->tools, i), "strict", false);
  }
  if (!is_needed) return NULL;
  return grammar_of(json_pack("[o* o]", reasoning(style, prompt), answer_or_calls(style, rules)),
                    notation(style));
}

char *completion_grammar(json_t *constraint) {
  return grammar_of(json_incref(constraint), NULL);
}
