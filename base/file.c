#include "base/file.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"

static status map_descriptor(int descriptor, const char *path, mapped_file *out) {
  struct stat facts;
  if (fstat(descriptor, &facts)) return failure_from_errno("%s", path);
  if (!S_ISREG(facts.st_mode)) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: not a regular file", path);
  }
  size_t size_bytes = facts.st_size;
  const void *bytes =
      size_bytes ? mmap(NULL, size_bytes, PROT_READ, MAP_SHARED, descriptor, 0) : "";
  if (bytes == MAP_FAILED) return failure_from_errno("%s", path);
  *out = (mapped_file){duplicate(path, strlen(path)), bytes, size_bytes};
  return ok();
}

status file_map(const char *path, mapped_file *out) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must not block
  if (descriptor < 0) return failure_from_errno("%s", path);
  status result = map_descriptor(descriptor, path, out);
  close(descriptor);
  return result;
}

void file_unmap(mapped_file *file) {
  if (file->size_bytes) munmap((void *)file->bytes, file->size_bytes);
  free(file->path);
  *file = (mapped_file){0};
}
