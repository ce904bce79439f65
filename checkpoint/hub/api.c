#include "checkpoint/hub/api.h"

#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

// A page lists a thousand files in a third of a megabyte.
enum { BRIEF_TIMEOUT_S = 2, MOST_REPLY_BYTES = 8 << 20, MOST_PAGES = 100 };

typedef struct {
  json_t *body;
  char *next_page;
} reply;

static status get_once(const hub_settings *settings, const char *url, long timeout_s,
                       retries *tries, reply *out) {
  char *text;
  size_t size;
  FILE *stream = open_memstream(&text, &size);
  if (!stream) abort();
  CURL *request = http_request(settings, url);
  curl_easy_setopt(request, CURLOPT_TIMEOUT, timeout_s);
  curl_easy_setopt(request, CURLOPT_MAXFILESIZE, (long)MOST_REPLY_BYTES);
  curl_easy_setopt(request, CURLOPT_WRITEDATA, stream);
  status result = http_perform(request, tries);
  fclose(stream);
  if (result.code == STATUS_OK) {
    *out = (reply){json_loadb(text, size, 0, NULL), http_next_page(request)};
  }
  curl_easy_cleanup(request);
  free(text);
  return result;
}

// A body that is not JSON is NULL.
static status get(const hub_settings *settings, const char *url, patience wait, reply *out) {
  *out = (reply){0};
  retries tries = {.wait = wait};
  if (wait == ASK_BRIEFLY) {
    return get_once(settings, url, MIN(settings->request_timeout_s, BRIEF_TIMEOUT_S), &tries, out);
  }
  for (;;) {
    status result = get_once(settings, url, settings->request_timeout_s, &tries, out);
    if (result.code != STATUS_UNAVAILABLE || !http_wait_to_retry(&tries)) return result;
  }
}

static const char *string_in(const json_t *object, const char *key) {
  return json_string_value(json_object_get(object, key));
}

status api_get_commit(const repository *repo, patience wait, char **out_commit) {
  if (is_hash(repo->revision, SHA1_DIGITS)) {
    *out_commit = duplicate(repo->revision, SHA1_DIGITS);
    return ok();
  }
  char *revision = http_escape(repo->revision, "");
  char *url =
      format_string("%s/api/models/%s/revision/%s", repo->settings->endpoint, repo->id, revision);
  reply answer;
  status result = get(repo->settings, url, wait, &answer);
  const char *commit = string_in(answer.body, "sha");
  if (is_hash(commit, SHA1_DIGITS)) {
    *out_commit = duplicate(commit, SHA1_DIGITS);
  } else if (result.code == STATUS_OK) {
    result = failure(STATUS_DATA_LOSS, "the hub's answer names no commit");
  }
  json_decref(answer.body);
  free(answer.next_page);
  free(url);
  free(revision);
  return result;
}

static status add_files(const json_t *page, json_t *files) {
  if (!json_is_array(page)) return failure(STATUS_DATA_LOSS, "the hub's answer lists no files");
  for (size_t i = 0; i < json_array_size(page); i++) {
    const json_t *item = json_array_get(page, i), *large = json_object_get(item, "lfs");
    const char *type = string_in(item, "type");
    if (!type || strcmp(type, "file") != 0) continue;
    json_object_set_new(
        files, string_in(item, "path"),
        json_pack("{sO* ss* ss* sO* ss*}", "size", json_object_get(item, "size"), "blob_id",
                  string_in(item, "oid"), "lfs_sha256", string_in(large, "oid"), "lfs_size",
                  json_object_get(large, "size"), "xet_hash", string_in(item, "xetHash")));
  }
  return ok();
}

status api_list_files(const repository *repo, const char *commit, patience wait, json_t *files) {
  char *url = format_string("%s/api/models/%s/tree/%s?recursive=true&expand=false",
                            repo->settings->endpoint, repo->id, commit);
  status result = ok();
  for (int pages = 1; url && result.code == STATUS_OK; pages++) {
    reply answer;
    result = get(repo->settings, url, wait, &answer);
    if (result.code == STATUS_OK) result = add_files(answer.body, files);
    json_decref(answer.body);
    free(url);
    url = answer.next_page;
    if (url && pages == MOST_PAGES) {
      result = failure(STATUS_OUT_OF_RANGE, "the list of files has over %d pages", MOST_PAGES);
    }
  }
  free(url);
  return result;
}
