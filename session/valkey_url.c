#include "session/valkey_url.h"

#include <event2/http.h>
#include <string.h>

#include "base/memory.h"
#include "base/secret_file.h"

enum { USUAL_PORT = 6379 };

static void read_user(const char *user_info, valkey_url *out) {
  const char *colon = user_info ? strchr(user_info, ':') : NULL;
  char *user = colon ? duplicate(user_info, colon - user_info) : NULL;
  out->user = evhttp_uridecode(user && *user ? user : "default", false, NULL);
  if (user_info) out->password = evhttp_uridecode(colon ? colon + 1 : user_info, false, NULL);
  free(user);
}

static bool read_parts(const struct evhttp_uri *uri, valkey_url *out) {
  const char *scheme = evhttp_uri_get_scheme(uri), *host = evhttp_uri_get_host(uri);
  if (!scheme || !host || !*host || evhttp_uri_get_query(uri)) return false;
  const char *database = evhttp_uri_get_path(uri);
  database += *database == '/';
  if (database[strspn(database, "0123456789")]) return false;
  out->tls = strcmp(scheme, "valkeys") == 0;
  if (!out->tls && strcmp(scheme, "valkey") != 0) return false;

  bool bracketed = *host == '[';
  out->host = duplicate(host + bracketed, strlen(host) - 2 * bracketed);
  out->port = evhttp_uri_get_port(uri) < 0 ? USUAL_PORT : evhttp_uri_get_port(uri);
  out->database = format_string("%s", *database ? database : "0");
  read_user(evhttp_uri_get_userinfo(uri), out);
  return true;
}

status valkey_url_parse(const char *text, valkey_url *out) {
  *out = (valkey_url){0};
  char *word;
  TRY(secret_parse_value("the URL", text, &word));
  struct evhttp_uri *uri = evhttp_uri_parse(word);
  free(word);
  bool valid = uri && read_parts(uri, out);
  if (uri) evhttp_uri_free(uri);
  if (valid) return ok();
  return failure(STATUS_INVALID_ARGUMENT,
                 "expected valkey[s]://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], with %%XX for a "
                 "password's punctuation");
}

void valkey_url_deinit(valkey_url *self) {
  free(self->user);
  free(self->password);
  free(self->host);
  free(self->database);
}
