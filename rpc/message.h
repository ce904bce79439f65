// protobuf-c messages of any type, and their strings. Any thread may call these.
//
// In C, every `string` field is a `byte_string`: it may hold a NUL, does not end in one, and has
// NULL data when empty. Its UTF-8, and the values of enums, are for the reader to check.
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <string.h>

#include "base/status.h"

typedef ProtobufCMessage message;
typedef ProtobufCBinaryData byte_string;

// Borrows a C string.
static inline byte_string byte_string_of(const char *text) {
  return (byte_string){.len = strlen(text), .data = (uint8_t *)text};
}

static inline bool byte_string_equals(byte_string bytes, const char *text) {
  return bytes.len == strlen(text) && (bytes.len == 0 || memcmp(bytes.data, text, bytes.len) == 0);
}

// Reads bytes from a peer. Refuses what is malformed or would take undue memory.
MUST_USE status message_parse(const ProtobufCMessageDescriptor *type, byte_string packed,
                              message **out);

// The caller frees the bytes.
byte_string message_pack(const message *self);

// The string field of this name. Empty if the type has none.
byte_string message_string(const message *self, const char *name);

// A deep copy, except that it shares the long strings of a frozen message, or of a copy of one.
message *message_copy(const message *original);

// Promises that the strings of a parsed or copied message will not change, and that only
// `message_free` will free them. Copies then share its long strings by reference counting, so an
// image file is held once however many calls it passes through.
void message_freeze(message *self);

// Moves what a parsed or copied message holds into a new one, and leaves it empty.
message *message_take(message *original);

// Appends `extra` items to a repeated field's array, and returns the array, which may have moved.
void *list_join(void *items, size_t *count, const void *more, size_t extra, size_t item_bytes);

// Moves a repeated field's items to the end of another message's, with all that they point to.
#define MOVE_ITEMS(into, from, list)                                                           \
  ((into)->list = (__typeof__((into)->list))list_join((void *)(into)->list, &(into)->n_##list, \
                                                      (void *)(from)->list, (from)->n_##list,  \
                                                      sizeof *(into)->list),                   \
   (from)->n_##list = 0)

static inline void byte_string_append(byte_string *text, byte_string more) {
  text->data = list_join(text->data, &text->len, more.data, more.len, 1);
}

// Releases a parsed or copied message. Accepts NULL.
void message_free(message *self);
