#include "checkpoint/hub/snapshot.h"

#include <fnmatch.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/gguf_parts.h"
#include "checkpoint/hub/disk.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/gguf_choice.h"
#include "checkpoint/hub/gguf_header.h"
#include "checkpoint/weight_files.h"

static const char CONFIG[] = "config.json";
static const char INDEX[] = "model.safetensors.index.json";
static const char WEIGHTS[] = "model.safetensors";
static const char *const OPTIONAL_FILES[] = {
    "generation_config.json",  "hf_quant_config.json", "quantize_config.json",
    "quant_config.json",       "tokenizer.json",       "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja",  "chat_template.json",
};
// Downloaded too, but a cache without them only gets a warning, as earlier releases did not fetch
// them.
static const char *const EXTRA_FILES[] = {"added_tokens.json", "processor_config.json",
                                          "preprocessor_config.json",
                                          "additional_chat_templates/tool_use.jinja"};
// The same goes for these, which are needed only without tokenizer.json.
static const char *const OLDER_TOKENIZER_FILES[] = {"vocab.json", "merges.txt", "tokenizer.model",
                                                    "tiktoken.model", "tekken.json"};

enum { TREE_FORMAT_VERSION = 1 };
static const int64_t LARGEST_FILE_BYTES = (int64_t)1 << 40;

static char *tree_path(const snapshot *self) {
  return format_string("%s/trees/%s.json", self->repo->folder, self->commit);
}

static json_t *read_tree(const snapshot *self) {
  char *path = tree_path(self);
  json_t *tree, *files = NULL;
  if (read_json_file(path, &tree).code == STATUS_OK) {
    if (json_integer_value(json_object_get(tree, "format_version")) == TREE_FORMAT_VERSION) {
      files = json_incref(json_object_get(tree, "files"));
    }
    json_decref(tree);
  }
  free(path);
  return files;
}

// The tree only saves requests, so a read-only cache does without it.
static void save_tree(const snapshot *self) {
  char *path = tree_path(self);
  if (!path_exists(path)) {
    json_t *tree =
        json_pack("{si sO}", "format_version", TREE_FORMAT_VERSION, "files", self->files);
    char *text = json_dumps(tree, JSON_INDENT(1) | JSON_SORT_KEYS);
    status result = replace_file(path, text);
    if (result.code != STATUS_OK) log_warning("%s", result.message);
    free(text);
    json_decref(tree);
  }
  free(path);
}

void snapshot_init(snapshot *self, const repository *repo, char *commit) {
  *self =
      (snapshot){repo, commit, .folder = format_string("%s/snapshots/%s", repo->folder, commit)};
  self->files = read_tree(self);
}

void snapshot_deinit(snapshot *self) {
  free(self->commit);
  free(self->folder);
  json_decref(self->files);
}

status snapshot_list(snapshot *self) {
  if (self->files) return ok();
  self->files = json_object();
  return api_list_files(self->repo, self->commit, self->wait, self->files);
}

static bool is_cached(const snapshot *self, const char *name) {
  char *path = format_string("%s/%s", self->folder, name);
  bool found = path_exists(path);
  free(path);
  return found;
}

// Without a list, the files in the folder are all that is known of the commit.
static bool has_file(const snapshot *self, const char *name) {
  return self->files ? json_object_get(self->files, name) != NULL : is_cached(self, name);
}

// Sets of names are JSON objects, since an index names each shard many times.
static void add_name(json_t *names, const char *name) {
  json_object_set_new(names, name, json_null());
}

static status add_shards(const json_t *index, json_t *names) {
  json_t *shards = json_object_get(index, "weight_map"), *shard;
  if (!json_object_size(shards)) return failure(STATUS_DATA_LOSS, "%s names no shards", INDEX);
  const char *tensor;
  json_object_foreach(shards, tensor, shard) {
    if (!json_is_string(shard) || !is_safe_name(json_string_value(shard))) {
      return failure(STATUS_DATA_LOSS, "%s: the file of %s is not in the repository", INDEX,
                     tensor);
    }
    add_name(names, json_string_value(shard));
  }
  return ok();
}

static bool is_gguf(const snapshot *self) {
  if (self->repo->file) return true;
  return !has_file(self, INDEX) && !has_file(self, WEIGHTS) && has_gguf(self->files);
}

// The files to fetch first: a GGUF model's parts, or else the config and the index, which show
// whether the user has access and which shards there are.
static status name_first_files(const snapshot *self, json_t *names) {
  if (is_gguf(self)) return choose_gguf(self->files, self->repo->file, names);
  if (self->files && !has_file(self, INDEX) && !has_file(self, WEIGHTS)) {
    return failure(STATUS_NOT_FOUND, "the repository has neither %s nor %s, and no GGUF file",
                   WEIGHTS, INDEX);
  }
  if (has_file(self, "adapter_config.json")) {
    return failure(STATUS_UNIMPLEMENTED,
                   "the repository holds a PEFT adapter: if its weights have that merged in, serve "
                   "a copy without adapter_config.json");
  }
  add_name(names, CONFIG);
  if (has_file(self, INDEX)) add_name(names, INDEX);
  return ok();
}

static status read_cached_json(const snapshot *self, const char *name, json_t **out) {
  char *path = format_string("%s/%s", self->folder, name);
  status result = read_json_file(path, out);
  free(path);
  return result;
}

