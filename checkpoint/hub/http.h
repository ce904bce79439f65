// GET requests to the hub, through libcurl. A request belongs to one thread.
//
// The token goes only to the endpoint: never after a redirect to another host, port or scheme.
// A failure is UNAVAILABLE if trying again may help.
#pragma once

#include <curl/curl.h>
#include <stdatomic.h>

#include "base/status.h"
#include "checkpoint/hub/settings.h"

// With a cached copy to fall back on, a long wait is not worth it.
typedef enum { ASK_BRIEFLY, ASK_PATIENTLY } patience;

// The attempts at one request.
typedef struct {
  patience wait;
  const atomic_bool *cancelled;  // optional: ends a wait
  int failures;                  // in a row
  long asked_pause_s;            // the pause that the hub asked for in its last answer
} retries;

// The caller adds its own options, and releases the request with `curl_easy_cleanup`.
CURL *http_request(const hub_settings *settings, const char *url);

// The same for a file, which may take any time while bytes keep coming.
CURL *http_download_request(const hub_settings *settings, const char *url);

MUST_USE status http_perform(CURL *request, retries *tries);

// The address of the reply's next page, or NULL. The caller frees it.
char *http_next_page(CURL *request);

// A percent-encoded copy of `text`, which leaves the characters in `kept` as they are.
char *http_escape(const char *text, const char *kept);

// Counts a failure, and returns false if it is time to give up. Otherwise it waits: at least as
// long as the hub has asked, and longer after each failure.
bool http_wait_to_retry(retries *tries);
