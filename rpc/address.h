// The address on which a server listens.
#pragma once

#include <netdb.h>

#include "base/status.h"

typedef struct {
  char host[NI_MAXHOST];  // numeric, without brackets
  int port;
} listen_address;

// Reads HOST:PORT or [HOST]:PORT. A name stands for its first address alone, so that two servers
// cannot split a name's addresses between them.
MUST_USE status listen_address_parse(const char *text, listen_address *out);
