// A rank other than 0: it joins, loads its share, and executes rank 0's commands.
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "worker/ranks/rank_process.h"

enum { RETRY_US = 200000 };

// A follower needs no outputs, so it collects a step only when the queue is full, or after this
// long without a command.
static const double IDLE_SECONDS = 0.1;

// Rank 0 may start later than this rank does.
static status reach(const char *address, int *socket) {
  double deadline = clock_seconds() + JOIN_SECONDS;
  for (bool first = true;; first = false) {
    status result = link_connect(address, socket);
    if (result.code == STATUS_OK || clock_seconds() > deadline) return result;
    if (first) log_info("waiting for rank 0: %s", result.message);
    usleep(RETRY_US);
  }
}

// Signals from a terminal reach the whole group, and are for rank 0 to act on.
static void depend_on_parent(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "sheaf rank");
  signal(SIGINT, SIG_IGN);
  signal(SIGTERM, SIG_IGN);
}

static volatile sig_atomic_t drain_limit_seconds;

static void on_drain_limit(int number) {
  (void)number;
  _exit(EXIT_FAILURE);
}

static void on_terminate(int number) {
  signal(number, SIG_IGN);
  alarm(drain_limit_seconds);
}

// Puts SIGTERM off by `seconds`. All hosts may be told to stop at once, and rank 0 needs every rank
// while it finishes its calls.
static void outlast_drain(double seconds) {
  drain_limit_seconds = (int)fmin(fmax(ceil(seconds), 1), INT_MAX);
  signal(SIGALRM, on_drain_limit);
  signal(SIGTERM, on_terminate);
}

// Page copies are not ordered with steps, so the steps that rank 0 had collected when it sent the
// command must first end here too.
static status execute(runner *share, const note *heard) {
  const runner_command *command = (const runner_command *)heard->body;
  const step_output *unused;
  while (runner_get_progress(share).collected < command->collected) {
    TRY(runner_collect(share, &unused));
  }
  runner_execute(share, command, heard->body + sizeof *command);
  return ok();
}

static status execute_commands(watch *lookout, runner *share) {
  uint64_t depth = runner_get_capacity(share)->queue_depth;
  for (;;) {
    runner_progress progress = runner_get_progress(share);
    uint64_t under_way = progress.submitted - progress.collected - runner_awaits_command(share);
    note *next = under_way < depth ? watch_next_note(lookout, IDLE_SECONDS) : NULL;
    if (next) {
      status result = execute(share, next);
      free(next);
      TRY(result);
      continue;
    }
    const step_output *unused;
    if (under_way) TRY(runner_collect(share, &unused));
    TRY(watch_health(lookout));
  }
}

static status work(rank_process *self, const rank_parts *parts, const assignment *given,
                   contact *first, runner **share) {
  TRY(rank_process_load(self, parts, given, share));
  readiness ready = {*runner_get_capacity(*share), rank_process_hash_share(parts, given)};
  watch_allow(self->watch, INFINITY, "");
  backend *device = parts->device;
  log_info("rank %d of %d is loaded, with %.3g GB on %s", given->rank, given->ranks,
           1e-9 * device->used_bytes(device), device->name);
  status sent = link_send(&first->link, NOTE_READY, PIECE(ready), NO_PIECE);
  TRY(contact_blame(first, sent));
  return execute_commands(self->watch, *share);
}

static status join(const rank_parts *parts, const char *address, const char *token, contact *first,
                   assignment *given) {
  credentials own = {
      address ? token : "",
      address ? checkpoint_hash_sample(parts->source) : checkpoint_stamp(parts->source),
      parts->device->queue,
  };
  int socket = STDIN_FILENO;
  if (address) TRY(reach(address, &socket));
  snprintf(first->place, sizeof first->place, "%s", address ? address : "the parent process");
  link_init(&first->link, socket);
  link_set_timeout(&first->link, JOIN_SECONDS);
  return contact_blame(first, ask_to_join(&first->link, &own, given));
}

status follow(const rank_parts *parts, const char *address, const char *token,
              double drain_seconds) {
  if (!address) depend_on_parent();
  contact first = {.link.socket = -1};
  assignment given;
  rank_process self = {0};
  runner *share = NULL;
  status result = join(parts, address, token, &first, &given);
  if (result.code == STATUS_OK) {
    if (address) outlast_drain(drain_seconds);
    self.watch = watch_create(given.rank, given.timeout_seconds);
    watch_add_contact(self.watch, &first);
    watch_fail(self.watch, work(&self, parts, &given, &first, &share));
    result = watch_health(self.watch);
  }
  runner_destroy(share);
  parts->device->destroy(parts->device);
  if (self.watch) rank_process_deinit(&self);
  link_deinit(&first.link);
  return result.code == STATUS_CANCELLED ? ok() : result;
}
