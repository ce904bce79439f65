// Times tokens from an engine's thread, through the sessions, to a caller: in the process, and over
// gRPC on loopback. The client shares the server's process, so its work is counted too.
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "session/sessions.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/loopback.h"
#include "tests/rpc/probe.h"

typedef struct {
  int streams, steps;
  double step_seconds;
} workload;

// A token's id is its place in `seconds`, which holds when it was sent and then how long it took.
typedef struct {
  service *front;
  double *seconds;
  _Atomic int open_calls;
} run;

static void on_reply(void *context, message *received) {
  const decode_reply *reply = (decode_reply *)received;
  double *seconds = ((run *)context)->seconds, now = clock_seconds();
  for (size_t i = 0; i < reply->n_tokens; i++) {
    seconds[reply->tokens[i]] = now - seconds[reply->tokens[i]];
  }
}

static void on_end(void *context, const status *result) {
  assert_ok(*result);
  ((run *)context)->open_calls--;
}

static void start_call(void *context) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.prompt = TOKEN_PROMPT(IDS(1));
  call_options options = {&inference_decode, &request.base, NULL, 0, on_reply, on_end, context, NULL};
  assert_ok(call_start(((run *)context)->front, &options, NULL));
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static void measure(const char *name, service *front, fake_engine *engine, workload load) {
  int total = load.streams * load.steps;
  run self = {front, NEW_ARRAY(double, total), load.streams};
  call **calls = NEW_ARRAY(call *, load.streams);
  for (int i = 0; i < load.streams; i++) loop_post(front->loop, start_call, &self);
  for (int i = 0; i < load.streams; i++) calls[i] = fake_engine_take(engine);

  double start = clock_seconds(), sending_seconds = 0;
  clock_t cpu_start = clock();
  for (int32_t step = 0, id = 0; step < load.steps; step++) {
    double wait_seconds = start + step * load.step_seconds - clock_seconds();
    if (wait_seconds > 0) usleep((useconds_t)(1e6 * wait_seconds));
    sending_seconds -= clock_seconds();
    for (int i = 0; i < load.streams; i++, id++) {
      self.seconds[id] = clock_seconds();
      (step + 1 < load.steps ? fake_send : fake_send_last)(calls[i], &id, 1);
    }
    sending_seconds += clock_seconds();
  }
  while (self.open_calls > 0) usleep(100);
  double cpu_seconds = (double)(clock() - cpu_start) / CLOCKS_PER_SEC;
  double rate = total / (clock_seconds() - start);

  qsort(self.seconds, total, sizeof(double), ascending);
  printf("%-10s %7d %9.0f %10.0f %9.0f %10.1f %7.1f\n", name, load.streams, rate,
         1e6 * self.seconds[total / 2], 1e6 * self.seconds[total * 99 / 100],
         1e6 * sending_seconds / total, 1e6 * cpu_seconds / total);
  free(calls);
  free(self.seconds);
}

int main(void) {
  fake_engine *engine = fake_engine_create();
  served_model served = {"fake", "", 2, 1 << 20, {.top_p = 1, .repetition_penalty = 1}, 0};
  service *sessions = sessions_create(&served, DEFAULT_SESSION_LIMITS, fake_engine_service(engine));
  server *listener;
  loop *client_loop = loop_create();
  service *client = loopback_open(sessions, SERVER_STALL_SECONDS, client_loop, &listener);

  const workload loads[] = {{1, 1000, 0.002}, {1000, 40, 0.05}, {2000, 200, 0.01}};
  puts("path       streams  tokens/s  median us    p99 us  engine us  CPU us");
  for (size_t i = 0; i < COUNT_OF(loads); i++) {
    measure("in process", sessions, engine, loads[i]);
    measure("gRPC", client, engine, loads[i]);
  }
  client_destroy(client);
  loop_destroy(client_loop);
  server_destroy(listener, 0);
  sessions_destroy(sessions);
  fake_engine_destroy(engine);
  return 0;
}
