// Preloaded into a coordinator, this gives the name "workers.test" the addresses in the file that
// FAKE_DNS names. With none there, the name does not exist.
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int resolver(const char *, const char *, const struct addrinfo *, struct addrinfo **);

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved.
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **out) {
  resolver *real = dlsym(RTLD_NEXT, "getaddrinfo");
  if (!name || strcmp(name, "workers.test") != 0) return real(name, service, hints, out);
  const char *path = getenv("FAKE_DNS");
  FILE *file = path ? fopen(path, "r") : NULL;
  if (!file) return EAI_FAIL;
  *out = NULL;
  struct addrinfo **end = out;
  for (char host[64]; fscanf(file, "%63s", host) == 1 && real(host, service, hints, end) == 0;) {
    end = &(*end)->ai_next;
  }
  fclose(file);
  return *out ? 0 : EAI_NONAME;
}
