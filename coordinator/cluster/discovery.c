#include "coordinator/cluster/discovery.h"

#include <string.h>

#include "base/address.h"
#include "base/log.h"

#define RESOLVE_SECONDS 2.0

typedef struct {
  listen_address listed;
  address_list found;
  int last_error;
} source;

struct discovery {
  loop *owner, *resolver;
  loop_timer *timer;
  discovery_done *done;
  void *context;
  ARRAY(source) sources;
  address_list all;  // borrows from the sources
};

static void forget_addresses(source *self) {
  while (self->found.count > 0) free(self->found.items[--self->found.count].address);
}

static void resolve(source *self) {
  struct addrinfo *found = NULL;
  int error =
      getaddrinfo(self->listed.host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
  if (error && error != self->last_error) {
    log_warning("cannot resolve %s: %s", self->listed.host, gai_strerror(error));
  }
  self->last_error = error;
  if (error) return;
  forget_addresses(self);
  for (const struct addrinfo *each = found; each; each = each->ai_next) {
    listen_address numeric = {.port = self->listed.port};
    getnameinfo(each->ai_addr, each->ai_addrlen, numeric.host, sizeof numeric.host, NULL, 0,
                NI_NUMERICHOST);
    ARRAY_PUSH(&self->found, (found_address){address_text(&numeric), self->listed.host});
  }
  freeaddrinfo(found);
}

static void tell_owner(void *context) {
  discovery *self = context;
  self->done(self->context, &self->all);
}

static void resolve_all(void *context) {
  discovery *self = context;
  self->all.count = 0;
  for (size_t i = 0; i < self->sources.count; i++) {
    source *each = &self->sources.items[i];
    resolve(each);
    ARRAY_APPEND(&self->all, each->found.items, each->found.count);
  }
  loop_invoke(self->owner, tell_owner, self);
  loop_timer_start(self->timer, RESOLVE_SECONDS);
}

static status read_list(discovery *self, const char *list) {
  status result = ok();
  char *words = duplicate(list, strlen(list)), *rest;
  for (char *word = strtok_r(words, ", \t\r\n", &rest); word && result.code == STATUS_OK;
       word = strtok_r(NULL, ", \t\r\n", &rest)) {
    source added = {0};
    result = address_split(word, &added.listed);
    ARRAY_PUSH(&self->sources, added);
  }
  free(words);
  return self->sources.count ? result : failure(STATUS_INVALID_ARGUMENT, "the list is empty");
}

status discovery_create(loop *owner, const char *list, discovery_done *done, void *context,
                        discovery **out) {
  discovery *self = NEW(discovery);
  *self = (discovery){.owner = owner, .resolver = loop_create(), .done = done, .context = context};
  self->timer = loop_timer_create(self->resolver, resolve_all, self);
  status result = read_list(self, list);
  if (result.code == STATUS_OK) {
    loop_post(self->resolver, resolve_all, self);
    *out = self;
  } else {
    discovery_destroy(self);
  }
  return result;
}

void discovery_destroy(discovery *self) {
  if (!self) return;
  loop_timer_dispose(self->resolver, self->timer);
  loop_destroy(self->resolver);
  for (size_t i = 0; i < self->sources.count; i++) {
    forget_addresses(&self->sources.items[i]);
    free(self->sources.items[i].found.items);
  }
  free(self->sources.items);
  free(self->all.items);
  free(self);
}
