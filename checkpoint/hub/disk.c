#include "checkpoint/hub/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"

bool path_exists(const char *path) {
  return access(path, F_OK) == 0;
}

status make_parents(const char *path) {
  for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
    char *folder = duplicate(path, slash - path);
    bool made = mkdir(folder, 0777) == 0 || errno == EEXIST;
    status result = made ? ok() : failure_from_errno("cannot create %s", folder);
    free(folder);
    TRY(result);
  }
  return ok();
}

static bool write_new_file(const char *path, const char *text) {
  FILE *file = fopen(path, "wxe");
  if (!file) return false;
  bool written = fputs(text, file) >= 0;
  return fclose(file) == 0 && written;
}

status replace_file(const char *path, const char *text) {
  TRY(make_parents(path));
  char *draft = format_string("%s.%08x.tmp", path, (unsigned)secret_bits());
  status result = ok();
  if (!write_new_file(draft, text) || rename(draft, path) != 0) {
    result = failure_from_errno("cannot write %s", path);
    unlink(draft);
  }
  free(draft);
  return result;
}

static bool wait_for_lock(int descriptor, const char *path) {
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) return false;
  log_info("waiting for the download that holds %s", path);
  return TEMP_FAILURE_RETRY(flock(descriptor, LOCK_EX)) == 0;
}

status lock_file(const char *path, int *out_descriptor) {
  TRY(make_parents(path));
  for (;;) {
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664);
    if (descriptor < 0) return failure_from_errno("cannot open %s", path);
    struct stat facts;
    if (!wait_for_lock(descriptor, path) || fstat(descriptor, &facts) != 0) {
      status result = failure_from_errno("cannot lock %s", path);
      close(descriptor);
      return result;
    }
    if (facts.st_nlink) {
      *out_descriptor = descriptor;
      return ok();
    }
    close(descriptor);  // its last holder deleted the file, so this lock excludes nobody
  }
}

status read_json_file(const char *path, json_t **out) {
  mapped_file file;
  TRY(file_map(path, &file));
  status result = json_parse_object(file.bytes, file.size_bytes, out);
  file_unmap(&file);
  return with_context(result, "%s", path);
}
