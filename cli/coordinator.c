#include "coordinator/cluster/coordinator.h"

#include "cli/access.h"
#include "cli/command.h"
#include "cli/daemon.h"

typedef struct {
  role base;
  service *coordinator;
} coordinator_role;

static status start(role *base, const settings *asked, session_keeper *keeper, service **top) {
  coordinator_options options = {
      .workers = asked->workers,
      .access = client_options_of(asked),
      .worker_timeout_seconds = asked->worker_timeout,
      .failover_timeout_seconds = asked->failover_timeout,
  };
  TRY(coordinator_create(&options, keeper, top));
  ((coordinator_role *)base)->coordinator = *top;
  return ok();
}

static role_health check(role *base) {
  return coordinator_is_ready(((coordinator_role *)base)->coordinator) ? ROLE_READY : ROLE_STARTING;
}

static bool can_answer(role *base) {
  return coordinator_has_worker(((coordinator_role *)base)->coordinator);
}

static void stop(role *base) {
  coordinator_destroy(((coordinator_role *)base)->coordinator);
}

static status check_options(const settings *asked) {
  return asked->workers ? ok() : failure(STATUS_INVALID_ARGUMENT, "--workers is missing");
}

static status run_coordinator(const settings *asked) {
  coordinator_role self = {.base = {.takes_text = true,
                                    .start = start,
                                    .check = check,
                                    .can_answer = can_answer,
                                    .stop = stop}};
  return daemon_run(asked, &self.base);
}

const command coordinator_command = {
    .name = "coordinator",
    .summary = "Route calls to workers, and move them when one is lost",
    .example = "--workers 127.0.0.1:50061,127.0.0.1:50062",
    .groups = OPTIONS_COORDINATOR | OPTIONS_STORE | OPTIONS_SERVER | OPTIONS_HTTP,
    .check = check_options,
    .run = run_coordinator,
};
