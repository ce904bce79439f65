#include "checkpoint/hub/hub.h"

#include <sys/stat.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hub/snapshot.h"

static status find_cached(const repository *repo, snapshot *out) {
  char *commit = repository_cached_commit(repo);
  if (!commit) {
    return failure(STATUS_NOT_FOUND, "not found on disk or in %s", repo->settings->cache);
  }
  snapshot_init(out, repo, commit);
  return snapshot_check(out);
}

static status fetch_latest(const repository *repo, patience wait, snapshot *out) {
  char *commit;
  TRY(repo->settings->token_fault);
  TRY(api_get_commit(repo, wait, &commit));
  snapshot_init(out, repo, commit);
  out->wait = wait;
  TRY(snapshot_list(out));
  return snapshot_download(out);
}

// Fills in both snapshots as far as it needs, and points to the one to use.
static status choose_snapshot(const repository *repo, snapshot *cached, snapshot *latest,
                              const snapshot **out) {
  status in_cache = find_cached(repo, cached);
  *out = cached;
  if (repo->settings->offline) return with_context(in_cache, "HF_HUB_OFFLINE is set");
  bool has_copy = in_cache.code == STATUS_OK;
  status on_hub = fetch_latest(repo, has_copy ? ASK_BRIEFLY : ASK_PATIENTLY, latest);
  if (has_copy && on_hub.code != STATUS_OK) {
    log_warning("using the cached copy of %s: %s", repo->id, on_hub.message);
    return ok();
  }
  TRY(on_hub);
  *out = latest;
  // The revision moves last, so an interrupted update leaves the earlier copy in use.
  return repository_save_commit(repo, latest->commit);
}

static status resolve_repository(const repository *repo, char **out_path) {
  snapshot cached = {0}, latest = {0};
  const snapshot *chosen;
  status result = choose_snapshot(repo, &cached, &latest, &chosen);
  if (result.code == STATUS_OK) {
    snapshot_warn_of_gaps(chosen);
    *out_path = snapshot_model_path(chosen);
  }
  snapshot_deinit(&cached);
  snapshot_deinit(&latest);
  return result;
}

status hub_resolve(const char *model, model_check *check, char **out_path) {
  struct stat facts;
  if (stat(model, &facts) == 0) {
    *out_path = format_string("%s", model);
    return ok();
  }
  status result = failure_from_errno("not a Hugging Face ID[@REVISION], nor a folder or file");
  hub_settings settings;
  hub_settings_init(&settings);
  repository repo;
  if (repository_init(&repo, &settings, model, check)) result = resolve_repository(&repo, out_path);
  repository_deinit(&repo);
  hub_settings_deinit(&settings);
  return with_context(result, "%s", model);
}
