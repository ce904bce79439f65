#include "checkpoint/checkpoint.h"

#include <fnmatch.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>

#include "checkpoint/container.h"
#include "checkpoint/gguf_parts.h"

static status index_tensors(checkpoint *self) {
  for (size_t i = 0; i < self->tensors.count; i++) {
    tensor *next = &self->tensors.items[i];
    const tensor *twin = map_put(&self->tensors_by_key, next->key, strlen(next->key), next);
    if (twin) {
      return tensor_context(next, failure(STATUS_INVALID_ARGUMENT, "it is also in %s", twin->file));
    }
  }
  return ok();
}

static status read_gguf(checkpoint *self, const char *path) {
  TRY(gguf_read(self, path));
  return gguf_translate(self);
}

static status read_only_gguf(checkpoint *self, const glob_t *files) {
  const char *found = NULL;
  for (size_t i = 0; i < files->gl_pathc; i++) {
    const char *path = files->gl_pathv[i];
    if (!gguf_starts_model(path)) continue;
    if (found) {
      return failure(STATUS_INVALID_ARGUMENT, "%s holds several models: name one, such as %s",
                     self->path, found);
    }
    found = path;
  }
  return read_gguf(self, found ? found : files->gl_pathv[0]);
}

static status read_container(checkpoint *self) {
  struct stat facts;
  if (stat(self->path, &facts)) return failure_from_errno("%s", self->path);
  if (!S_ISDIR(facts.st_mode)) return read_gguf(self, self->path);

  glob_t safetensors = list_files(self->path, "*.safetensors");
  glob_t ggufs = list_files(self->path, "*.gguf");
  status result =
      ggufs.gl_pathc && !safetensors.gl_pathc ? read_only_gguf(self, &ggufs) : folder_read(self);
  globfree(&safetensors);
  globfree(&ggufs);
  return result;
}

static status read_tower(checkpoint *self) {
  TRY(gguf_read(self, self->path));
  return gguf_translate_tower(self);
}

static status open_with(status (*read)(checkpoint *self), const char *path, checkpoint **out) {
  checkpoint *self = NEW(checkpoint);
  self->path = duplicate(path, strlen(path));
  status result = read(self);
  if (result.code == STATUS_OK) result = index_tensors(self);
  if (result.code == STATUS_OK) {
    *out = self;
  } else {
    checkpoint_close(self);
  }
  return result;
}

status checkpoint_open(const char *path, checkpoint **out) {
  return open_with(read_container, path, out);
}

status checkpoint_open_tower(const char *path, checkpoint **out) {
  return open_with(read_tower, path, out);
}

static status find_tower_in(const char *folder, char **out_path) {
  glob_t files = list_files(folder, "*mmproj*.gguf");
  const char *chosen = gguf_choose_tower((const char *const *)files.gl_pathv, files.gl_pathc);
  if (chosen) *out_path = format_string("%s", chosen);
  bool is_clear = chosen || !files.gl_pathc;
  globfree(&files);
  return is_clear ? ok()
                  : failure(STATUS_INVALID_ARGUMENT, "%s has the mmproj files of several models",
                            folder);
}

status checkpoint_find_tower(const checkpoint *model, char **out_path) {
  *out_path = NULL;
  if (!model->gguf.keys) return ok();
  char *path = format_string("%s", model->gguf.file), *folder = dirname(path);
  status result = find_tower_in(folder, out_path);
  if (result.code == STATUS_OK && !*out_path && fnmatch("*/snapshots/*/*", folder, 0) == 0) {
    result = find_tower_in(dirname(folder), out_path);
  }
  free(path);
  return result;
}

void checkpoint_close(checkpoint *self) {
  if (!self) return;
  json_decref(self->config.keys);
  json_decref(self->generation.keys);
  json_decref(self->quantization.keys);
  json_decref(self->gguf.keys);
  map_deinit(&self->tensors_by_key);
  for (size_t i = 0; i < self->tensors.count; i++) {
    free(self->tensors.items[i].key);
    free(self->tensors.items[i].name);
  }
  free(self->tensors.items);
  for (size_t i = 0; i < self->files.count; i++) file_unmap(&self->files.items[i]);
  free(self->files.items);
  free(self->path);
  free(self);
}

const tensor *checkpoint_find(const checkpoint *self, const char *key) {
  return map_get(&self->tensors_by_key, key, strlen(key));
}
