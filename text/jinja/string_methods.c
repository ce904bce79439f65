// A string's methods.
#include <string.h>
#include <utf8proc.h>

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

static value strip_ends(invocation *call, string_ends ends) {
  value given = argument(call, 0, "chars");
  string characters = is_given(given) ? need_string(call->work, given) : own_string("");
  return string_value(call->work, string_strip(call->work, to_string(call->work, call->subject),
                                               is_given(given) ? &characters : NULL, ends));
}

value strip_both(invocation *call) {
  return strip_ends(call, BOTH_ENDS);
}

static value strip_left(invocation *call) {
  return strip_ends(call, LEFT_END);
}

static value strip_right(invocation *call) {
  return strip_ends(call, RIGHT_END);
}

static value has_affix(invocation *call, string_ends end) {
  string text = *call->subject.text;
  value given = argument(call, 0, "");
  collection choices = given.kind == VALUE_TUPLE ? *given.items : (collection){&given, .count = 1};
  spend(call->work, choices.count);
  for (size_t i = 0; i < choices.count; i++) {
    string affix = need_string(call->work, choices.values[i]);
    if (affix.size > text.size) continue;
    size_t start = end == LEFT_END ? 0 : text.size - affix.size;
    if (!string_compare(call->work, string_slice(text, start, start + affix.size), affix)) {
      return BOOLEAN(true);
    }
  }
  return BOOLEAN(false);
}

static value starts_with(invocation *call) {
  return has_affix(call, LEFT_END);
}

static value ends_with(invocation *call) {
  return has_affix(call, RIGHT_END);
}

value split_at(workspace *work, string text, string separator, int64_t most) {
  if (!separator.size) reject(work, "an empty separator is not supported");
  value parts = new_collection(work, VALUE_LIST);
  size_t at = 0;
  for (size_t found; (int64_t)parts.items->count != most &&
                     (found = string_find(work, text, separator, at)) != SIZE_MAX;
       at = found + separator.size) {
    list_add(work, parts.items, string_value(work, string_slice(text, at, found)));
  }
  list_add(work, parts.items, string_value(work, string_slice(text, at, text.size)));
  return parts;
}

static value split_words(workspace *work, string text, int64_t most) {
  value words = new_collection(work, VALUE_LIST);
  while ((text = string_strip(work, text, NULL, LEFT_END)).size) {
    size_t end = (int64_t)words.items->count == most ? text.size : 0;
    for (span next; end < text.size; end += next.size) {
      spend(work, 1);
      next = character_at(span_of_string(text), end);
      if (is_space(code_point_of(next))) break;
    }
    list_add(work, words.items, string_value(work, string_slice(text, 0, end)));
    text = string_slice(text, end, text.size);
  }
  return words;
}

static int64_t limit_argument(invocation *call, size_t position, const char *keyword) {
  value given = argument(call, position, keyword);
  return is_given(given) ? need_integer(call->work, given) : -1;
}

static value split(invocation *call) {
  value separator = argument(call, 0, "sep");
  int64_t most = limit_argument(call, 1, "maxsplit");
  if (!is_given(separator)) return split_words(call->work, *call->subject.text, most);
  return split_at(call->work, *call->subject.text, need_string(call->work, separator), most);
}

value join_values(workspace *work, const collection *items, string separator) {
  writer out = {0};
  spend(work, items->count);
  for (size_t i = 0; i < items->count; i++) {
    if (i) write_string(work, &out, separator);
    write_value(work, &out, items->values[i]);
  }
  return string_value(work, written(&out));
}

static value join(invocation *call) {
  return join_values(call->work, items_of(call->work, argument(call, 0, "")), *call->subject.text);
}

static value replace(invocation *call) {
  workspace *work = call->work;
  value parts = split_at(work, *call->subject.text, need_string(work, argument(call, 0, "old")),
                         limit_argument(call, 2, "count"));
  return join_values(work, parts.items, need_string(work, argument(call, 1, "new")));
}

static value format(invocation *call) {
  workspace *work = call->work;
  const collection *parts = split_at(work, *call->subject.text, own_string("{}"), -1).items;
  writer out = {0};
  for (size_t i = 0; i < parts->count; i++) {
    string part = *parts->values[i].text;
    if (memchr(part.bytes, '{', part.size) || memchr(part.bytes, '}', part.size) ||
        i > call->arguments.count) {
      reject(work, "\"format\" is supported only with an argument for each plain {}");
    }
    if (i) write_value(work, &out, argument(call, i - 1, ""));
    write_string(work, &out, part);
  }
  return string_value(work, written(&out));
}

typedef int32_t case_map(int32_t code_point);

static string change_case(workspace *work, string text, case_map *first, case_map *rest) {
  writer out = {0};
  spend(work, text.size);
  for (size_t at = 0; at < text.size; at += string_character(text, at).size) {
    string character = string_character(text, at);
    int32_t code_point = code_point_of(span_of_string(character));
    write_code_point(work, &out, (at ? rest : first)(code_point), character);
  }
  return written(&out);
}

string lower_case(workspace *work, string text) {
  return change_case(work, text, utf8proc_tolower, utf8proc_tolower);
}

static value lower(invocation *call) {
  return string_value(call->work, lower_case(call->work, *call->subject.text));
}

static value upper(invocation *call) {
  return string_value(
      call->work, change_case(call->work, *call->subject.text, utf8proc_toupper, utf8proc_toupper));
}

static value capitalize(invocation *call) {
  return string_value(
      call->work, change_case(call->work, *call->subject.text, utf8proc_totitle, utf8proc_tolower));
}

const builtin string_methods[] = {
    {"strip", strip_both},
    {"lstrip", strip_left},
    {"rstrip", strip_right},
    {"startswith", starts_with},
    {"endswith", ends_with},
    {"split", split},
    {"join", join},
    {"replace", replace},
    {"format", format},
    {"lower", lower},
    {"upper", upper},
    {"capitalize", capitalize},
    {0},
};
