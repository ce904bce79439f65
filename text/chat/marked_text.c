#include "text/chat/marked_text.h"

void append_marked(byte_array *out, const tokenizer *vocabulary, int32_t token) {
  span name = tokenizer_control_name(vocabulary, token), text = tokenizer_bytes(vocabulary, token);
  if (name.size) {
    append_span(out, SPAN(MARK));
    append_span(out, name);
  } else if (!span_find(text, MARK)) {
    append_span(out, text);
  }
}

void append_unmarked(byte_array *out, const char *phrase) {
  for (; *phrase; phrase++) {
    if (*phrase != *MARK) ARRAY_PUSH(out, *phrase);
  }
}

// A token's name ends at its closing bracket, except for DeepSeek's ｜DSML｜, which is between
// bars.
static span name_at(const char *text) {
  static const char bar[] = "｜";
  if (strncmp(text, bar, strlen(bar)) != 0) return (span){text, strcspn(text, ">]") + 1};
  return (span){text, strstr(text + 1, bar) + strlen(bar) - text};
}

char *spell_phrase(const tokenizer *vocabulary, const char *phrase) {
  char *spelled = allocate(strlen(phrase) + 1, 1), *end = spelled;
  for (; *phrase; phrase++) {
    if (*phrase != *MARK || tokenizer_has_control(vocabulary, name_at(phrase + 1))) {
      *end++ = *phrase;
    }
  }
  return spelled;
}
