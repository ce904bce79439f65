// Linked into a copy of `sheaf`, this logs how many bytes of each safetensors file the process has
// touched, in whole pages. The weights must all be zero.
//
// The kernel maps a file's pages many at a time, so anonymous memory stands in for the file: each
// page of that becomes resident only when it is read, and takes no room.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
status __real_file_map(const char *path, mapped_file *out);
status __wrap_file_map(const char *path, mapped_file *out);
void __real_file_unmap(mapped_file *file);
void __wrap_file_unmap(mapped_file *file);

static bool holds_weights(const char *path) {
  const char *suffix = path ? strrchr(path, '.') : NULL;
  return suffix && strcmp(suffix, ".safetensors") == 0;
}

status __wrap_file_map(const char *path, mapped_file *out) {
  TRY(__real_file_map(path, out));
  if (!holds_weights(path)) return ok();
  void *copy =
      mmap(NULL, out->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return failure_from_errno("%s", path);
  madvise(copy, out->size_bytes, MADV_NOHUGEPAGE);
  uint64_t header_bytes;
  memcpy(&header_bytes, out->bytes, sizeof header_bytes);
  memcpy(copy, out->bytes, sizeof header_bytes + header_bytes);
  munmap((void *)out->bytes, out->size_bytes);
  out->bytes = copy;
  return ok();
}

void __wrap_file_unmap(mapped_file *file) {
  if (holds_weights(file->path)) {
    size_t pages = DIVIDE_UP(file->size_bytes, getpagesize()), touched = 0;
    uint8_t *resident = NEW_ARRAY(uint8_t, pages);
    mincore((void *)file->bytes, file->size_bytes, resident);
    for (size_t i = 0; i < pages; i++) touched += resident[i] & 1;
    free(resident);
    log_info("process %d has read %zu bytes", getpid(), touched * getpagesize());
  }
  __real_file_unmap(file);
}
// NOLINTEND(bugprone-reserved-identifier)
