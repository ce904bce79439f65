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

void rendered_text_deinit(rendered_text *self);

// Templates trust the data more than clients deserve: they add a tool's missing description, or a
// default that is a number, to a string. Jinja raises an error there.
typedef enum {
  JINJA_STRICT,
  // Added to a string, a missing member or none is empty, and other data is JSON. A member of a
  // missing member is missing, a boolean in place of a list is an empty one, lists can change, and
  // what `map` gives prints as a list.
  JINJA_FORGIVING,
} jinja_mode;

// `own` and `foreign` are objects of variables, and the latter win.
MUST_USE status jinja_render(const jinja_template *self, json_t *own, json_t *foreign,
                             jinja_mode mode, rendered_text *out);
