// Reads the fields of a request's JSON into messages, on any one thread.
//
// A null field counts as absent. The first error is kept in `fault`, and a bad field reads as
// absent, so callers need not check each read. Free the messages with `message_free`.
#pragma once

#include <jansson.h>

#include "rpc/message.h"
#include "text/span.h"

typedef struct {
  json_t *object;
  status *fault;
  json_t *unread;  // only of a body
} fields;

// `fields_finish` frees the body, and refuses any field that is not blank and was never read.
fields fields_of_body(span body, status *fault);
void fields_finish(fields *body);

// Counts these fields as read. The list ends with NULL.
void fields_accept(const fields *body, const char *const *keys);

// Ignores all the unread fields, and logs their names with `note_passed_over`.
void fields_pass_over_rest(const fields *body);

// Logs, once for each name, that a field, tool or the like is ignored. Only a name in snake_case is
// logged, since any other might be a user's text.
void note_passed_over(const char *what, const char *name);

// An object within another. `name` is for messages.
fields fields_within(const fields *outer, json_t *object, const char *name);

void fields_refuse(const fields *self, const char *format, ...) PRINTF_LIKE(2);

// Each gives NULL or `otherwise` if the field is absent. A number may come as a string, and an
// integer as a real with no fraction.
json_t *any_field(const fields *self, const char *key);
json_t *list_field(const fields *self, const char *key);
json_t *string_field(const fields *self, const char *key);
fields object_field(const fields *self, const char *key);
bool flag_field(const fields *self, const char *key, bool otherwise);
double real_field(const fields *self, const char *key, double otherwise);
json_int_t integer_field(const fields *self, const char *key, json_int_t least, json_int_t most,
                         json_int_t otherwise);

// Whether it is absent, null, or an empty string, list or object.
bool is_blank(const json_t *value);

bool is_word(const json_t *string, const char *word);

// Each is empty for NULL. The first borrows, and the others are copies.
byte_string view_string(const json_t *string);
byte_string copy_string(const json_t *string);
byte_string copy_as_json(const json_t *value);
int32_t *copy_ids(const fields *self, const json_t *list, size_t *out_count);

void *new_message(const ProtobufCMessageDescriptor *type);
#define NEW_MESSAGE(name) new_message(&sheaf__v1__##name##__descriptor)

// Adds an item to a message's repeated field.
#define APPEND_TO(owner, list, item)                     \
  ((owner)->list = (__typeof__((owner)->list))list_join( \
       (void *)(owner)->list, &(owner)->n_##list,        \
       (const void *)(__typeof__ (*(owner)->list)[]){item}, 1, sizeof *(owner)->list))
