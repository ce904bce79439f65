// The address of a Valkey server: valkey[s]://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE].
#pragma once

#include "base/status.h"

typedef struct {
  bool tls;
  char *user;
  char *password;  // or NULL
  char *host;      // without brackets
  int port;
  char *database;
} valkey_url;

// No message quotes the text, which may hold a password.
MUST_USE status valkey_url_parse(const char *text, valkey_url *out);
void valkey_url_deinit(valkey_url *self);
