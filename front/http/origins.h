// Checks Host and Origin, so that a web page can't use a visitor's browser to call a port that
// needs no key. Also decides which pages get CORS access.
//
// A page can point its own name at this host (DNS rebinding), after which the browser treats the
// port as the page's own. The page's name then shows in `Host`, and for a POST in `Origin` too.
#pragma once

#include <event2/keyvalq_struct.h>

#include "base/status.h"

// The lists are separated by commas, and "*" allows all. Each may be NULL.
typedef struct {
  const char *address;   // the port's own HOST:PORT
  const char *hosts;     // further names that callers may know the port by
  const char *origins;   // pages that may call it, such as "https://chat.example.com"
  bool knows_its_names;  // Host is checked: the port is on loopback, or `hosts` is set
} origin_policy;

// The strings must outlive it.
origin_policy origin_policy_of(const char *address, const char *hosts, const char *origins);

// Fails with PERMISSION_DENIED if the request may come from a page that is not allowed.
MUST_USE status origin_check_keyless(const origin_policy *self, const struct evkeyvalq *headers);

// Whether pages of this origin, which may be NULL, may make requests and read the responses (CORS).
bool origin_is_allowed(const origin_policy *self, const char *origin);
