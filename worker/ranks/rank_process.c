#include "worker/ranks/rank_process.h"

#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "model/run/drafter.h"
#include "model/tower/tower.h"

const collectives_kind *collectives_for(const backend *device) {
  return device->queue ? &nccl_collectives : &shared_memory_collectives;
}

drafter_identity identify_drafter(const rank_parts *parts) {
  drafter_identity own = {0};
  if (parts->drafter) snprintf(own.name, sizeof own.name, "%s", parts->drafter->name);
  if (parts->draft_source) own.checkpoint = checkpoint_hash_sample(parts->draft_source);
  return own;
}

tower_identity identify_tower(const rank_parts *parts) {
  tower_identity own = {0};
  if (!parts->tower) return own;
  own.token_limit = parts->tower->token_limit;
  if (parts->tower_source) own.mmproj = checkpoint_hash_sample(parts->tower_source);
  return own;
}

status rank_process_load(rank_process *self, const rank_parts *parts, const assignment *given,
                         runner **out) {
  backend *device = parts->device;
  runner_options options = given->options;
  drafter_identity own = identify_drafter(parts);
  bool drafts = given->drafter.name[0];
  if (drafts && memcmp(&own, &given->drafter, sizeof own) != 0) {
    return failure(STATUS_FAILED_PRECONDITION,
                   "rank %d needs the same --draft as rank 0, which has %s", given->rank,
                   given->drafter.name);
  }
  tower_identity own_tower = identify_tower(parts);
  bool takes_images = given->tower.token_limit;
  if (takes_images && memcmp(&own_tower, &given->tower, sizeof own_tower) != 0) {
    return failure(STATUS_FAILED_PRECONDITION,
                   "rank %d needs the same --no-images, --image-tokens and mmproj file as rank 0",
                   given->rank);
  }

  // `free_bytes` also makes a GPU this thread's current one. Ranks that share a device all call it
  // before any of them loads, and leave one extra share for what the driver and NCCL take for each.
  size_t free_bytes = device->free_bytes(device);
  if (parts->sharers > 1 && !options.memory_bytes) {
    options.memory_bytes = MAX(free_bytes / (parts->sharers + 1), 1);
  }
  watch_allow(self->watch, JOIN_SECONDS, "connecting to the other ranks");
  status result =
      collectives_for(device)->join(&given->group, given->rank, given->ranks, &self->peers);
  if (result.code == STATUS_OK) {
    watch_set_peers(self->watch, self->peers);
    watch_allow(self->watch, LOAD_SECONDS, "waiting for the model to load");
    result = runner_create_with(device, parts->model,
                                &(runner_parts){self->peers, drafts ? parts->drafter : NULL,
                                                takes_images ? parts->tower : NULL},
                                &options, out);
  }
  if (result.code == STATUS_OK) result = rank_open_host_tier(parts, *out);
  if (result.code == STATUS_OK) watch_set_runner(self->watch, *out);
  return with_context(result, "rank %d", given->rank);
}

digest rank_process_hash_share(const rank_parts *parts, const assignment *given) {
  if (!given->fingerprints) return (digest){0};
  return checkpoint_hash_share(parts->source, given->rank, given->ranks);
}

void rank_process_deinit(rank_process *self) {
  if (self->peers) self->peers->kind->destroy(self->peers);
  watch_destroy(self->watch);
}
