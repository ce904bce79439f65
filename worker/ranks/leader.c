// Rank 0: it starts or admits the other ranks, and relays its commands to them.
#include <errno.h>
#include <math.h>
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/socket.h"
#include "worker/ranks/rank_process.h"

enum { TICK_MS = 100, REAP_US = 2000, HELLO_SECONDS = 5 };

// How long children get to end, after a goodbye and after a kill.
static const double GOODBYE_SECONDS = 3, KILL_SECONDS = 0.5;

struct leader {
  rank_process base;
  int ranks;
  double timeout_seconds;
  int listener;  // -1 unless ranks have yet to join
  char *token;
  int contact_count;
  contact contacts[RANK_COUNT_LIMIT];  // the children first
};

leader *leader_create(int ranks, double timeout_seconds) {
  leader *self = NEW(leader);
  *self =
      (leader){{.watch = watch_create(0, timeout_seconds)}, ranks, timeout_seconds, .listener = -1};
  return self;
}

status leader_start_child(leader *self, char *const *arguments) {
  contact *child = &self->contacts[self->contact_count];
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return failure_from_errno("making a link to a rank");
  }
  child->rank = ++self->contact_count;
  link_init(&child->link, ends[0]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  int error = posix_spawn(&child->child, "/proc/self/exe", &actions, NULL, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  errno = error;
  if (error) return failure_from_errno("starting rank %d", child->rank);
  snprintf(child->place, sizeof child->place, "process %d", child->child);
  log_info("rank %d is %s", child->rank, child->place);
  return ok();
}

status leader_listen(leader *self, const char *address, const char *token) {
  int port;
  TRY(socket_listen(address, &self->listener, &port));
  self->token = duplicate(token, strlen(token));
  char *bound = address_with_port(address, port);
  log_info("ranks join on %s", bound);
  free(bound);
  return ok();
}

// Waits briefly for a rank to connect. If it is refused, its number stays open for another.
static void admit_caller(leader *self, const credentials *own, assignment given) {
  if (poll(&(struct pollfd){self->listener, POLLIN, 0}, 1, TICK_MS) <= 0) return;
  struct sockaddr_storage from;
  socklen_t from_bytes = sizeof from;
  int socket = accept4(self->listener, (struct sockaddr *)&from, &from_bytes, SOCK_CLOEXEC);
  if (socket < 0) return;
  contact *caller = &self->contacts[self->contact_count];
  given.rank = caller->rank = self->contact_count + 1;
  getnameinfo((struct sockaddr *)&from, from_bytes, caller->place, sizeof caller->place, NULL, 0,
              NI_NUMERICHOST);
  link_init(&caller->link, socket);
  link_set_timeout(&caller->link, HELLO_SECONDS);
  status result = admit(&caller->link, own, &given);
  if (result.code == STATUS_OK) {
    log_info("rank %d has joined from %s", caller->rank, caller->place);
    watch_add_contact(self->base.watch, caller);
    self->contact_count++;
  } else {
    log_warning("refused a rank from %s, which %s", caller->place, result.message);
    link_deinit(&caller->link);
  }
}

static status admit_all(leader *self, const rank_parts *parts, assignment given) {
  watch_allow(self->base.watch, JOIN_SECONDS, "waiting for the other ranks to join");
  credentials own = {"", checkpoint_stamp(parts->source), parts->device->queue};
  for (contact *child = self->contacts; child < self->contacts + self->contact_count; child++) {
    given.rank = child->rank;
    link_set_timeout(&child->link, JOIN_SECONDS);
    TRY(contact_blame(child, admit(&child->link, &own, &given)));
    watch_add_contact(self->base.watch, child);
  }
  if (self->listener < 0) return ok();
  own = (credentials){self->token, checkpoint_hash_sample(parts->source), own.on_gpu};
  while (self->contact_count < given.ranks - 1) {
    TRY(leader_health(self));
    admit_caller(self, &own, given);
  }
  close(self->listener);
  self->listener = -1;
  return ok();
}

static void relay(void *context, const runner_command *command, const void *data) {
  leader *self = context;
  for (contact *each = self->contacts; each < self->contacts + self->contact_count; each++) {
    if (collectives_health(self->base.peers).code != STATUS_OK) return;
    status sent = link_send(&each->link, NOTE_COMMAND, PIECE(*command),
                            (note_piece){data, command->data_bytes});
    if (sent.code != STATUS_OK) watch_fail(self->base.watch, contact_blame(each, sent));
  }
}

static status load_all(leader *self, const rank_parts *parts, const runner_options *options,
                       digest *whole, runner **out) {
  assignment given = {
      .ranks = self->ranks,
      .options = *options,
      .drafter = identify_drafter(parts),
      .tower = identify_tower(parts),
      .timeout_seconds = self->timeout_seconds,
      .fingerprints = whole != NULL,
  };
  TRY(collectives_for(parts->device)->make_ticket(&given.group));
  TRY(admit_all(self, parts, given));
  TRY(rank_process_load(&self->base, parts, &given, out));
  digest sum = rank_process_hash_share(parts, &given);
  for (int heard = 0; heard < self->contact_count;) {
    TRY(leader_health(self));
    note *report = watch_next_note(self->base.watch, LOAD_SECONDS);
    if (!report) continue;
    const readiness *ready = (const readiness *)report->body;
    runner_narrow(*out, &ready->capacity);
    sum = digest_add(sum, ready->share);
    free(report);
    heard++;
  }
  if (whole) *whole = sum;
  watch_allow(self->base.watch, INFINITY, "");
  runner_set_relay(*out, relay, self);
  return ok();
}

status leader_load(leader *self, const rank_parts *parts, const runner_options *options,
                   digest *whole, runner **out) {
  status result = load_all(self, parts, options, whole, out);
  if (result.code != STATUS_OK) watch_fail(self->base.watch, result);
  return leader_health(self);
}

status leader_health(leader *self) {
  return watch_health(self->base.watch);
}

void leader_stop(leader *self) {
  status cause = self->base.peers ? collectives_health(self->base.peers) : ok();
  watch_fail(self->base.watch, cause.code ? cause : failure(STATUS_CANCELLED, "stopped"));
}

static void reap(pid_t child, double deadline) {
  while (waitpid(child, NULL, WNOHANG) == 0) {
    if (clock_seconds() > deadline) {
      kill(child, SIGKILL);
      return;
    }
    usleep(REAP_US);
  }
}

void leader_destroy(leader *self) {
  // Children that were never admitted would not hear a goodbye.
  bool orderly = self->base.peers && leader_health(self).code == STATUS_CANCELLED;
  rank_process_deinit(&self->base);
  double deadline = clock_seconds() + (orderly ? GOODBYE_SECONDS : KILL_SECONDS);
  for (contact *each = self->contacts; each < self->contacts + self->contact_count; each++) {
    if (each->child && !orderly) kill(each->child, SIGKILL);
    if (each->child) reap(each->child, deadline);
    link_deinit(&each->link);
  }
  if (self->listener >= 0) close(self->listener);
  free(self->token);
  free(self);
}
