// GET requests to the hub, through libcurl. A request belongs to one thread.
//
// The token goes only to the endpoint: never after a redirect to another host, port or scheme.
// A failure is UNAVAILABLE if trying again may help.
#pragma once

#include <curl/curl.h>

#include "base/status.h"
#include "checkpoint/hub/settings.h"

// The caller adds its own options, and releases the request with `curl_easy_cleanup`.
CURL *http_request(const hub_settings *settings, const char *url);

MUST_USE status http_perform(CURL *request);

// The address of the reply's next page, or NULL. The caller frees it.
char *http_next_page(CURL *request);

// A copy of `text` with all escaped that is special in a URL, but for the characters in `kept`.
char *http_escape(const char *text, const char *kept);

// After `failures` failed attempts in a row: returns false if that is enough, or else waits a
// while.
bool http_wait_to_retry(int failures);
