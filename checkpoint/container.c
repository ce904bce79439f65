#include "checkpoint/container.h"

#include <string.h>

status checkpoint_map(checkpoint *self, const char *path, mapped_file *out) {
  static const char pointer[] = "version https://git-lfs";
  TRY(file_map(path, out));
  ARRAY_PUSH(&self->files, *out);
  if (out->size_bytes >= strlen(pointer) && !memcmp(out->bytes, pointer, strlen(pointer))) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "%s is a Git LFS pointer, not the file itself: run `git lfs pull`", path);
  }
  return ok();
}

glob_t list_files(const char *folder, const char *pattern) {
  ARRAY(char) escaped = {0};
  for (const char *letter = folder; *letter; letter++) {
    if (strchr("*?[\\", *letter)) ARRAY_PUSH(&escaped, '\\');
    ARRAY_PUSH(&escaped, *letter);
  }
  ARRAY_PUSH(&escaped, '/');
  ARRAY_APPEND(&escaped, pattern, strlen(pattern) + 1);
  glob_t found = {0};
  glob(escaped.items, 0, NULL, &found);
  free(escaped.items);
  return found;
}
