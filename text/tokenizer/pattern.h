// Searches for a literal string or a regular expression in valid UTF-8, through PCRE2.
//
// A pattern is immutable and may be shared. A matcher holds one thread's working memory.
#pragma once

#include <stdbool.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/tokenizer/spec.h"

typedef pcre2_code pattern;

typedef struct {
  pcre2_match_data *found;
  pcre2_match_context *limits;
  int error;
} matcher;

typedef struct {
  size_t start, end;
} match;

// Refuses a pattern that can match empty text, so a search always makes progress.
MUST_USE status pattern_create(pattern_spec spec, pattern **out_pattern);
void pattern_destroy(pattern *compiled);

void matcher_init(matcher *search);
void matcher_deinit(matcher *search);

// Finds the first match at or after `from`. A search that fails finds nothing, and is reported
// by `matcher_status`.
bool pattern_find(const pattern *compiled, matcher *search, span text, size_t from, match *out);
MUST_USE status matcher_status(const matcher *search);
