#include "front/http/origins.h"

#include <arpa/inet.h>
#include <event2/http.h>
#include <stdio.h>
#include <strings.h>

#include "base/address.h"
#include "text/span.h"

static bool is_listed(const char *list, const char *wanted) {
  while (list && *(list += strspn(list, ", "))) {
    size_t size = strcspn(list, ", "), compared = size - (list[size - 1] == '/');
    if (spans_equal((span){list, size}, SPAN("*"))) return true;
    if (strlen(wanted) == compared && strncasecmp(list, wanted, compared) == 0) return true;
    list += size;
  }
  return false;
}

static bool ends_with(const char *name, const char *suffix) {
  size_t size = strlen(name), suffix_size = strlen(suffix);
  return size > suffix_size && strcasecmp(name + size - suffix_size, suffix) == 0;
}

// Whether this HOST[:PORT] is safe from DNS rebinding: an IP address, or a local or allowed name.
static bool is_own_name(const origin_policy *self, const char *authority) {
  if (authority[0] == '[') return true;
  char name[NI_MAXHOST];
  snprintf(name, sizeof name, "%.*s", (int)strcspn(authority, ":"), authority);
  if (ends_with(name, ".")) name[strlen(name) - 1] = '\0';
  listen_address own;
  // No one can register a name under .internal, where Docker and Podman keep one for their host.
  return inet_pton(AF_INET, name, &(struct in_addr){0}) == 1 || host_is_loopback(name) ||
         ends_with(name, ".localhost") || ends_with(name, ".internal") ||
         is_listed(self->hosts, name) ||
         (address_split(self->address, &own).code == STATUS_OK && !strcasecmp(own.host, name));
}

// A port that other hosts can reach may be called by any name, such as a Service's or a proxy's. So
// its Host is checked only if `hosts` is given.
origin_policy origin_policy_of(const char *address, const char *hosts, const char *origins) {
  listen_address bound;
  bool is_loopback =
      listen_address_parse(address, &bound).code == STATUS_OK && host_is_loopback(bound.host);
  return (origin_policy){address, hosts, origins, .knows_its_names = is_loopback || hosts};
}

// Desktop programs and browser extensions have schemes of their own, which no page can claim.
static bool is_strangers_page(const origin_policy *self, const char *origin) {
  const char *scheme_end = strstr(origin, "://");
  if (!scheme_end) return true;
  bool is_web = !strncasecmp(origin, "http:", 5) || !strncasecmp(origin, "https:", 6);
  return is_web && !is_own_name(self, scheme_end + strlen("://"));
}

status origin_check_keyless(const origin_policy *self, const struct evkeyvalq *headers) {
  const char *host = evhttp_find_header(headers, "Host"),
             *origin = evhttp_find_header(headers, "Origin");
  if (host && *host && self->knows_its_names && !is_own_name(self, host)) {
    return failure(STATUS_PERMISSION_DENIED,
                   "this port asks for no key, so the name in Host must be in --allowed-hosts");
  }
  if (origin && !origin_is_allowed(self, origin) && is_strangers_page(self, origin)) {
    return failure(STATUS_PERMISSION_DENIED,
                   "this port asks for no key, so a page's Origin must be in --allowed-origins");
  }
  return ok();
}

bool origin_is_allowed(const origin_policy *self, const char *origin) {
  return origin && is_listed(self->origins, origin);
}
