// One model on several processes, one for each device.
//
// Rank 0, the leader, starts the ranks of its own host and admits those of others. Its runner
// passes each step on to them (runner.h). If any rank fails, all stop (watch.h).
//
// One thread, which lives as long as the ranks do, makes all calls but `leader_health`.
#pragma once

#include "checkpoint/fingerprint.h"
#include "model/run/runner.h"

enum { RANK_COUNT_LIMIT = 64 };

// The host memory that the ranks of one machine may keep pages in, all together.
typedef struct {
  bool is_given;  // by --host-kv; else it is half of what the load leaves, or 0 on a CPU
  size_t size_bytes;
  int ranks;  // that share it
} host_allowance;

// What a rank works with. All that it points to must outlive the rank.
typedef struct {
  backend *device;
  int sharers;  // the ranks on that device, this one included
  const checkpoint *source;
  model_description *model;
  struct drafter *drafter;         // may be NULL
  const checkpoint *draft_source;  // NULL unless the drafter has a checkpoint of its own
  struct vision_tower *tower;      // may be NULL
  const checkpoint *tower_source;  // NULL unless it is an mmproj file
  host_allowance host;
} rank_parts;

// Gives a runner that has just loaded its part of `parts->host`. `leader_load` and `follow` do this
// themselves.
MUST_USE status rank_open_host_tier(const rank_parts *parts, runner *loaded);

typedef struct leader leader;

// A rank may be silent for `timeout_seconds`.
leader *leader_create(int ranks, double timeout_seconds);

// Runs this program with these arguments as the next rank. It finds its link on standard input.
MUST_USE status leader_start_child(leader *self, char *const *arguments);

// Opens the port at which the ranks that are not children join, if they have the token.
MUST_USE status leader_listen(leader *self, const char *address, const char *token);

// Admits every rank and loads every share. Unless `whole` is NULL, the ranks also hash their shares
// of the checkpoint, and it gets their sum.
MUST_USE status leader_load(leader *self, const rank_parts *parts, const runner_options *options,
                            digest *whole, runner **out);

// A failure names the rank that caused it.
MUST_USE status leader_health(leader *self);

// Call `stop` before the runner and the device are destroyed, and `destroy` after.
void leader_stop(leader *self);
void leader_destroy(leader *self);

// Works as a rank until rank 0 stops, and destroys the device. Without an `address`, rank 0 is the
// parent process. With one, SIGTERM ends a rank that has joined only after `drain_seconds`.
MUST_USE status follow(const rank_parts *parts, const char *address, const char *token,
                       double drain_seconds);
