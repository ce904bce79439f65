#include "front/api/fields.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/json_input.h"
#include "base/log.h"
#include "front/text/spans.h"

void fields_refuse(const fields *self, const char *format, ...) {
  if (self->fault->code != STATUS_OK) return;
  self->fault->code = STATUS_INVALID_ARGUMENT;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(self->fault->message, sizeof self->fault->message, format, arguments);
  va_end(arguments);
}

fields fields_within(const fields *outer, json_t *object, const char *name) {
  if (object && !json_is_object(object)) fields_refuse(outer, "%s must be an object", name);
  return (fields){json_is_object(object) ? object : NULL, .fault = outer->fault};
}

fields fields_of_body(span body, status *fault) {
  json_t *parsed = NULL;
  if (body.size) *fault = json_parse_input(body.bytes, body.size, &parsed);
  fields self = fields_within(&(fields){.fault = fault}, parsed, "the body");
  if (!self.object) json_decref(parsed);
  self.unread = json_copy(self.object);
  return self;
}

void fields_finish(fields *body) {
  const char *key;
  json_t *value;
  json_object_foreach(body->unread, key, value) {
    if (!is_blank(value)) fields_refuse(body, "the field \"%.100s\" is not supported", key);
  }
  json_decref(body->unread);
  json_decref(body->object);
}

void fields_accept(const fields *body, const char *const *keys) {
  while (*keys) any_field(body, *keys++);
}

void fields_pass_over_rest(const fields *body) {
  const char *key;
  json_t *value;
  json_object_foreach(body->unread, key, value) {
    if (!is_blank(value)) note_passed_over("field", key);
  }
  json_object_clear(body->unread);
}

void note_passed_over(const char *what, const char *name) {
  enum { NAME_BYTES = 48, NAME_LIMIT = 256 };
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static char seen[NAME_LIMIT][NAME_BYTES];
  static int seen_count;
  size_t size = name ? strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_") : 0;
  if (!size || size >= NAME_BYTES || name[size]) return;
  pthread_mutex_lock(&lock);
  int at = 0;
  while (at < seen_count && at < NAME_LIMIT && strcmp(seen[at], name) != 0) at++;
  bool is_new = at == seen_count && at < NAME_LIMIT;
  if (is_new) memcpy(seen[seen_count++], name, size);
  pthread_mutex_unlock(&lock);
  if (is_new) log_info("passing over the %s \"%s\" in requests", what, name);
}

json_t *any_field(const fields *self, const char *key) {
  json_object_del(self->unread, key);
  json_t *value = json_object_get(self->object, key);
  return json_is_null(value) ? NULL : value;
}

static json_t *require(const fields *self, const char *key, bool fits, const char *kind) {
  json_t *value = any_field(self, key);
  if (value && !fits) fields_refuse(self, "%s must be %s", key, kind);
  return fits ? value : NULL;
}

json_t *list_field(const fields *self, const char *key) {
  return require(self, key, json_is_array(any_field(self, key)), "a list");
}

json_t *string_field(const fields *self, const char *key) {
  return require(self, key, json_is_string(any_field(self, key)), "a string");
}

fields object_field(const fields *self, const char *key) {
  return fields_within(self, any_field(self, key), key);
}

bool flag_field(const fields *self, const char *key, bool otherwise) {
  const json_t *value = require(self, key, json_is_boolean(any_field(self, key)), "true or false");
  return value ? json_is_true(value) : otherwise;
}

// NaN if it is none.
static double number_of(const json_t *value) {
  if (json_is_number(value)) return json_number_value(value);
  if (!json_string_length(value)) return NAN;
  char *end;
  double number = strtod(json_string_value(value), &end);
  return end == json_string_value(value) + json_string_length(value) ? number : NAN;
}

double real_field(const fields *self, const char *key, double otherwise) {
  double number = number_of(any_field(self, key));
  return require(self, key, !isnan(number), "a number") ? number : otherwise;
}

json_int_t integer_field(const fields *self, const char *key, json_int_t least, json_int_t most,
                         json_int_t otherwise) {
  const json_t *value = any_field(self, key);
  double real = number_of(value);
  bool is_whole = fabs(real) <= 0x1p53 && real == floor(real);
  json_int_t number =
      is_whole && !json_is_integer(value) ? (json_int_t)real : json_integer_value(value);
  if ((is_whole || json_is_integer(value)) && number >= least && number <= most) return number;
  if (value) fields_refuse(self, "%s must be an integer from %lld to %lld", key, least, most);
  return otherwise;
}

bool is_blank(const json_t *value) {
  return !json_is_number(value) && !json_is_boolean(value) && !json_string_length(value) &&
         !json_array_size(value) && !json_object_size(value);
}

byte_string view_string(const json_t *string) {
  return bytes_of_span((span){json_string_value(string), json_string_length(string)});
}

byte_string copy_string(const json_t *string) {
  size_t size = json_string_length(string);
  return (byte_string){.len = size,
                       .data = size ? duplicate(json_string_value(string), size) : NULL};
}

byte_string copy_as_json(const json_t *value) {
  return value ? byte_string_of(json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY))
               : (byte_string){0};
}

int32_t *copy_ids(const fields *self, const json_t *list, size_t *out_count) {
  *out_count = json_array_size(list);
  int32_t *ids = NEW_ARRAY(int32_t, *out_count);
  for (size_t i = 0; i < *out_count; i++) {
    const json_t *id = json_array_get(list, i);
    ids[i] = (int32_t)json_integer_value(id);
    if (!json_is_integer(id) || ids[i] != json_integer_value(id)) {
      fields_refuse(self, "item %zu of a list of tokens is not a token id", i);
    }
  }
  return ids;
}

bool is_word(const json_t *string, const char *word) {
  return json_is_string(string) && json_string_length(string) == strlen(word) &&
         strcmp(json_string_value(string), word) == 0;
}

void *new_message(const ProtobufCMessageDescriptor *type) {
  void *made = allocate(1, type->sizeof_message);
  protobuf_c_message_init(type, made);
  return made;
}
