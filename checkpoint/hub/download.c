#include "checkpoint/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "checkpoint/hub/disk.h"
#include "checkpoint/hub/progress.h"

#define UNUSED __attribute__((unused))

enum { PARALLEL_DOWNLOADS = 8, RECEIVE_BUFFER_BYTES = 512 << 10 };

typedef struct {
  const repository *repo;
  const char *commit;
  patience wait;
  progress bar;
  atomic_bool failed;  // the first failure cancels the other downloads
} batch;

typedef struct {
  batch *group;
  remote_file file;
  char *url, *blob_path, *partial_path, *lock_path, *link_path;
  int partial;         // a descriptor that appends
  int64_t size_bytes;  // of the partial file
  status write_result;
} download;

static size_t receive(char *bytes, size_t one UNUSED, size_t size, void *context) {
  download *job = context;
  if ((int64_t)size > job->file.size_bytes - job->size_bytes) {
    job->write_result = failure(STATUS_DATA_LOSS, "it is longer than the hub's list says");
    return CURL_WRITEFUNC_ERROR;
  }
  for (size_t at = 0; at < size;) {
    ssize_t written = write(job->partial, bytes + at, size - at);
    if (written < 0) {
      job->write_result = failure_from_errno("cannot write %s", job->partial_path);
      return CURL_WRITEFUNC_ERROR;
    }
    at += written;
    job->size_bytes += written;
    progress_add(&job->group->bar, written, true);
  }
  return size;
}

static int is_cancelled(void *group, curl_off_t to_receive UNUSED, curl_off_t received UNUSED,
                        curl_off_t to_send UNUSED, curl_off_t sent UNUSED) {
  return ((batch *)group)->failed;
}

