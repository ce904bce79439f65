// Values as text, the way Python's `str` and `json.dumps` write them.
#pragma once

#include "text/jinja/value.h"

void write_value(workspace *work, writer *out, value self);
string to_string(workspace *work, value self);

typedef struct {
  string comma, colon;
  const string *indent;  // NULL: all on one line
  bool ascii_only, sort_keys;
} json_style;

void write_json(workspace *work, writer *out, value self, const json_style *style);
