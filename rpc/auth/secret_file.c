#include "rpc/auth/secret_file.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/byte_order_mark.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

enum { SIZE_LIMIT_BYTES = 16 << 20 };

// Not mapped, as an editor may shorten the file in the meantime.
static status read_text(secret_file *self, FILE *file) {
  char *text = NEW_ARRAY(char, self->read_as.st_size + 1);
  size_t size_bytes = fread(text, 1, self->read_as.st_size, file);
  size_t mark_bytes = byte_order_mark_bytes(text, size_bytes);
  bool is_text = strlen(text) == size_bytes;
  if (is_text) {
    free(self->text);
    self->text = duplicate(text + mark_bytes, size_bytes - mark_bytes);
  }
  free(text);
  return is_text ? ok() : failure(STATUS_INVALID_ARGUMENT, "%s is not UTF-8 text", self->path);
}

status secret_file_read(secret_file *self) {
  if (!self->path) return ok();
  self->looked_at = clock_seconds();
  if (stat(self->path, &self->read_as) != 0) {
    return failure_from_errno("cannot read %s", self->path);
  }
  if (!S_ISREG(self->read_as.st_mode) || self->read_as.st_size > SIZE_LIMIT_BYTES) {
    return failure(STATUS_INVALID_ARGUMENT, "%s is not a file of at most 16 MiB", self->path);
  }
  FILE *file = fopen(self->path, "re");
  if (!file) return failure_from_errno("cannot read %s", self->path);
  status result = read_text(self, file);
  fclose(file);
  return result;
}

void secret_file_deinit(secret_file *self) {
  free(self->text);
}

status secret_file_key(const secret_file *self, char **out) {
  const char *key = self->text + strspn(self->text, " \t\r\n"), *end = key;
  while (isgraph((unsigned char)*end)) end++;
  if (end == key || end[strspn(end, " \t\r\n")]) {
    return failure(STATUS_INVALID_ARGUMENT, "%s must hold one key and nothing else", self->path);
  }
  *out = duplicate(key, end - key);
  return ok();
}

static bool is_same(const struct stat *left, const struct stat *right) {
  return left->st_ino == right->st_ino && left->st_size == right->st_size &&
         left->st_ctim.tv_sec == right->st_ctim.tv_sec &&
         left->st_ctim.tv_nsec == right->st_ctim.tv_nsec;
}

bool secret_file_refresh(secret_file *self) {
  if (!self->path || clock_seconds() < self->looked_at + 1) return false;
  self->looked_at = clock_seconds();
  struct stat now = {0};
  stat(self->path, &now);
  if (is_same(&now, &self->read_as)) return false;
  self->read_as = now;
  status result = secret_file_read(self);
  if (result.code != STATUS_OK) log_warning("%s; its old contents stay in force", result.message);
  return result.code == STATUS_OK;
}