// Adds the repository's files that match `pattern`, and returns whether there are any.
static bool add_matches(const snapshot *self, const char *pattern, json_t *names) {
  bool found = false;
  const char *name;
  json_t *unused;
  json_object_foreach(self->files, name, unused) {
    if (fnmatch(pattern, name, FNM_PATHNAME) != 0 || !is_safe_name(name)) continue;
    add_name(names, name);
    found = true;
  }
  return found;
}

static status name_weights(const snapshot *self, json_t *names) {
  json_t *config, *index;
  TRY(read_cached_json(self, CONFIG, &config));
  bool matched = add_matches(self, weight_files_pattern(config), names);
  json_decref(config);
  if (matched) return ok();
  if (has_file(self, WEIGHTS) || !has_file(self, INDEX)) {
    add_name(names, WEIGHTS);
    return ok();
  }
  TRY(read_cached_json(self, INDEX, &index));
  status result = add_shards(index, names);
  json_decref(index);
  return result;
}

static void add_present(const snapshot *self, const char *const *list, size_t count,
                        json_t *names) {
  for (size_t i = 0; i < count; i++) {
    if (has_file(self, list[i])) add_name(names, list[i]);
  }
}

static status name_other_files(const snapshot *self, json_t *names) {
  if (is_gguf(self)) return ok();
  add_present(self, OPTIONAL_FILES, COUNT_OF(OPTIONAL_FILES), names);
  return name_weights(self, names);
}

static status name_extra_files(const snapshot *self, json_t *names) {
  if (is_gguf(self)) {
    choose_gguf_tower(self->files, names);
    return ok();
  }
  add_present(self, EXTRA_FILES, COUNT_OF(EXTRA_FILES), names);
  if (has_file(self, "tokenizer.json")) return ok();
  add_present(self, OLDER_TOKENIZER_FILES, COUNT_OF(OLDER_TOKENIZER_FILES), names);
  return ok();
}

static status describe_file(const snapshot *self, const char *name, remote_file *out) {
  const json_t *entry = json_object_get(self->files, name), *size = json_object_get(entry, "size");
  if (!entry) return failure(STATUS_NOT_FOUND, "the repository has no %s", name);
  const json_t *sha256 = json_object_get(entry, "lfs_sha256");
  *out = (remote_file){name, json_string_value(sha256 ? sha256 : json_object_get(entry, "blob_id")),
                       json_integer_value(size)};
  if (is_hash(out->hash, sha256 ? SHA256_DIGITS : SHA1_DIGITS) && json_is_integer(size) &&
      out->size_bytes >= 0 && out->size_bytes <= LARGEST_FILE_BYTES) {
    return ok();
  }
  return failure(STATUS_DATA_LOSS, "the hub gives no valid hash and size for %s", name);
}

static status download_missing(const snapshot *self, json_t *names) {
  remote_file *missing = NEW_ARRAY(remote_file, json_object_size(names));
  size_t count = 0;
  status result = ok();
  const char *name;
  json_t *unused;
  json_object_foreach(names, name, unused) {
    if (result.code != STATUS_OK || is_cached(self, name)) continue;
    result = describe_file(self, name, &missing[count++]);
  }
  // Once a part is cached, its model has passed the check.
  if (result.code == STATUS_OK && is_gguf(self) && count && count == json_object_size(names) &&
      gguf_starts_model(missing->name)) {
    result = check_gguf_headers(self->repo, self->commit, missing, count, self->wait);
  }
  if (result.code == STATUS_OK) {
    result = download_files(self->repo, self->commit, missing, count, self->wait);
  }
  free(missing);
  return result;
}

static status require_cached(const snapshot *self, json_t *names) {
  const char *name;
  json_t *unused;
  json_object_foreach(names, name, unused) {
    if (!is_cached(self, name)) return failure(STATUS_NOT_FOUND, "the cache lacks %s", name);
  }
  return ok();
}

typedef status names_step(const snapshot *self, json_t *names);

static status with_names(const snapshot *self, names_step *choose, names_step *use) {
  json_t *names = json_object();
  status result = choose(self, names);
  if (result.code == STATUS_OK) result = use(self, names);
  json_decref(names);
  return result;
}

status snapshot_check(const snapshot *self) {
  TRY(with_names(self, name_first_files, require_cached));
  return with_names(self, name_other_files, require_cached);
}

void snapshot_warn_of_gaps(const snapshot *self) {
  status result = with_names(self, name_extra_files, require_cached);
  if (result.code != STATUS_OK) {
    log_warning("%s: %s, and goes without", self->repo->id, result.message);
  }
}

status snapshot_download(const snapshot *self) {
  TRY(with_names(self, name_first_files, download_missing));
  // The list is saved only now, since a gated repository hides its hashes from those without
  // access. It is saved before the rest, since only the list tells an interrupted download from a
  // model with no tokenizer.
  save_tree(self);
  TRY(with_names(self, name_extra_files, download_missing));
  return with_names(self, name_other_files, download_missing);
}

char *snapshot_model_path(const snapshot *self) {
  json_t *names = json_object();
  bool is_file = is_gguf(self) && name_first_files(self, names).code == STATUS_OK;
  char *path = format_string("%s%s%s", self->folder, is_file ? "/" : "",
                             is_file ? json_object_iter_key(json_object_iter(names)) : "");
  json_decref(names);
  return path;
}
