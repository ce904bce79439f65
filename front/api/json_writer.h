// Writes JSON straight into a buffer, from a pattern. Any thread may call it.
//
// A tree of jansson's values would take twenty times the memory of a response's text.
#pragma once

#include "front/text/spans.h"
#include "rpc/message.h"
#include "text/span.h"

// Like printf. In the pattern, ' stands for ", and a comma is dropped at the start of the buffer, a
// list or an object, so that every item can begin with one.
//
//     %s  const char *  a string, or null for NULL        %u  unsigned
//     %b  byte_string   a string, which must be UTF-8     %z  size_t
//     %r  span          JSON, or other text, as it is     %f  double, with the digits of a float
void put_json(byte_array *out, const char *pattern, ...);

// Writes escaped text, without quotes around it.
void write_escaped(byte_array *out, byte_string text);

// Writes a JSON list of token ids.
void write_ids(byte_array *out, const int32_t *ids, size_t count);
