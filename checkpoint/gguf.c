// GGUF: a header, typed keys, tensor records, and then the tensors' data, each piece aligned.

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "checkpoint/container.h"
#include "checkpoint/gguf_parts.h"

// Indexed by GGUF's type id. Those with only a name are refused by that name.
static const tensor_type types[] = {
    [0] = {"F32", TENSOR_F32, 1, 4},
    [1] = {"F16", TENSOR_F16, 1, 2},
    [2] = {"Q4_0", TENSOR_Q4_0, 32, 18},
    [3] = {"Q4_1", TENSOR_Q4_1, 32, 20},
    [6] = {"Q5_0", TENSOR_Q5_0, 32, 22},
    [7] = {"Q5_1", TENSOR_Q5_1, 32, 24},
    [8] = {"Q8_0", TENSOR_Q8_0, 32, 34},
    [10] = {"Q2_K", TENSOR_Q2_K, 256, 84},
    [11] = {"Q3_K", TENSOR_Q3_K, 256, 110},
    [12] = {"Q4_K", TENSOR_Q4_K, 256, 144},
    [13] = {"Q5_K", TENSOR_Q5_K, 256, 176},
    [14] = {"Q6_K", TENSOR_Q6_K, 256, 210},
    [20] = {"IQ4_NL", TENSOR_IQ4_NL, 32, 18},
    [23] = {"IQ4_XS", TENSOR_IQ4_XS, 256, 136},
    [30] = {"BF16", TENSOR_BF16, 1, 2},
    [39] = {"MXFP4", TENSOR_MXFP4, 32, 17},
    [16].name = "IQ2_XXS",
    [17].name = "IQ2_XS",
    [18].name = "IQ3_XXS",
    [19].name = "IQ1_S",
    [21].name = "IQ3_S",
    [22].name = "IQ2_S",
    [29].name = "IQ1_M",
    [40].name = "NVFP4",
};

typedef enum {
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  F32,
  BOOL,
  STRING,
  LIST,
  U64,
  I64,
  F64,
  VALUE_TYPES
} value_type;

enum { TENSOR_LIMIT = 1 << 20, DEPTH_LIMIT = 8, NAME_LIMIT = 256 };

// Reads a header. After the first fault it gives only zeros.
typedef struct {
  const uint8_t *next;
  const uint8_t *end;
  size_t values;
  const char *fault;
} cursor;

static void set_fault(cursor *at, const char *fault) {
  if (!at->fault) at->fault = fault;
}

static const void *take_bytes(cursor *at, uint64_t count) {
  if (count > (uint64_t)(at->end - at->next)) set_fault(at, "the file is truncated in its header");
  if (at->fault) return NULL;
  at->next += count;
  return at->next - count;
}

static uint64_t take_number(cursor *at, int size_bytes) {
  uint64_t number = 0;
  const void *bytes = take_bytes(at, size_bytes);
  if (bytes) memcpy(&number, bytes, size_bytes);
  return number;
}

static char *take_name(cursor *at) {
  uint64_t length = take_number(at, 8);
  const char *text = take_bytes(at, length);
  if (length > NAME_LIMIT) set_fault(at, "a name is too long");
  return duplicate(text, at->fault ? 0 : length);
}

static json_t *real_value(double number) {
  return isfinite(number) ? json_real(number) : json_string("NaN");
}

static json_t *take_scalar(cursor *at, value_type type) {
  static const int sizes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, [U64] = 8, 8, 8};
  union {
    uint64_t bits;
    float f32;
    double f64;
  } value = {take_number(at, sizes[type])};
  if (type == BOOL) return json_boolean(value.bits);
  if (type == F32 || type == F64) return real_value(type == F32 ? value.f32 : value.f64);
  if (type == U64 && value.bits > INT64_MAX) return json_real((double)value.bits);
  int spare = type == I8 || type == I16 || type == I32 ? 64 - 8 * sizes[type] : 0;
  return json_integer((int64_t)(value.bits << spare) >> spare);
}

static json_t *take_value(cursor *at, uint64_t type, int depth) {
  if (type >= VALUE_TYPES) set_fault(at, "a value has an unknown type");
  if (++at->values > JSON_VALUE_LIMIT || depth > DEPTH_LIMIT) {
    set_fault(at, "there are too many values");
  }
  if (at->fault) return json_null();
  if (type == STRING) {
    uint64_t length = take_number(at, 8);
    const char *text = take_bytes(at, length);
    return text ? json_stringn_nocheck(text, length) : json_null();
  }
  if (type != LIST) return take_scalar(at, type);

  uint64_t item_type = take_number(at, 4);
  json_t *list = json_array();
  for (uint64_t left = take_number(at, 8); left && !at->fault; left--) {
    json_array_append_new(list, take_value(at, item_type, depth + 1));
  }
  return list;
}

static status read_keys(cursor *at, uint64_t count, const char *path, json_t *keys) {
  status result = ok();
  for (; count && !at->fault; count--) {
    char *key = take_name(at);
    if (json_object_get(keys, key)) set_fault(at, "it occurs twice");
    json_object_set_new_nocheck(keys, key, take_value(at, take_number(at, 4), 0));
    if (at->fault && *key) {
      result = failure(STATUS_INVALID_ARGUMENT, "%s: key %s: %s", path, key, at->fault);
    }
    free(key);
  }
  return result;
}

