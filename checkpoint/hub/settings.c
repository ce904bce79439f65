#include "checkpoint/hub/settings.h"

#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/secret_file.h"

enum { DEFAULT_TIMEOUT_S = 10, LONGEST_TIMEOUT_S = 3600 };

// An empty variable counts as unset.
static const char *variable(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value && *value ? value : otherwise;
}

static bool is_true(const char *value) {
  return strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 || strcasecmp(value, "yes") == 0 ||
         strcasecmp(value, "true") == 0;
}

static long timeout_from(const char *name) {
  long seconds = strtol(variable(name, "0"), NULL, 10);
  return seconds > 0 ? MIN(seconds, LONGEST_TIMEOUT_S) : DEFAULT_TIMEOUT_S;
}

// `path` with its "~" expanded, or else `name` in `parent`.
static char *path_or(const char *path, const char *parent, const char *name) {
  if (!path) return format_string("%s/%s", parent, name);
  if (strncmp(path, "~/", 2) == 0) return format_string("%s%s", variable("HOME", "."), path + 1);
  return format_string("%s", path);
}

static status read_token(const char *home, char **out) {
  if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN", ""))) return ok();
  const char *given = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
  char *path = path_or(variable("HF_TOKEN_PATH", NULL), home, "token");
  status result = given ? secret_parse_value("HF_TOKEN", given, out) : secret_read_value(path, out);
  free(path);
  // Under another user's HOME, as in many containers, public models must still download.
  return result.code == STATUS_INVALID_ARGUMENT ? result : ok();
}

void hub_settings_init(hub_settings *settings) {
  char *caches = path_or(variable("XDG_CACHE_HOME", NULL), variable("HOME", "."), ".cache");
  char *home = path_or(variable("HF_HOME", NULL), caches, "huggingface");
  const char *endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
  size_t endpoint_size = strlen(endpoint);
  while (endpoint_size && endpoint[endpoint_size - 1] == '/') endpoint_size--;
  *settings = (hub_settings){
      .cache =
          path_or(variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL)), home, "hub"),
      .endpoint = duplicate(endpoint, endpoint_size),
      .certificate_file = variable("SSL_CERT_FILE", variable("CURL_CA_BUNDLE", NULL)),
      .certificate_folder = variable("SSL_CERT_DIR", NULL),
      .request_timeout_s = timeout_from("HF_HUB_ETAG_TIMEOUT"),
      .stall_timeout_s = timeout_from("HF_HUB_DOWNLOAD_TIMEOUT"),
      .offline = is_true(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE", ""))),
  };
  settings->token_fault = read_token(home, &settings->token);
  free(home);
  free(caches);
}

void hub_settings_deinit(hub_settings *settings) {
  free(settings->cache);
  free(settings->endpoint);
  free(settings->token);
}
