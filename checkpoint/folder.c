// A folder as Hugging Face lays it out: configs, a tokenizer, and one safetensors file or an index.

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/container.h"
#include "checkpoint/weight_files.h"

// Leaves `out` alone if the folder has no such file.
static status map_if_present(checkpoint *self, const char *name, mapped_file *out) {
  char *path = format_string("%s/%s", self->path, name);
  bool present = !faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW);  // a broken link fails
  status result = present ? checkpoint_map(self, path, out) : ok();
  free(path);
  return result;
}

static status read_if_present(checkpoint *self, const char *name, document *out) {
  mapped_file file = {0};
  TRY(map_if_present(self, name, &file));
  if (!file.bytes) return ok();
  out->file = file.path;
  return with_context(json_parse_object(file.bytes, file.size_bytes, &out->keys), "%s", file.path);
}

static status read_quantization(checkpoint *self) {
  const json_t *config = self->config.keys;
  // MLX's key comes first, since its converter may leave the source model's in place.
  json_t *const inside[] = {
      json_object_get(config, "quantization"),
      json_object_get(config, "quantization_config"),
      json_object_get(json_object_get(config, "text_config"), "quantization_config"),
      json_object_get(config, "compression_config"),
  };
  for (size_t i = 0; i < COUNT_OF(inside); i++) {
    if (!json_is_object(inside[i])) continue;
    self->quantization = (document){json_incref(inside[i]), self->config.file};
    return ok();
  }
  static const char *const beside[] = {"hf_quant_config.json", "quantize_config.json",
                                       "quant_config.json"};
  for (size_t i = 0; i < COUNT_OF(beside) && !self->quantization.keys; i++) {
    TRY(read_if_present(self, beside[i], &self->quantization));
  }
  return ok();
}

static bool stays_inside(const char *name) {
  return name[0] != '/' && strncmp(name, "../", 3) != 0 && !strstr(name, "/../");
}

typedef ARRAY(char *) path_list;

// Lists each file of the index once.
static status list_shards(const char *folder, const document *index, path_list *paths) {
  json_t *weight_map = json_object_get(index->keys, "weight_map");
  if (!json_object_size(weight_map)) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: weight_map is missing or empty", index->file);
  }
  status result = ok();
  map seen = {0};
  const char *key;
  json_t *value;
  json_object_foreach(weight_map, key, value) {
    const char *name = json_string_value(value);
    if (!name || !stays_inside(name)) {
      result = failure(STATUS_INVALID_ARGUMENT, "%s: tensor %s: %s is not a file inside the folder",
                       index->file, key, name ? name : "its entry");
      break;
    }
    if (!map_put(&seen, name, strlen(name), value)) {
      ARRAY_PUSH(paths, format_string("%s/%s", folder, name));
    }
  }
  map_deinit(&seen);
  return result;
}

static status read_indexed(checkpoint *self) {
  document index = {0};
  TRY(read_if_present(self, "model.safetensors.index.json", &index));
  if (!index.keys) {
    return failure(STATUS_NOT_FOUND, "%s has neither model.safetensors nor its index", self->path);
  }
  path_list paths = {0};
  status result = list_shards(self->path, &index, &paths);
  json_decref(index.keys);
  if (result.code == STATUS_OK) result = safetensors_read(self, paths.items, paths.count);
  for (size_t i = 0; i < paths.count; i++) free(paths.items[i]);
  free(paths.items);
  return result;
}

static status read_weights(checkpoint *self) {
  glob_t found = list_files(self->path, weight_files_pattern(self->config.keys));
  status result =
      found.gl_pathc ? safetensors_read(self, found.gl_pathv, found.gl_pathc) : read_indexed(self);
  globfree(&found);
  return result;
}

// transformers follows these keys to other files than the usual ones.
static status refuse_redirection(const document *config) {
  static const char *const keys[] = {"transformers_weights", "configuration_files"};
  for (size_t i = 0; i < COUNT_OF(keys); i++) {
    const json_t *value = json_object_get(config->keys, keys[i]);
    if (!value || json_is_null(value)) continue;
    return failure(STATUS_UNIMPLEMENTED, "%s: %s is not supported", config->file, keys[i]);
  }
  return ok();
}

// transformers applies an adapter even to a whole model beside it, if PEFT is installed. Nothing
// shows whether those weights have it merged in already.
static status refuse_adapter(const checkpoint *self) {
  glob_t found = list_files(self->path, "adapter_config.json");
  bool has_adapter = found.gl_pathc;
  globfree(&found);
  if (!has_adapter) return ok();
  return failure(
      STATUS_UNIMPLEMENTED,
      "%s holds a PEFT adapter: merge it into its base model, or if these weights have it "
      "merged in, remove adapter_config.json",
      self->path);
}

status folder_read(checkpoint *self) {
  TRY(read_if_present(self, "config.json", &self->config));
  TRY(refuse_adapter(self));
  if (!self->config.keys) return failure(STATUS_NOT_FOUND, "%s has no config.json", self->path);
  TRY(refuse_redirection(&self->config));
  TRY(read_if_present(self, "generation_config.json", &self->generation));
  TRY(read_quantization(self));
  TRY(map_if_present(self, "tokenizer.json", &self->tokenizer));
  return read_weights(self);
}
