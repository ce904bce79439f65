#include "cli/daemon.h"

#include <arpa/inet.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/stack.h"
#include "rpc/admin.h"
#include "rpc/server.h"

// Stands behind the gRPC port while there is no model yet.
typedef struct {
  service base;
  _Atomic(service *) behind;
} gate;

typedef struct {
  const settings *asked;
  admin *admin;
  gate gate;
  server *server;
  stack *stack;
} daemon_parts;

static sem_t stop_wanted;
static atomic_bool serving;
static atomic_bool device_lost;

static void on_signal(int number) {
  if (!atomic_exchange(&serving, false)) _exit(128 + number);
  sem_post(&stop_wanted);
}

static void on_device_lost(void) {
  device_lost = true;
  sem_post(&stop_wanted);
}

static void catch_signals(void) {
  sem_init(&stop_wanted, 0, 0);
  signal(SIGTERM, on_signal);
  signal(SIGINT, on_signal);
  signal(SIGPIPE, SIG_IGN);
}

static status pass_gate(service *base, call *incoming) {
  service *behind = ((gate *)base)->behind;
  if (!behind) return failure(STATUS_UNAVAILABLE, "the model is still loading");
  return call_forward(incoming, behind);
}

static int host_length(const char *address) {
  return strrchr(address, ':') - address;
}

static bool is_loopback(const char *address) {
  char *host = duplicate(address, host_length(address));
  struct in_addr number;
  bool loopback = !strcmp(host, "localhost") || !strcmp(host, "[::1]") ||
                  (inet_pton(AF_INET, host, &number) && ntohl(number.s_addr) >> 24 == 127);
  free(host);
  return loopback;
}

static status open_ports(daemon_parts *self) {
  const settings *asked = self->asked;
  if (!asked->no_auth && !is_loopback(asked->listen)) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "anyone who can reach %s could use the model; add --no-auth if that is meant",
                   asked->listen);
  }
  TRY(with_context(admin_create(asked->admin, &self->admin), "--admin"));
  log_info("admin port on %.*s:%d", host_length(asked->admin), asked->admin,
           admin_port(self->admin));
  server_options options = {.address = asked->listen, .stall_seconds = asked->stall_timeout};
  TRY(with_context(server_create(&options, &self->gate.base, &self->server), "--listen"));
  server_set_healthy(self->server, false);
  log_info("gRPC port on %.*s:%d", host_length(asked->listen), asked->listen,
           server_port(self->server));
  return ok();
}

static void print_shell_word(const char *word) {
  putchar('\'');
  for (; *word; word++) {
    if (*word == '\'') fputs("'\\'", stdout);
    putchar(*word);
  }
  putchar('\'');
}

static void print_calls(const daemon_parts *self) {
  bool text = stack_get_facts(self->stack)->has_tokenizer;
  const char *listen = self->asked->listen;
  char *address = format_string("%.*s:%d", host_length(listen), listen, server_port(self->server));
  char *program = realpath("/proc/self/exe", NULL);
  printf("Ready. Try either of these in another terminal:\n\n  ");
  print_shell_word(program ? program : "sheaf");
  printf(" generate --server ");
  print_shell_word(address);
  printf(" --max-tokens 32 %s\n\n", text ? "'Once upon a time'" : "--prompt-ids 1,2,3");
  printf("  grpcurl -plaintext -d '{\"prompt\": %s, \"max_tokens\": 32}' ",
         text ? "{\"text\": \"Once upon a time\"}" : "{\"tokens\": {\"ids\": [1, 2, 3]}}");
  print_shell_word(address);
  printf(" sheaf.v1.Inference/Decode\n\n");
  fflush(stdout);
  clearerr(stdout);  // a server is of use even if nobody reads its hints
  free(program);
  free(address);
}

// Without a device, calls need only the time to send their status.
static double drain_seconds(const settings *asked) {
  return device_lost ? 1 : asked->drain_timeout;
}

static status serve_until_stopped(daemon_parts *self, bool text) {
  TRY(open_ports(self));
  stack_options options = {.tokenizer = text, .fingerprint = true, .on_lost = on_device_lost};
  TRY(stack_open(self->asked, options, &self->stack));
  service *top;
  TRY(stack_start(self->stack, self->gate.base.loop, &top));
  self->gate.behind = top;
  serving = true;
  server_set_healthy(self->server, true);
  admin_set_ready(self->admin, true);
  print_calls(self);

  while (sem_wait(&stop_wanted) != 0) continue;
  admin_set_ready(self->admin, false);
  log_info("stopping; calls have %g s to end", drain_seconds(self->asked));
  return ok();
}

status daemon_run(const settings *asked, bool text) {
  catch_signals();
  daemon_parts self = {.asked = asked, .gate.base = {.loop = loop_create(), .start = pass_gate}};
  status result = serve_until_stopped(&self, text);
  if (self.server) server_destroy(self.server, drain_seconds(asked));
  stack_destroy(self.stack);
  if (self.admin) admin_destroy(self.admin);
  loop_destroy(self.gate.base.loop);
  return device_lost ? failure(STATUS_UNAVAILABLE, "stopped because the device failed") : result;
}
