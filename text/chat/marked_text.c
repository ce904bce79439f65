#include "text/chat/marked_text.h"

void append_marked(byte_array *out, const tokenizer *vocabulary, int32_t token) {
  span name = tokenizer_control_name(vocabulary, token), text = tokenizer_bytes(vocabulary, token);
  if (name.size) {
    if (!spans_equal(name, SPAN(GEMMA_QUOTE))) append_span(out, SPAN(MARK));
    append_span(out, name);
  } else if (!span_find(text, MARK)) {
    append_span(out, text);
  }
}

char *spell_phrase(const tokenizer *vocabulary, const char *phrase) {
  char *spelled = allocate(strlen(phrase) + 1, 1), *end = spelled;
  for (; *phrase; phrase++) {
    if (*phrase != *MARK ||
        tokenizer_has_control(vocabulary, (span){phrase + 1, strcspn(phrase, ">]")})) {
      *end++ = *phrase;
    }
  }
  return spelled;
}
