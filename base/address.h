// Addresses as people write them: HOST:PORT or [HOST]:PORT.
#pragma once

#include <netdb.h>

#include "base/status.h"

typedef struct {
  char host[NI_MAXHOST];  // without brackets
  int port;
} listen_address;

// Leaves the host as it is written.
MUST_USE status address_split(const char *text, listen_address *out);

// Makes the host numeric. A name stands for its first address alone, so that two servers cannot
// split a name's addresses between them.
MUST_USE status listen_address_parse(const char *text, listen_address *out);

// The caller frees it.
char *address_text(const listen_address *self);

// A valid address as it was written, but with the port that a listener got. The caller frees it.
char *address_with_port(const char *text, int port);

// Whether a name or a numeric address, without brackets, always means this host.
bool host_is_loopback(const char *host);
