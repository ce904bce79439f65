#include "rpc/message.h"

#include "base/memory.h"

// Hands out a budget that is never refunded, so that it bounds the time too: protobuf-c copies a
// message's lists each time that the message is repeated.
static void *allocate_from_budget(void *context, size_t size_bytes) {
  size_t *budget_bytes = context;
  if (size_bytes >= *budget_bytes) {
    *budget_bytes = 0;
    return NULL;
  }
  *budget_bytes -= size_bytes;
  return malloc(size_bytes);
}

static void release(void *context, void *memory) {
  (void)context;
  free(memory);
}

status message_parse(const ProtobufCMessageDescriptor *type, byte_string packed, message **out) {
  // The densest honest message is a list of one-byte ids, which take four bytes each in C.
  size_t budget_bytes = 5 * packed.len + (1 << 20);
  ProtobufCAllocator allocator = {allocate_from_budget, release, &budget_bytes};
  *out = protobuf_c_message_unpack(type, &allocator, packed.len, packed.data);
  if (*out) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "the %s %s", type->short_name,
                 budget_bytes ? "is malformed" : "has too many fields");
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
    for (byte_string *each = values; count--; each++) {
      each->data = each->len ? duplicate(each->data, each->len) : NULL;
    }
  } else if (type == PROTOBUF_C_TYPE_MESSAGE) {
    for (message **each = values; count--; each++) {
      if (*each) *each = message_copy(*each);
    }
  }
}

static void own_field(message *copy, const ProtobufCFieldDescriptor *field) {
  void *member = (char *)copy + field->offset;
  const void *quantifier = (char *)copy + field->quantifier_offset;
  if (field->label == PROTOBUF_C_LABEL_REPEATED) {
    size_t count = *(const size_t *)quantifier;
    void **list = member;
    *list = count ? duplicate(*list, count * value_bytes(field->type)) : NULL;
    own_values(field->type, *list, count);
  } else if (!(field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) ||
             *(const uint32_t *)quantifier == field->id) {
    own_values(field->type, member, 1);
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
  // A message does not know its lists' capacity. Asking for the same size again copies nothing.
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
  protobuf_c_message_free_unpacked(self, NULL);
}
