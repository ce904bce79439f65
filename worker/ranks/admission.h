// The handshake by which a rank joins rank 0. Each side proves that it has the secret of
// --rank-token, which never crosses the link. They must agree on the build, the checkpoint and the
// kind of device.
#pragma once

#include "checkpoint/fingerprint.h"
#include "collectives/collectives.h"
#include "model/state/kv_plan.h"
#include "worker/ranks/link.h"

typedef struct {
  const char *token;  // empty between a process and its child
  digest checkpoint;  // `checkpoint_hash_sample`, or for a child `checkpoint_stamp`
  bool on_gpu;
} credentials;

// Zeroed, it stands for no drafter.
typedef struct {
  char name[32];
  digest checkpoint;
} drafter_identity;

// Zeroed, it stands for no vision tower.
typedef struct {
  int64_t token_limit;
  digest mmproj;
} tower_identity;

// What rank 0 tells a rank that it admits.
typedef struct {
  int rank;
  int ranks;
  ticket group;
  runner_options options;
  drafter_identity drafter;
  tower_identity tower;
  double timeout_seconds;
  bool fingerprints;  // whether the ranks hash their shares of the checkpoint
} assignment;

// Tells whether two processes of one host opened the same files, without reading them.
digest checkpoint_stamp(const checkpoint *source);

// Rank 0 calls the first, and the joining rank the second. Both learn why a rank is refused.
MUST_USE status admit(rank_link *link, const credentials *own, const assignment *given);
MUST_USE status ask_to_join(rank_link *link, const credentials *own, assignment *out);
