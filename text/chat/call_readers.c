#include "text/chat/call_readers.h"

#include <ctype.h>

#include "base/json_input.h"
#include "text/chat/marked_text.h"

static json_t *parse(span text) {
  json_t *value = NULL;
  return json_parse_input(text.bytes, text.size, &value).code == STATUS_OK ? value : NULL;
}

// Takes `arguments`.
static json_t *one_call(span name, json_t *arguments) {
  if (!arguments) return NULL;
  return json_pack("[{ss% so}]", "name", name.bytes, name.size, "arguments", arguments);
}

json_t *read_json_calls(span header, span text) {
  (void)header;
  json_t *calls = parse(text), *call;
  if (calls && !json_is_array(calls)) calls = json_pack("[o]", calls);
  size_t index;
  json_array_foreach(calls, index, call) {
    if (json_object_get(call, "arguments")) continue;
    json_t *parameters = json_object_get(call, "parameters");
    json_object_set_new(call, "arguments", parameters ? json_incref(parameters) : json_object());
  }
  return calls;
}

json_t *read_harmony_call(span header, span text) {
  const char *found = span_find(header, "to=functions."), *limit = header.bytes + header.size;
  if (!found) return NULL;
  const char *start = found + strlen("to=functions."), *end = start;
  while (end < limit && !isspace((uint8_t)*end)) end++;
  return one_call((span){start, end - start}, parse(text));
}

// ---- Gemma's form. Each function takes what it reads off the start of `rest`.

static bool take_prefix(span *rest, const char *prefix) {
  while (rest->size && isspace((uint8_t)*rest->bytes)) *rest = span_slice(*rest, 1, rest->size);
  size_t size = strlen(prefix);
  if (rest->size < size || memcmp(rest->bytes, prefix, size) != 0) return false;
  *rest = span_slice(*rest, size, rest->size);
  return true;
}

static span take_until(span *rest, const char *stops) {
  size_t size = 0;
  while (size < rest->size && !strchr(stops, rest->bytes[size])) size++;
  span taken = span_slice(*rest, 0, size);
  *rest = span_slice(*rest, size, rest->size);
  while (taken.size && isspace((uint8_t)taken.bytes[taken.size - 1])) taken.size--;
  return taken;
}

// After the opening quote. There are no escapes.
static bool take_quoted(span *rest, span *out) {
  const char *end = span_find(*rest, GEMMA_QUOTE);
  if (!end) return false;
  *out = (span){rest->bytes, end - rest->bytes};
  *rest = span_slice(*rest, out->size + strlen(GEMMA_QUOTE), rest->size);
  return true;
}

static json_t *take_value(span *rest, int depth);

static bool take_member(span *rest, int depth, json_t *container) {
  if (json_is_array(container)) return !json_array_append_new(container, take_value(rest, depth));
  span key;
  if (!take_prefix(rest, GEMMA_QUOTE)) {
    key = take_until(rest, ":,{}");
  } else if (!take_quoted(rest, &key)) {
    return false;
  }
  return take_prefix(rest, ":") &&
         !json_object_setn_new(container, key.bytes, key.size, take_value(rest, depth));
}

static json_t *take_members(span *rest, int depth, json_t *container, const char *closer) {
  bool is_whole = take_prefix(rest, closer);
  while (!is_whole && depth < JSON_INPUT_DEPTH && take_member(rest, depth + 1, container)) {
    is_whole = take_prefix(rest, closer);
    if (!is_whole && !take_prefix(rest, ",")) break;
  }
  if (is_whole) return container;
  json_decref(container);
  return NULL;
}

static json_t *take_value(span *rest, int depth) {
  if (take_prefix(rest, "{")) return take_members(rest, depth, json_object(), "}");
  if (take_prefix(rest, "[")) return take_members(rest, depth, json_array(), "]");
  span text;
  if (take_prefix(rest, GEMMA_QUOTE)) {
    return take_quoted(rest, &text) ? json_stringn(text.bytes, text.size) : NULL;
  }
  text = take_until(rest, ",]}");
  return spans_equal(text, SPAN("None")) ? json_null() : parse(text);  // as its template writes it
}

json_t *read_gemma_call(span header, span text) {
  (void)header;
  if (!take_prefix(&text, "call:")) return NULL;
  span name = take_until(&text, "{");
  json_t *arguments = take_value(&text, 0);
  if (take_prefix(&text, "") && !text.size) return one_call(name, arguments);
  json_decref(arguments);
  return NULL;
}