static status receive_rest(download *job, retries *tries) {
  CURL *request = http_download_request(job->group->repo->settings, job->url);
  curl_easy_setopt(request, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)job->size_bytes);
  curl_easy_setopt(request, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
  curl_easy_setopt(request, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(request, CURLOPT_WRITEDATA, job);
  curl_easy_setopt(request, CURLOPT_XFERINFOFUNCTION, is_cancelled);
  curl_easy_setopt(request, CURLOPT_XFERINFODATA, job->group);
  curl_easy_setopt(request, CURLOPT_NOPROGRESS, 0L);
  job->write_result = ok();
  status result = http_perform(request, tries);
  curl_easy_cleanup(request);
  TRY(job->write_result);
  TRY(result);
  if (job->size_bytes == job->file.size_bytes) return ok();
  return failure(STATUS_UNAVAILABLE, "it is shorter than the hub's list says");
}

static status verify(const download *job) {
  mapped_file partial;
  TRY(file_map(job->partial_path, &partial));
  bool is_git_blob = strlen(job->file.hash) == SHA1_DIGITS;
  char header[32];
  int header_size = is_git_blob ? sprintf(header, "blob %zu", partial.size_bytes) + 1 : 0;
  uint8_t digest[EVP_MAX_MD_SIZE];
  unsigned digest_size = 0;
  EVP_MD_CTX *hasher = EVP_MD_CTX_new();
  if (!hasher || !EVP_DigestInit(hasher, is_git_blob ? EVP_sha1() : EVP_sha256())) abort();
  EVP_DigestUpdate(hasher, header, header_size);
  EVP_DigestUpdate(hasher, partial.bytes, partial.size_bytes);
  EVP_DigestFinal(hasher, digest, &digest_size);
  EVP_MD_CTX_free(hasher);
  file_unmap(&partial);

  char hash[2 * EVP_MAX_MD_SIZE + 1] = "";
  for (unsigned i = 0; i < digest_size; i++) sprintf(hash + 2 * i, "%02x", digest[i]);
  if (strcmp(hash, job->file.hash) == 0) return ok();
  return failure(STATUS_DATA_LOSS, "its hash is %s, and should be %s", hash, job->file.hash);
}

static status discard_partial(download *job) {
  if (ftruncate(job->partial, 0) != 0) {
    return failure_from_errno("cannot empty %s", job->partial_path);
  }
  progress_add(&job->group->bar, -job->size_bytes, false);
  job->size_bytes = 0;
  return ok();
}

// Attempts that get further than any before are not counted, so a poor link gets there in the end.
static status complete_partial(download *job) {
  int64_t furthest = job->size_bytes;
  retries tries = {job->group->wait, .cancelled = &job->group->failed};
  for (;;) {
    bool resumed = job->size_bytes > 0;
    status result = job->size_bytes < job->file.size_bytes ? receive_rest(job, &tries) : ok();
    if (result.code == STATUS_OK) result = verify(job);
    if (job->size_bytes > furthest) tries.failures = 0;
    furthest = MAX(furthest, job->size_bytes);
    // The bytes are wrong, or the server cannot resume, so they are discarded. Trying again from
    // the start can help only if this attempt was a resumed one.
    bool is_spoilt = result.code == STATUS_DATA_LOSS || result.code == STATUS_OUT_OF_RANGE;
    if (is_spoilt) TRY(discard_partial(job));
    bool may_pass = result.code == STATUS_UNAVAILABLE || (is_spoilt && resumed);
    if (!may_pass || !http_wait_to_retry(&tries)) return result;
  }
}

static status fetch_blob(download *job) {
  TRY(make_parents(job->blob_path));
  job->partial =
      open(job->partial_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (job->partial < 0) return failure_from_errno("cannot open %s", job->partial_path);
  job->size_bytes = lseek(job->partial, 0, SEEK_END);
  progress_add(&job->group->bar, job->size_bytes, false);
  status result = complete_partial(job);
  if (result.code == STATUS_OK &&
      (fdatasync(job->partial) != 0 || rename(job->partial_path, job->blob_path) != 0)) {
    result = failure_from_errno("cannot write %s", job->blob_path);
  }
  close(job->partial);
  return result;
}

// The link is relative, so the cache can be moved or mounted elsewhere.
static status link_blob(const download *job) {
  TRY(make_parents(job->link_path));
  char *target = format_string("../../blobs/%s", job->file.hash);
  for (const char *at = job->file.name; (at = strchr(at, '/')); at++) {
    char *deeper = format_string("../%s", target);
    free(target);
    target = deeper;
  }
  if (!path_exists(job->link_path)) unlink(job->link_path);  // a link to a deleted blob
  bool linked = symlink(target, job->link_path) == 0 || errno == EEXIST;
  status result = linked ? ok() : failure_from_errno("cannot create %s", job->link_path);
  free(target);
  return result;
}

static status place_file(download *job) {
  int lock;
  TRY(lock_file(job->lock_path, &lock));
  status result = ok();
  if (path_exists(job->blob_path)) {
    progress_add(&job->group->bar, job->file.size_bytes, false);
  } else {
    result = fetch_blob(job);
  }
  if (result.code == STATUS_OK) result = link_blob(job);
  close(lock);
  return result;
}

char *download_url(const repository *repo, const char *commit, const char *name) {
  char *escaped = http_escape(name, "/");
  char *url =
      format_string("%s/%s/resolve/%s/%s", repo->settings->endpoint, repo->id, commit, escaped);
  free(escaped);
  return url;
}

static status download_file(batch *group, remote_file file) {
  const repository *repo = group->repo;
  download job = {
      .group = group,
      .file = file,
      .url = download_url(repo, group->commit, file.name),
      .blob_path = format_string("%s/blobs/%s", repo->folder, file.hash),
      .partial_path = format_string("%s/blobs/%s.incomplete", repo->folder, file.hash),
      .lock_path = format_string("%s/%s.lock", repo->lock_folder, file.hash),
      .link_path = format_string("%s/snapshots/%s/%s", repo->folder, group->commit, file.name),
  };
  status result = place_file(&job);
  char *strings[] = {job.url, job.blob_path, job.partial_path, job.lock_path, job.link_path};
  for (size_t i = 0; i < COUNT_OF(strings); i++) free(strings[i]);
  return with_context(result, "%s", file.name);
}

status download_files(const repository *repo, const char *commit, const remote_file *files,
                      size_t count, patience wait) {
  if (!count) return ok();
  int64_t total_bytes = 0;
  for (size_t i = 0; i < count; i++) total_bytes += files[i].size_bytes;
  batch group = {.repo = repo, .commit = commit, .wait = wait};
  progress_init(&group.bar, repo->id, total_bytes);
  status first_failure = ok();
#pragma omp parallel for schedule(dynamic) num_threads(MIN(count, PARALLEL_DOWNLOADS))
  for (size_t i = 0; i < count; i++) {
    if (group.failed) continue;
    status result = download_file(&group, files[i]);
    if (result.code != STATUS_OK && !atomic_exchange(&group.failed, true)) first_failure = result;
  }
  progress_deinit(&group.bar);
  return first_failure;
}
