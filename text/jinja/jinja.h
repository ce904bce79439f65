// The part of Jinja that chat templates use, with the settings that transformers gives it.
//
// What lies outside that part is an error that names it, as is a template that goes past the limits
// on steps, depth or memory. Each byte of the output remembers whether the template's author wrote
// it or it came from foreign data. A parsed template is immutable and may be shared.
#pragma once

#include <jansson.h>

#include "text/span.h"

typedef struct jinja_template jinja_template;

MUST_USE status jinja_parse(span source, jinja_template **out);

// Accepts NULL.
void jinja_destroy(jinja_template *self);

typedef struct {
  char *bytes;    // valid UTF-8
  bool *foreign;  // for each byte
  size_t size;
} rendered_text;

// `own` and `foreign` are objects of variables, and the latter win. The caller frees both arrays.
MUST_USE status jinja_render(const jinja_template *self, json_t *own, json_t *foreign,
                             rendered_text *out);
