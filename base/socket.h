// TCP sockets at a HOST:PORT, for the ports that gRPC does not open itself.
#pragma once

#include <netinet/in.h>

#include "base/status.h"

typedef struct {
  union {
    struct sockaddr any;
    struct sockaddr_in6 widest;  // IPv4 keeps its port in the same place
  };
  socklen_t size_bytes;
} socket_address;

// A name stands for its first address, as in `listen_address_parse`.
MUST_USE status socket_address_parse(const char *text, socket_address *out);

// Opens a non-blocking listening socket. Port 0 picks a free port, and a port in use is an error.
MUST_USE status socket_listen(const char *address, int *out_socket, int *out_port);
