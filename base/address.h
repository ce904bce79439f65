// Addresses as people write them: HOST:PORT or [HOST]:PORT.
#pragma once

#include <netdb.h>

#include "base/status.h"

typedef struct {
  char host[NI_MAXHOST];  // without brackets
  int port;
} listen_address;

// Splits the text, without resolving the host.
MUST_USE status address_split(const char *text, listen_address *out);

// Splits the text and resolves the host. Only a name's first address is used: otherwise two servers
// could listen on one name and port, each at another of its addresses.
MUST_USE status listen_address_parse(const char *text, listen_address *out);

// Formats it as HOST:PORT. The caller frees the result.
char *address_text(const listen_address *self);

// `text`, which must be valid, with its port replaced: for showing which port a listener on port 0
// got. The caller frees the result.
char *address_with_port(const char *text, int port);

// Whether a name or a numeric address, without brackets, always means this host.
bool host_is_loopback(const char *host);