// Tensors follow one another, so a record's offset must be `*data_bytes`, which then grows.
static status read_record(cursor *at, size_t alignment, size_t *data_bytes, tensor *out) {
  uint64_t rank = take_number(at, 4);
  if (rank > RANK_LIMIT) return failure(STATUS_INVALID_ARGUMENT, "it has %" PRIu64 " axes", rank);
  out->shape.rank = (int)rank;
  while (rank--) out->shape.sizes[rank] = (int64_t)take_number(at, 8);
  uint64_t id = take_number(at, 4);
  uint64_t offset = take_number(at, 8);
  if (at->fault) return failure(STATUS_INVALID_ARGUMENT, "%s", at->fault);

  if (id >= COUNT_OF(types) || !types[id].name) {
    return failure(STATUS_UNIMPLEMENTED, "unknown type %" PRIu64, id);
  }
  out->type = &types[id];
  if (!out->type->block_bytes) {
    return failure(STATUS_UNIMPLEMENTED, "type %s is not supported", out->type->name);
  }
  TRY(tensor_measure(out, &out->size_bytes));
  if (offset != *data_bytes || offset > INT64_MAX) {
    return failure(STATUS_INVALID_ARGUMENT, "its data do not follow the tensor before");
  }
  *data_bytes += ROUND_UP(out->size_bytes, alignment);
  return ok();
}

static status read_tensors(checkpoint *self, const mapped_file *file, cursor *at, uint64_t count,
                           size_t alignment) {
  size_t first = self->tensors.count;
  if (count > TENSOR_LIMIT - first) set_fault(at, "there are too many tensors");
  for (size_t data_bytes = 0; count && !at->fault; count--) {
    ARRAY_PUSH(&self->tensors, (tensor){.name = take_name(at), .file = file->path});
    tensor *added = &self->tensors.items[self->tensors.count - 1];
    if (!at->fault) TRY(tensor_context(added, read_record(at, alignment, &data_bytes, added)));
  }
  if (at->fault) return failure(STATUS_INVALID_ARGUMENT, "%s: %s", file->path, at->fault);

  size_t offset = at->next - file->bytes;
  for (size_t i = first; i < self->tensors.count; i++) {
    tensor *next = &self->tensors.items[i];
    size_t start = ROUND_UP(offset, alignment);
    offset = start + next->size_bytes;
    if (offset > file->size_bytes) {
      return tensor_context(
          next, failure(STATUS_INVALID_ARGUMENT, "the file is truncated, %zu bytes before its end",
                        offset - file->size_bytes));
    }
    next->bytes = file->bytes + start;
  }
  return ok();
}

static status read_file(checkpoint *self, const char *path, document *out) {
  mapped_file file;
  TRY(checkpoint_map(self, path, &file));
  out->file = file.path;
  cursor at = {.next = file.bytes, .end = file.bytes + file.size_bytes};
  const void *magic = take_bytes(&at, 4);
  if (!magic || memcmp(magic, "GGUF", 4) != 0) {
    return failure(STATUS_INVALID_ARGUMENT, "%s is neither a GGUF file nor a model's folder", path);
  }
  uint64_t version = take_number(&at, 4);
  if (!at.fault && version != 2 && version != 3) {
    return failure(STATUS_UNIMPLEMENTED, "%s: GGUF version %" PRIu64 " is not supported", path,
                   version);
  }
  uint64_t tensor_count = take_number(&at, 8);
  TRY(read_keys(&at, take_number(&at, 8), path, out->keys));

  const json_t *stated = json_object_get(out->keys, "general.alignment");
  json_int_t alignment = stated ? json_integer_value(stated) : 32;
  if (alignment < 1 || alignment > UINT32_MAX) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: general.alignment is not a size", path);
  }
  return read_tensors(self, &file, &at, tensor_count, alignment);
}

static status read_part(checkpoint *self, const char *path, int index, int count) {
  document part = {.keys = json_object()};
  status result = read_file(self, path, &part);
  json_int_t stated_index = json_integer_value(json_object_get(part.keys, "split.no"));
  json_int_t stated_count = MAX(1, json_integer_value(json_object_get(part.keys, "split.count")));
  if (index == 0) {
    self->gguf = part;
  } else {
    json_decref(part.keys);
  }
  if (result.code != STATUS_OK || (stated_index == index && stated_count == count)) return result;
  return failure(STATUS_INVALID_ARGUMENT,
                 "%s: split.no is %lld and split.count %lld, but its name makes it part %d of %d",
                 path, stated_index, stated_count, index + 1, count);
}

status gguf_read(checkpoint *self, const char *path) {
  int count = gguf_part_of(path).count;
  for (int index = 0; index < count; index++) {
    char *part_path = gguf_part_name(path, index + 1);
    status result = read_part(self, part_path, index, count);
    free(part_path);
    TRY(result);
  }
  return ok();
}
