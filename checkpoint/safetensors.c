// safetensors: the length of a JSON header, the header, and data that its tensors cover exactly.

#include <string.h>

#include "base/numbers.h"
#include "checkpoint/container.h"

static const tensor_type types[] = {
    {"BF16", TENSOR_BF16, 1, 2},
    {"F16", TENSOR_F16, 1, 2},
    {"F32", TENSOR_F32, 1, 4},
    {"U8", TENSOR_U8, 1, 1},
    {"I8", TENSOR_I8, 1, 1},
    {"U32", TENSOR_U32, 1, 4},
    {"I32", TENSOR_I32, 1, 4},
    {"F8_E4M3", TENSOR_E4M3, 1, 1},
    {"F8_E5M2", TENSOR_E5M2, 1, 1},
    {"F8_E8M0", TENSOR_E8M0, 1, 1},
    {"BOOL", TENSOR_OTHER, 1, 1},
    {"U16", TENSOR_OTHER, 1, 2},
    {"I16", TENSOR_OTHER, 1, 2},
    {"U64", TENSOR_OTHER, 1, 8},
    {"I64", TENSOR_OTHER, 1, 8},
    {"F64", TENSOR_OTHER, 1, 8},
    {"C64", TENSOR_OTHER, 1, 8},
    {"F8_E4M3FNUZ", TENSOR_OTHER, 1, 1},
    {"F8_E5M2FNUZ", TENSOR_OTHER, 1, 1},
    {"F4", TENSOR_OTHER, 2, 1},
    {"F6_E2M3", TENSOR_OTHER, 4, 3},
    {"F6_E3M2", TENSOR_OTHER, 4, 3},
};

typedef struct {
  mapped_file file;
  const uint8_t *data;
  size_t data_bytes;
  ARRAY(tensor) tensors;
  status result;
} shard;

static status read_type(const json_t *entry, tensor *out) {
  const char *name = json_string_value(json_object_get(entry, "dtype"));
  if (!name) return failure(STATUS_INVALID_ARGUMENT, "it has no dtype");
  for (size_t i = 0; i < COUNT_OF(types); i++) {
    out->type = &types[i];
    if (!strcmp(name, types[i].name)) return ok();
  }
  return failure(STATUS_UNIMPLEMENTED, "unknown type %s", name);
}

// Reads a short list of integers, none negative.
static status read_sizes(const json_t *entry, const char *key, tensor_shape *out) {
  const json_t *list = json_object_get(entry, key);
  bool valid = json_is_array(list) && json_array_size(list) <= RANK_LIMIT;
  for (out->rank = 0; valid && out->rank < (int)json_array_size(list); out->rank++) {
    const json_t *size = json_array_get(list, out->rank);
    out->sizes[out->rank] = json_integer_value(size);
    valid = json_is_integer(size) && out->sizes[out->rank] >= 0;
  }
  return valid ? ok() : failure(STATUS_INVALID_ARGUMENT, "its %s is malformed", key);
}

static status read_entry(const shard *from, const json_t *entry, tensor *out) {
  tensor_shape offsets = {0};
  TRY(read_type(entry, out));
  TRY(read_sizes(entry, "shape", &out->shape));
  TRY(read_sizes(entry, "data_offsets", &offsets));
  TRY(tensor_measure(out, &out->size_bytes));
  size_t begin = offsets.sizes[0];
  size_t end = offsets.sizes[1];
  if (offsets.rank != 2 || begin + out->size_bytes != end) {
    return failure(STATUS_INVALID_ARGUMENT, "%s %s takes %zu bytes, but its data_offsets are %s",
                   out->type->name, shape_describe(&out->shape).text, out->size_bytes,
                   shape_describe(&offsets).text);
  }
  if (end > from->data_bytes) {
    return failure(STATUS_INVALID_ARGUMENT, "the file is truncated, %zu bytes before its end",
                   end - from->data_bytes);
  }
  out->bytes = from->data + begin;
  return ok();
}

static status read_entries(shard *self, json_t *header) {
  const char *name;
  json_t *entry;
  json_object_foreach(header, name, entry) {
    if (!strcmp(name, "__metadata__")) continue;
    ARRAY_PUSH(&self->tensors, (tensor){.key = duplicate(name, strlen(name)),
                                        .name = duplicate(name, strlen(name)),
                                        .file = self->file.path});
    tensor *added = &self->tensors.items[self->tensors.count - 1];
    TRY(tensor_context(added, read_entry(self, entry, added)));
  }
  return ok();
}

static int compare_places(const void *left, const void *right) {
  const tensor *a = left;
  const tensor *b = right;
  if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
  return (a->size_bytes > b->size_bytes) - (a->size_bytes < b->size_bytes);
}

static status check_coverage(shard *self) {
  if (self->tensors.count) {
    qsort(self->tensors.items, self->tensors.count, sizeof(tensor), compare_places);
  }
  const uint8_t *covered = self->data;
  for (size_t i = 0; i < self->tensors.count; i++) {
    const tensor *next = &self->tensors.items[i];
    if (next->bytes != covered) {
      return tensor_context(next, failure(STATUS_INVALID_ARGUMENT, "its data %s the tensor before",
                                          next->bytes < covered ? "overlap" : "do not follow"));
    }
    covered += next->size_bytes;
  }
  size_t rest_bytes = self->data + self->data_bytes - covered;
  if (!rest_bytes) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s: the last %zu bytes belong to no tensor",
                 self->file.path, rest_bytes);
}

static status read_shard(shard *self) {
  const mapped_file *file = &self->file;
  uint64_t header_bytes = 0;
  memcpy(&header_bytes, file->bytes, MIN(file->size_bytes, sizeof header_bytes));
  if (file->size_bytes < sizeof header_bytes ||
      header_bytes > file->size_bytes - sizeof header_bytes) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: truncated in its header, or not safetensors",
                   file->path);
  }
  const uint8_t *text = file->bytes + sizeof header_bytes;
  self->data = text + header_bytes;
  self->data_bytes = file->bytes + file->size_bytes - self->data;

  json_t *header;
  TRY(with_context(json_parse_object(text, header_bytes, &header), "%s: header", file->path));
  status result = read_entries(self, header);
  json_decref(header);
  return result.code == STATUS_OK ? check_coverage(self) : result;
}

status safetensors_read(checkpoint *self, char *const *paths, size_t count) {
  ARRAY(shard) shards = {0};
  status result = ok();
  for (size_t i = 0; i < count && result.code == STATUS_OK; i++) {
    shard next = {0};
    result = checkpoint_map(self, paths[i], &next.file);
    if (result.code == STATUS_OK) ARRAY_PUSH(&shards, next);
  }
#pragma omp parallel for schedule(dynamic) if (shards.count > 1)
  for (size_t i = 0; i < shards.count; i++) shards.items[i].result = read_shard(&shards.items[i]);

  for (size_t i = 0; i < shards.count; i++) {
    shard *done = &shards.items[i];
    if (result.code == STATUS_OK) result = done->result;
    ARRAY_APPEND(&self->tensors, done->tensors.items, done->tensors.count);
    free(done->tensors.items);
  }
  free(shards.items);
  return result;
}
