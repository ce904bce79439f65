#include "rpc/message.h"

#include <malloc.h>
#include <pthread.h>

#include "base/map.h"
#include "base/memory.h"

// ---- Long strings that messages share

enum { LONG_STRING_BYTES = 4096 };

typedef struct {
  const void *data;
  size_t owners;
} shared_string;

static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;
static map shared_strings;  // by address

static void start_sharing(byte_string *string) {
  if (string->len < LONG_STRING_BYTES) return;
  pthread_mutex_lock(&shared_lock);
  if (!map_get(&shared_strings, (void *)&string->data, sizeof string->data)) {
    shared_string *added = duplicate(&(shared_string){string->data, 1}, sizeof *added);
    map_put(&shared_strings, (void *)&added->data, sizeof added->data, added);
  }
  pthread_mutex_unlock(&shared_lock);
}

// Returns how many owners it has afterwards: 0 if it is not shared.
static size_t add_owners(const void *data, int change) {
  pthread_mutex_lock(&shared_lock);
  shared_string *found = map_get(&shared_strings, (void *)&data, sizeof data);
  size_t owners = found ? found->owners += change : 0;
  if (found && !owners) free(map_remove(&shared_strings, (void *)&data, sizeof data));
  pthread_mutex_unlock(&shared_lock);
  return owners;
}

static void own_string(byte_string *string) {
  if (string->len >= LONG_STRING_BYTES && add_owners(string->data, 1)) return;
  string->data = string->len ? duplicate(string->data, string->len) : NULL;
}

static void release(void *context, void *memory) {
  (void)context;
  if (malloc_usable_size(memory) < LONG_STRING_BYTES || !add_owners(memory, -1)) free(memory);
}

// ---- Messages

// Frees do not refund the budget, so it bounds the time to parse too: protobuf-c copies a
// submessage's lists each time that the submessage occurs again.
static void *allocate_from_budget(void *context, size_t size_bytes) {
  size_t *budget_bytes = context;
  if (size_bytes >= *budget_bytes) {
    *budget_bytes = 0;
    return NULL;
  }
  *budget_bytes -= size_bytes;
  return malloc(size_bytes);
}

status message_parse(const ProtobufCMessageDescriptor *type, byte_string packed, message **out) {
  // The valid message that grows most is a list of one-byte ids, which take four bytes each in C.
  size_t budget_bytes = 5 * packed.len + (1 << 20);
  ProtobufCAllocator allocator = {allocate_from_budget, release, &budget_bytes};
  *out = protobuf_c_message_unpack(type, &allocator, packed.len, packed.data);
  if (*out) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "the %s %s", type->short_name,
                 budget_bytes ? "is malformed" : "has too many fields");
}

byte_string message_pack(const message *self) {
  uint8_t *packed = NEW_ARRAY(uint8_t, protobuf_c_message_get_packed_size(self));
  return (byte_string){protobuf_c_message_pack(self, packed), packed};
}

byte_string message_string(const message *self, const char *name) {
  const ProtobufCFieldDescriptor *field =
      protobuf_c_message_descriptor_get_field_by_name(self->descriptor, name);
  return field ? *(const byte_string *)((const char *)self + field->offset) : (byte_string){0};
}

static size_t value_bytes(ProtobufCType type) {
  switch (type) {
    case PROTOBUF_C_TYPE_BYTES:
      return sizeof(byte_string);
    case PROTOBUF_C_TYPE_MESSAGE:
      return sizeof(message *);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_DOUBLE:
      return 8;
    default:
      return 4;
  }
}

// Replaces what `count` values point to by copies.
static void own_values(ProtobufCType type, void *values, size_t count) {
  if (type == PROTOBUF_C_TYPE_BYTES) {
    for (byte_string *each = values; count--; each++) own_string(each);
  } else if (type == PROTOBUF_C_TYPE_MESSAGE) {
    for (message **each = values; count--; each++) {
      if (*each) *each = message_copy(*each);
    }
  }
}

// Where a field's values are. One that is not the choice of its `oneof` has none.
static void *values_of(message *self, const ProtobufCFieldDescriptor *field, size_t *count) {
  void *member = (char *)self + field->offset;
  const void *quantifier = (char *)self + field->quantifier_offset;
  if (field->label == PROTOBUF_C_LABEL_REPEATED) {
    *count = *(const size_t *)quantifier;
    return *(void **)member;
  }
  *count =
      !(field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) || *(const uint32_t *)quantifier == field->id;
  return member;
}

static void own_field(message *copy, const ProtobufCFieldDescriptor *field) {
  size_t count;
  void *values = values_of(copy, field, &count);
  if (field->label == PROTOBUF_C_LABEL_REPEATED) {
    values = count ? duplicate(values, count * value_bytes(field->type)) : NULL;
    *(void **)((char *)copy + field->offset) = values;
  }
  own_values(field->type, values, count);
}

void message_freeze(message *self) {
  for (unsigned i = 0; self && i < self->descriptor->n_fields; i++) {
    const ProtobufCFieldDescriptor *field = &self->descriptor->fields[i];
    size_t count;
    void *values = values_of(self, field, &count);
    if (field->type == PROTOBUF_C_TYPE_BYTES) {
      for (byte_string *each = values; count--; each++) start_sharing(each);
    } else if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
      for (message **each = values; count--; each++) message_freeze(*each);
    }
  }
}

message *message_copy(const message *original) {
  const ProtobufCMessageDescriptor *type = original->descriptor;
  message *copy = duplicate(original, type->sizeof_message);
  *copy = (message){.descriptor = type};
  for (unsigned i = 0; i < type->n_fields; i++) own_field(copy, &type->fields[i]);
  return copy;
}

void *list_join(void *items, size_t *count, const void *more, size_t extra, size_t item_bytes) {
  if (extra == 0) return items;
  // A message does not store its lists' capacity. So the size is rounded up to a power of two, and
  // most calls ask `realloc` for the size that the list already has.
  size_t capacity = 0, rounded = (size_t)1 << (64 - __builtin_clzl(*count + extra));
  items = array_grow(items, &capacity, rounded, item_bytes);
  array_append(items, count, more, extra, item_bytes);
  return items;
}

message *message_take(message *original) {
  message *taken = duplicate(original, original->descriptor->sizeof_message);
  protobuf_c_message_init(taken->descriptor, original);
  return taken;
}

void message_free(message *self) {
  protobuf_c_message_free_unpacked(self, &(ProtobufCAllocator){.free = release});
}
