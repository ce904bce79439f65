#include "cli/daemon.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/log.h"
#include "cli/access.h"
#include "cli/first_calls.h"
#include "front/admin/admin.h"
#include "front/api/routes.h"
#include "front/http/server.h"
#include "rpc/grpc/server.h"

enum { TICK_US = 20000 };  // how often the main thread looks at health and signals

// The service that the ports call. It refuses calls until the role has started, and then forwards
// them.
typedef struct {
  service base;
  _Atomic(service *) behind;
} gate;

typedef struct {
  const settings *asked;
  guard *guard;
  session_keeper *keeper;
  admin *admin;
  gate gate;
  server *server;
  http_server *http;                  // NULL on a worker
  char *grpc_address, *http_address;  // with the ports that they got
  role *role;
  role_health health;
} daemon_parts;

static atomic_bool serving;
static atomic_int stop_signal;

static void on_signal(int number) {
  stop_signal = number;
  if (!atomic_exchange(&serving, false)) _exit(128 + number);
}

static void catch_signals(void) {
  signal(SIGTERM, on_signal);
  signal(SIGINT, on_signal);
  signal(SIGPIPE, SIG_IGN);
}

static status pass_gate(service *base, call *incoming) {
  service *behind = ((gate *)base)->behind;
  if (!behind) return failure(STATUS_UNAVAILABLE, "the model is still loading");
  return call_forward(incoming, behind);
}

static status open_http(daemon_parts *self) {
  const settings *asked = self->asked;
  TRY(guard_check_address(self->guard, asked->http));
  http_options options = {asked->http,          asked->stall_timeout,   self->guard,
                          asked->allowed_hosts, asked->allowed_origins, api_routes};
  TRY(http_server_create(&options, &self->gate.base, &self->http));
  self->http_address = address_with_port(asked->http, http_server_port(self->http));
  log_info("HTTP port on %s", self->http_address);
  return ok();
}

static status open_ports(daemon_parts *self) {
  const settings *asked = self->asked;
  TRY(with_context(guard_check_address(self->guard, asked->listen), "--listen"));
  TRY(with_context(admin_create(asked->admin, asked->allowed_hosts, &self->admin), "--admin"));
  char *admin_address = address_with_port(asked->admin, admin_port(self->admin));
  log_info("admin port on %s", admin_address);
  free(admin_address);
  server_options options = {asked->listen, asked->stall_timeout, self->guard,
                            self->role->is_worker};
  TRY(with_context(server_create(&options, &self->gate.base, &self->server), "--listen"));
  self->grpc_address = address_with_port(asked->listen, server_port(self->server));
  log_info("gRPC port on %s", self->grpc_address);
  return asked->http ? with_context(open_http(self), "--http") : ok();
}

static void announce_ready(const daemon_parts *self) {
  const settings *asked = self->asked;
  // The example calls would be refused with keys or TLS, and would spoil a JSON log.
  if (asked->api_keys || asked->tls_cert || asked->json_log) {
    log_info("Ready");
  } else {
    print_first_calls(self->grpc_address, self->http_address, self->role->takes_text);
  }
}

static void show_health(daemon_parts *self, role_health health) {
  bool can_answer = !self->role->can_answer || self->role->can_answer(self->role);
  http_server_set_healthy(self->http, health == ROLE_READY && can_answer);
  if (health == self->health) return;
  if (health == ROLE_STALLED) log_error("a step has taken over %g s", self->asked->step_timeout);
  if (health == ROLE_READY && self->health == ROLE_STALLED) log_info("the step has ended");
  server_set_healthy(self->server, health == ROLE_READY);
  admin_set_ready(self->admin, health == ROLE_READY);
  admin_set_live(self->admin, health < ROLE_STALLED);
  if (health == ROLE_READY && self->health == ROLE_STARTING) announce_ready(self);
  self->health = health;
}

static void drain(daemon_parts *self) {
  const settings *asked = self->asked;
  admin_set_ready(self->admin, false);
  server_set_healthy(self->server, false);
  http_server_set_healthy(self->http, false);
  if (stop_signal == SIGTERM && asked->drain_delay > 0) {
    log_info("unready; taking calls for another %g s", asked->drain_delay);
    for (double end = clock_seconds() + asked->drain_delay; clock_seconds() < end;) usleep(TICK_US);
  }
  log_info("stopping; calls have %g s to end", asked->drain_timeout);
  if (self->role->drain) self->role->drain(self->role);
}

static status serve_until_stopped(daemon_parts *self) {
  TRY(open_guard(self->asked, &self->guard));
  TRY(open_keeper(self->asked, self->gate.base.loop, &self->keeper));
  TRY(open_ports(self));
  service *top;
  TRY(self->role->start(self->role, self->asked, self->keeper, &top));
  self->gate.behind = top;
  for (serving = true; serving; usleep(TICK_US)) {
    show_health(self, self->role->check(self->role));
    if (self->health == ROLE_LOST) {
      return failure(STATUS_UNAVAILABLE, "stopped because the device failed");
    }
  }
  drain(self);
  return ok();
}

status daemon_run(const settings *asked, role *behind) {
  catch_signals();
  daemon_parts self = {
      .asked = asked, .role = behind, .gate.base = {.loop = loop_create(), .start = pass_gate}};
  status result = serve_until_stopped(&self);
  // After a failure, calls need only the time to send their status, once NCCL has let go.
  double drain_seconds = result.code == STATUS_OK ? asked->drain_timeout : 2.5;
  http_server_drain(self.http, drain_seconds);
  server_destroy(self.server, drain_seconds);
  // A stalled engine would never let go of its device.
  if (self.health == ROLE_STALLED) _exit(EXIT_FAILURE);
  http_server_destroy(self.http);
  behind->stop(behind);
  session_keeper_destroy(self.keeper);
  guard_destroy(self.guard);
  admin_destroy(self.admin);
  loop_destroy(self.gate.base.loop);
  free(self.grpc_address);
  free(self.http_address);
  return result;
}
