#include "text/tokenizer/pattern.h"

static status pcre2_failure(status_code code, int error) {
  PCRE2_UCHAR reason[128];
  pcre2_get_error_message(error, reason, sizeof reason);
  return failure(code, "%s", (const char *)reason);
}

// `tokenizers` uses Oniguruma, from which PCRE2 differs in these: its \s matches U+180E, and its
// \p{Han} matches the punctuation that Chinese shares with other scripts.
static const struct {
  const char *oniguruma, *pcre2;
} translations[] = {
    {"\\s", "\\p{White_Space}"},
    {"\\S", "\\P{White_Space}"},
    {"\\p{Han}", "\\p{sc:Han}"},
};

static void translate_regex(span source, byte_array *out) {
  for (size_t at = 0; at < source.size;) {
    size_t size = source.bytes[at] == '\\' && at + 1 < source.size ? 2 : 1;
    span item = span_slice(source, at, at + size);
    for (size_t i = 0; i < COUNT_OF(translations); i++) {
      span from = span_of_text(translations[i].oniguruma);
      if (from.size > source.size - at || memcmp(source.bytes + at, from.bytes, from.size) != 0)
        continue;
      item = span_of_text(translations[i].pcre2);
      size = from.size;
    }
    append_span(out, item);
    at += size;
  }
}

static status compile(span source, uint32_t options, pattern **out_pattern) {
  int error;
  size_t offset;
  pattern *compiled = pcre2_compile((PCRE2_SPTR)source.bytes, source.size, options | PCRE2_UTF,
                                    &error, &offset, NULL);
  if (!compiled) return pcre2_failure(STATUS_INVALID_ARGUMENT, error);
  uint32_t matches_empty;
  pcre2_pattern_info(compiled, PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty) {
    pattern_destroy(compiled);
    return failure(STATUS_UNIMPLEMENTED, "it can match empty text, which is not supported");
  }
  pcre2_jit_compile(compiled, PCRE2_JIT_COMPLETE);
  *out_pattern = compiled;
  return ok();
}

status pattern_create(pattern_spec spec, pattern **out_pattern) {
  status result;
  if (spec.is_regex) {
    byte_array regex = {0};
    translate_regex(spec.source, &regex);
    result =
        compile(span_of(&regex),
                PCRE2_UCP | PCRE2_ALT_EXTENDED_CLASS | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                out_pattern);
    free(regex.items);
  } else {
    result = compile(spec.source, PCRE2_LITERAL, out_pattern);
  }
  return with_context(result, "pattern \"%.*s\"", SPAN_FORMAT(spec.source));
}

void pattern_destroy(pattern *compiled) {
  pcre2_code_free(compiled);
}

void matcher_init(matcher *search) {
  *search = (matcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL), 0};
  if (!search->found || !search->limits) abort();
  // Backing out of one long run of spaces takes a step for each, past the default limit.
  pcre2_set_match_limit(search->limits, UINT32_MAX);
}

void matcher_deinit(matcher *search) {
  pcre2_match_data_free(search->found);
  pcre2_match_context_free(search->limits);
}

bool pattern_find(const pattern *compiled, matcher *search, span text, size_t from, match *out) {
  if (from == text.size || search->error) return false;
  int result = pcre2_match(compiled, (PCRE2_SPTR)text.bytes, text.size, from, PCRE2_NO_UTF_CHECK,
                           search->found, search->limits);
  if (result < 0) {
    if (result != PCRE2_ERROR_NOMATCH) search->error = result;
    return false;
  }
  const size_t *offsets = pcre2_get_ovector_pointer(search->found);
  *out = (match){offsets[0], offsets[1]};
  return true;
}

status matcher_status(const matcher *search) {
  if (!search->error) return ok();
  return with_context(pcre2_failure(STATUS_INVALID_ARGUMENT, search->error),
                      "the tokenizer's pattern failed on this text");
}
