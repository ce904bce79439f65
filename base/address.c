#include "base/address.h"

#include <arpa/inet.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

status address_split(const char *text, listen_address *out) {
  char *name = out->host, digits[6];
  int end = 0;
  bool matched = text[0] == '[' ? sscanf(text, "[%255[^]]]:%5[0-9]%n", name, digits, &end) == 2
                                : sscanf(text, "%255[^:]:%5[0-9]%n", name, digits, &end) == 2;
  out->port = matched ? (int)strtol(digits, NULL, 10) : 0;
  if (!matched || text[end] != '\0' || out->port > UINT16_MAX) {
    return failure(STATUS_INVALID_ARGUMENT, "the address \"%s\" is not HOST:PORT", text);
  }
  return ok();
}

status listen_address_parse(const char *text, listen_address *out) {
  TRY(address_split(text, out));
  const char *name = out->host;
  struct addrinfo *found;
  int error = getaddrinfo(name, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
  if (error) {
    return failure(STATUS_INVALID_ARGUMENT, "cannot resolve %s: %s", name, gai_strerror(error));
  }
  getnameinfo(found->ai_addr, found->ai_addrlen, out->host, sizeof out->host, NULL, 0,
              NI_NUMERICHOST);
  freeaddrinfo(found);
  return ok();
}

char *address_text(const listen_address *self) {
  return format_string(strchr(self->host, ':') ? "[%s]:%d" : "%s:%d", self->host, self->port);
}

char *address_with_port(const char *text, int port) {
  return format_string("%.*s:%d", (int)(strrchr(text, ':') - text), text, port);
}

bool host_is_loopback(const char *host) {
  struct in_addr four;
  struct in6_addr six;
  if (inet_pton(AF_INET, host, &four)) return ntohl(four.s_addr) >> 24 == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, host, &six)) return IN6_IS_ADDR_LOOPBACK(&six);
  return strcasecmp(host, "localhost") == 0;
}
