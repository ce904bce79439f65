#include "base/socket.h"

#include <string.h>
#include <unistd.h>

#include "base/address.h"

// The kernel lowers it to its own limit. SOMAXCONN is only 128 in the headers of older systems.
enum { BACKLOG = 65535 };

status socket_address_parse(const char *text, socket_address *out) {
  listen_address where;
  TRY(listen_address_parse(text, &where));
  struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  int error = getaddrinfo(where.host, NULL, &hints, &found);
  if (error) return failure(STATUS_INVALID_ARGUMENT, "%s: %s", text, gai_strerror(error));
  *out = (socket_address){.size_bytes = found->ai_addrlen};
  memcpy(&out->widest, found->ai_addr, found->ai_addrlen);
  out->widest.sin6_port = htons(where.port);
  freeaddrinfo(found);
  return ok();
}

status socket_listen(const char *address, int *out_socket, int *out_port) {
  socket_address bound = {0};
  TRY(socket_address_parse(address, &bound));
  int listener = socket(bound.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (listener < 0) return failure_from_errno("cannot listen on %s", address);
  if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
      bind(listener, &bound.any, bound.size_bytes) || listen(listener, BACKLOG) ||
      getsockname(listener, &bound.any, &bound.size_bytes)) {
    status result = failure_from_errno("cannot listen on %s", address);
    close(listener);
    return result;
  }
  *out_socket = listener;
  *out_port = ntohs(bound.widest.sin6_port);
  return ok();
}
