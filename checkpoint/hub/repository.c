#include "checkpoint/hub/repository.h"

#include <ctype.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "checkpoint/hub/disk.h"

bool is_safe_name(const char *name) {
  for (const char *at = name; *at; at++) {
    if (iscntrl((unsigned char)*at)) return false;
  }
  for (const char *part = name;; part++) {
    size_t size = strcspn(part, "/");
    if (size <= 2 && strspn(part, ".") == size) return false;
    part += size;
    if (!*part) return true;
  }
}

bool is_hash(const char *text, size_t digits) {
  return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

// NAME or OWNER/NAME. "--" would make the cache's folder ambiguous.
static bool is_repository_id(const char *id) {
  for (const char *at = id; *at; at++) {
    if (!isalnum((unsigned char)*at) && !strchr("-_./", *at)) return false;
  }
  return is_safe_name(id) && strchr(id, '/') == strrchr(id, '/') && !strstr(id, "--");
}

bool repository_init(repository *repo, const hub_settings *settings, const char *model,
                     model_check *check) {
  const char *at_sign = model + strcspn(model, "@:"), *colon = strchrnul(at_sign, ':');
  char *id = duplicate(model, at_sign - model);
  const char *slash = strchrnul(id, '/');
  char *name = format_string("models--%.*s%s%s", (int)(slash - id), id, *slash ? "--" : "",
                             slash + !!*slash);
  *repo = (repository){
      .settings = settings,
      .check = check,
      .id = id,
      .revision =
          *at_sign == '@' ? duplicate(at_sign + 1, colon - at_sign - 1) : format_string("main"),
      .file = *colon ? format_string("%s", colon + 1) : NULL,
      .folder = format_string("%s/%s", settings->cache, name),
      .lock_folder = format_string("%s/.locks/%s", settings->cache, name),
  };
  free(name);
  return is_repository_id(repo->id) && is_safe_name(repo->revision);
}

void repository_deinit(repository *repo) {
  free(repo->id);
  free(repo->revision);
  free(repo->file);
  free(repo->folder);
  free(repo->lock_folder);
}

static char *ref_path(const repository *repo) {
  return format_string("%s/refs/%s", repo->folder, repo->revision);
}

char *repository_cached_commit(const repository *repo) {
  if (is_hash(repo->revision, SHA1_DIGITS)) return duplicate(repo->revision, SHA1_DIGITS);
  char *path = ref_path(repo);
  mapped_file file = {0};
  char *commit = NULL;
  if (file_map(path, &file).code == STATUS_OK && file.size_bytes >= SHA1_DIGITS) {
    commit = duplicate(file.bytes, SHA1_DIGITS);
  }
  file_unmap(&file);
  free(path);
  if (is_hash(commit, SHA1_DIGITS)) return commit;
  free(commit);
  return NULL;
}

status repository_save_commit(const repository *repo, const char *commit) {
  char *cached = repository_cached_commit(repo);
  char *path = ref_path(repo);
  status result = cached && strcmp(cached, commit) == 0 ? ok() : replace_file(path, commit);
  free(path);
  free(cached);
  return result;
}
