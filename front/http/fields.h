// Reads the fields of a request's JSON into messages, on any one thread.
//
// A null field is an absent one. The first fault is kept, and a field that is at fault reads as
// absent, so readers need no checks. What they make is released by `message_free`.
#pragma once

#include <jansson.h>

#include "rpc/message.h"

typedef struct {
  json_t *object;
  status *fault;
  json_t *unread;  // only of a body
} fields;

// `fields_finish` makes a fault of any field of the body that nothing has read.
fields fields_of_body(json_t *body, status *fault);
void fields_finish(fields *body);

// An object within another. `name` is for messages.
fields fields_within(const fields *outer, json_t *object, const char *name);

void fields_refuse(const fields *self, const char *format, ...) PRINTF_LIKE(2);

// Each gives NULL or `otherwise` if the field is absent.
json_t *any_field(const fields *self, const char *key);
json_t *list_field(const fields *self, const char *key);
json_t *number_field(const fields *self, const char *key);
json_t *string_field(const fields *self, const char *key);
fields object_field(const fields *self, const char *key);
bool flag_field(const fields *self, const char *key, bool otherwise);
json_int_t integer_field(const fields *self, const char *key, json_int_t least, json_int_t most,
                         json_int_t otherwise);

// Each is a copy, and empty for NULL.
byte_string copy_string(const json_t *string);
byte_string copy_as_json(const json_t *value);
int32_t *copy_ids(const fields *self, const json_t *list, size_t *out_count);

bool is_word(const json_t *string, const char *word);

void *new_message(const ProtobufCMessageDescriptor *type);
#define NEW_MESSAGE(name) new_message(&sheaf__v1__##name##__descriptor)

// Text that a reply holds.
json_t *json_of_text(byte_string text);
