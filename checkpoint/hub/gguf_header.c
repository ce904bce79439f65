#include "checkpoint/hub/gguf_header.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "checkpoint/hub/disk.h"

// A GGUF file does not state its header's size, so longer and longer prefixes are tried. Only the
// first part's header holds a tokenizer, of up to about 16 MB.
enum { LEAST_HEADER_BYTES = 1 << 20, MOST_HEADER_BYTES = 64 << 20, GROWTH = 4 };

typedef struct {
  FILE *file;
  size_t left_bytes;
} prefix;

// Stops a server that ignores the range.
static size_t receive(char *bytes, size_t one, size_t size, void *context) {
  prefix *out = context;
  size_t written = fwrite(bytes, one, MIN(size, out->left_bytes), out->file);
  out->left_bytes -= written;
  return written;
}

static status fetch_once(const repository *repo, const char *url, prefix *out, retries *tries) {
  char range[32];
  snprintf(range, sizeof range, "0-%zu", out->left_bytes - 1);
  CURL *request = http_download_request(repo->settings, url);
  curl_easy_setopt(request, CURLOPT_RANGE, range);
  curl_easy_setopt(request, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(request, CURLOPT_WRITEDATA, out);
  status result = http_perform(request, tries);
  curl_easy_cleanup(request);
  return out->left_bytes ? result : ok();
}

// Writes a sparse file, and returns whether it has the part's first `size_bytes`.
static bool fetch_prefix(const repository *repo, const char *commit, remote_file part,
                         const char *path, int64_t size_bytes, patience wait) {
  FILE *file = fopen(path, "wbe");
  if (!file) return false;
  char *url = download_url(repo, commit, part.name);
  retries tries = {.wait = wait};
  prefix out;
  status result;
  do {
    out = (prefix){file, MIN(size_bytes, part.size_bytes)};
    result = fseek(file, 0, SEEK_SET) ? failure_from_errno("%s", path)
                                      : fetch_once(repo, url, &out, &tries);
  } while (result.code == STATUS_UNAVAILABLE && http_wait_to_retry(&tries));
  free(url);
  bool whole = !out.left_bytes && !fflush(file) && !ftruncate(fileno(file), part.size_bytes);
  return !fclose(file) && whole;
}

static status try_headers(const repository *repo, const char *commit, const remote_file *parts,
                          char *const *paths, size_t count, patience wait) {
  for (size_t i = 1; i < count; i++) {
    if (!fetch_prefix(repo, commit, parts[i], paths[i], LEAST_HEADER_BYTES, wait)) return ok();
  }
  for (int64_t size = LEAST_HEADER_BYTES; size <= MOST_HEADER_BYTES; size *= GROWTH) {
    if (!fetch_prefix(repo, commit, parts[0], paths[0], size, wait)) break;
    status result = repo->check(paths[0]);
    if (result.code == STATUS_UNIMPLEMENTED) return result;
    if (result.code == STATUS_OK || size >= parts[0].size_bytes) break;
  }
  return ok();
}

status check_gguf_headers(const repository *repo, const char *commit, const remote_file *parts,
                          size_t count, patience wait) {
  int64_t total_bytes = 0;
  for (size_t i = 0; i < count; i++) total_bytes += parts[i].size_bytes;
  if (total_bytes <= LEAST_HEADER_BYTES) return ok();  // The download costs no more.
  // Beside the locks, where no tool that scans the cache looks.
  char *folder = format_string("%s/headers.XXXXXX", repo->lock_folder);
  status result = ok();
  if (make_parents(folder).code == STATUS_OK && mkdtemp(folder)) {
    char **paths = NEW_ARRAY(char *, count);
    for (size_t i = 0; i < count; i++) {
      paths[i] = format_string("%s/%s", folder, basename(parts[i].name));
    }
    result = try_headers(repo, commit, parts, paths, count, wait);
    for (size_t i = 0; i < count; i++) {
      unlink(paths[i]);
      free(paths[i]);
    }
    free((void *)paths);
    rmdir(folder);
  }
  if (strncmp(result.message, folder, strlen(folder)) == 0) {
    result = failure(result.code, "%s", result.message + strlen(folder) + strlen("/"));
  }
  free(folder);
  return result;
}
