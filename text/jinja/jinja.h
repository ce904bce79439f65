// An interpreter for the subset of Jinja that chat templates use, with transformers' settings.
//
// Anything outside that subset is an error that names it, and so is exceeding the limits on steps,
// depth or memory. Each byte of the output is flagged as the template's own text or as *foreign*:
// untrusted data such as a request's messages, which must never become a control token. A parsed
// template is immutable and may be shared.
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

// Templates assume well-formed data. For example, they add a tool's description to a string even if
// it is missing, or its default even if that is a number. Jinja raises an error there.
typedef enum {
  JINJA_STRICT,  // as in transformers
  // Goes on in these cases:
  // - Added to a string, none or a missing member is empty, and other data is written as JSON.
  // - A member of a missing member is missing too.
  // - A loop over a boolean has no items.
  // - Lists have `append` and `pop`.
  // - The result of `map` and the like prints as a list.
  JINJA_FORGIVING,
} jinja_mode;

// `own` and `foreign` are objects of trusted and untrusted variables. If both have a name, the
// template sees `foreign`'s.
MUST_USE status jinja_render(const jinja_template *self, json_t *own, json_t *foreign,
                             jinja_mode mode, rendered_text *out);
