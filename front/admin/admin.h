// The admin port: /livez, /readyz and /metrics over plain HTTP, on a thread of its own.
//
// It needs nothing else, so it can be up before a model loads. Any thread may call these.
#pragma once

#include <stdbool.h>

#include "base/status.h"

typedef struct admin admin;

// `address` is HOST:PORT; port 0 picks a free one. It starts live and not ready. `allowed_hosts` is
// as in front/http/origins.h, and both must outlive it.
MUST_USE status admin_create(const char *address, const char *allowed_hosts, admin **out);
void admin_destroy(admin *self);

int admin_port(const admin *self);
void admin_set_live(admin *self, bool live);
void admin_set_ready(admin *self, bool ready);
