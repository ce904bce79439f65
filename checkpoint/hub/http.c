#include "checkpoint/hub/http.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

enum { MOST_ATTEMPTS = 5, TICKS_PER_SECOND = 4, MOST_REDIRECTS = 10 };

// The hub counts requests in windows of five minutes.
enum { LONGEST_PAUSE_S = 600, LONGEST_BRIEF_PAUSE_S = 10 };

static bool is_at_endpoint(const hub_settings *settings, const char *url) {
  size_t size = strlen(settings->endpoint);
  return strncmp(url, settings->endpoint, size) == 0 && url[size] == '/';
}

CURL *http_request(const hub_settings *settings, const char *url) {
  CURL *request = curl_easy_init();
  if (!request) abort();
  curl_easy_setopt(request, CURLOPT_URL, url);
  curl_easy_setopt(request, CURLOPT_USERAGENT, "sheaf");
  curl_easy_setopt(request, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(request, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(request, CURLOPT_MAXREDIRS, (long)MOST_REDIRECTS);
  curl_easy_setopt(request, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(request, CURLOPT_NOSIGNAL, 1L);
  if (settings->certificate_file) {
    curl_easy_setopt(request, CURLOPT_CAINFO, settings->certificate_file);
  }
  if (settings->certificate_folder) {
    curl_easy_setopt(request, CURLOPT_CAPATH, settings->certificate_folder);
  }
  if (settings->token && is_at_endpoint(settings, url)) {
    curl_easy_setopt(request, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(request, CURLOPT_XOAUTH2_BEARER, settings->token);
  }
  return request;
}

CURL *http_download_request(const hub_settings *settings, const char *url) {
  CURL *request = http_request(settings, url);
  curl_easy_setopt(request, CURLOPT_CONNECTTIMEOUT, settings->stall_timeout_s);
  curl_easy_setopt(request, CURLOPT_LOW_SPEED_TIME, settings->stall_timeout_s);
  curl_easy_setopt(request, CURLOPT_LOW_SPEED_LIMIT, 1L);
  return request;
}

static const char *reply_header(CURL *request, const char *name) {
  struct curl_header *header;
  bool found = curl_easy_header(request, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
  return found ? header->value : "";
}

// RateLimit reads: "api";r=0;t=55, for no requests left until 55 whole seconds have passed.
static long asked_pause_s(CURL *request) {
  curl_off_t retry_after = 0;
  curl_easy_getinfo(request, CURLINFO_RETRY_AFTER, &retry_after);
  const char *limit = reply_header(request, "RateLimit");
  const char *spent = strstr(limit, "r=0"), *reset = spent ? strstr(spent, "t=") : NULL;
  long reset_s = reset ? MIN(strtol(reset + strlen("t="), NULL, 10), INT32_MAX) + 1 : 0;
  return MAX(0, MAX(retry_after, reset_s));
}

static status refusal(CURL *request, retries *tries) {
  long code = 0;
  curl_easy_getinfo(request, CURLINFO_RESPONSE_CODE, &code);
  const char *reason = reply_header(request, "X-Error-Code");
  if (strcmp(reason, "GatedRepo") == 0) {
    return failure(STATUS_PERMISSION_DENIED,
                   "the model is gated: accept its terms on its page on the hub, then set HF_TOKEN "
                   "to a token of that account");
  }
  if (strcmp(reason, "RevisionNotFound") == 0) {
    return failure(STATUS_NOT_FOUND, "the repository has no such branch, tag or commit");
  }
  // The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
  if (code == 401 || code == 404) {
    return failure(
        STATUS_NOT_FOUND,
        "not found on disk or on the hub (HTTP %ld): check the spelling, and HF_TOKEN if "
        "the repository is private",
        code);
  }
  bool passing = code == 408 || code == 429 || code >= 500;
  if (passing) tries->asked_pause_s = asked_pause_s(request);
  if (tries->asked_pause_s) {
    return failure(STATUS_UNAVAILABLE, "the hub answered HTTP %ld, and asks for a pause of %ld s",
                   code, tries->asked_pause_s);
  }
  return failure(passing ? STATUS_UNAVAILABLE : STATUS_PERMISSION_DENIED,
                 "the hub answered HTTP %ld", code);
}

status http_perform(CURL *request, retries *tries) {
  tries->asked_pause_s = 0;
  char detail[CURL_ERROR_SIZE] = "";
  curl_easy_setopt(request, CURLOPT_ERRORBUFFER, detail);
  CURLcode code = curl_easy_perform(request);
  curl_easy_setopt(request, CURLOPT_ERRORBUFFER, NULL);
  const char *reason = *detail ? detail : curl_easy_strerror(code);
  switch (code) {
    case CURLE_OK:
      return ok();
    case CURLE_HTTP_RETURNED_ERROR:
      return refusal(request, tries);
    case CURLE_RANGE_ERROR:
      return failure(STATUS_OUT_OF_RANGE, "%s", reason);
    case CURLE_ABORTED_BY_CALLBACK:
      return failure(STATUS_CANCELLED, "%s", reason);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return failure(STATUS_FAILED_PRECONDITION, "%s (SSL_CERT_FILE names whom to trust)", reason);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_TOO_MANY_REDIRECTS:
    case CURLE_FILESIZE_EXCEEDED:
    case CURLE_WRITE_ERROR:
      return failure(STATUS_FAILED_PRECONDITION, "%s", reason);
    default:
      return failure(STATUS_UNAVAILABLE, "cannot reach the hub: %s", reason);
  }
}

// The header reads: <URL>; rel="next"
char *http_next_page(CURL *request) {
  const char *links = reply_header(request, "Link");
  const char *end = strstr(links, ">; rel=\"next\"");
  const char *start = end ? memrchr(links, '<', end - links) : NULL;
  return start ? duplicate(start + 1, end - start - 1) : NULL;
}

char *http_escape(const char *text, const char *kept) {
  char *escaped = allocate(strlen(text) + 1, sizeof "%00"), *end = escaped;
  for (; *text; text++) {
    unsigned char byte = *text;
    bool is_plain = isalnum(byte) || strchr("-._~", byte) || strchr(kept, byte);
    end += sprintf(end, is_plain ? "%c" : "%%%02X", byte);
  }
  return escaped;
}

bool http_wait_to_retry(retries *tries) {
  long longest_s = tries->wait == ASK_PATIENTLY ? LONGEST_PAUSE_S : LONGEST_BRIEF_PAUSE_S;
  if (++tries->failures >= MOST_ATTEMPTS || tries->asked_pause_s > longest_s) return false;
  if (tries->asked_pause_s) log_warning("the hub asks for a pause of %ld s", tries->asked_pause_s);
  long ticks = MAX(1L << (tries->failures - 1), tries->asked_pause_s * TICKS_PER_SECOND);
  for (; ticks; ticks--) {
    if (tries->cancelled && *tries->cancelled) return false;
    usleep(1000000 / TICKS_PER_SECOND);
  }
  return true;
}
