// Times tokens from a worker's engine to a gRPC client: directly, and through the `sheaf
// coordinator` whose path is the argument. That has one core to itself. The worker, whose engine
// only sends tokens at a set pace, shares another with the client.
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "tests/rpc/fake_engine.h"
#include "tests/rpc/loopback.h"
#include "tests/rpc/probe.h"
#include "worker/engine.h"
#include "worker/reporter.h"

static const char TOKENIZER[] =
    "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"word\": 0}, \"merges\": []},"
    " \"decoder\": {\"type\": \"ByteLevel\"}}";

// Replaces the real engine's function at link time.
engine_load engine_get_load(service *base) {
  (void)base;
  return (engine_load){.slots = 4096};
}

typedef struct {
  int streams, steps;
  double step_seconds;
} workload;

typedef struct run run;

typedef struct {
  run *owner;
  call *at_engine;
  double *seconds;  // for each token, when it was sent, and then how long it took
  int received;
} stream;

struct run {
  service *front;
  long replies;
  _Atomic int open_calls;
};

static void on_reply(void *context, message *received) {
  stream *self = context;
  double now = clock_seconds();
  for (size_t left = ((decode_reply *)received)->n_tokens; left > 0; left--, self->received++) {
    self->seconds[self->received] = now - self->seconds[self->received];
  }
  self->owner->replies++;
}

static void on_end(void *context, const status *result) {
  assert_ok(*result);
  ((stream *)context)->owner->open_calls--;
}

static void start_call(void *context) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.prompt = TOKEN_PROMPT(IDS(0));
  call_options options = {&inference_decode, &request.base, NULL, 0, on_reply, on_end,
                          .context = context};
  assert_ok(call_start(((stream *)context)->owner->front, &options, NULL));
}

static double cpu_seconds(pid_t process) {
  clockid_t clock;
  struct timespec used;
  clock_getcpuclockid(process, &clock);
  clock_gettime(clock, &used);
  return used.tv_sec + 1e-9 * used.tv_nsec;
}

static void send_tokens(stream *streams, workload load) {
  double start = clock_seconds();
  for (int n = 0; n < load.steps; n++) {
    double wait_seconds = start + n * load.step_seconds - clock_seconds();
    if (wait_seconds > 0) usleep((useconds_t)(1e6 * wait_seconds));
    for (stream *each = streams; each < streams + load.streams; each++) {
      each->seconds[n] = clock_seconds();
      (n + 1 < load.steps ? fake_send : fake_send_last)(each->at_engine, IDS(0));
    }
  }
}

// `relay` is the process whose CPU time counts; 0 is this one.
static void measure(const char *name, service *front, pid_t relay, fake_engine *engine,
                    workload load) {
  int total = load.streams * load.steps;
  double *seconds = NEW_ARRAY(double, total);
  run self = {front, 0, load.streams};
  stream *streams = NEW_ARRAY(stream, load.streams);
  for (int i = 0; i < load.streams; i++) {
    streams[i] = (stream){.owner = &self, .seconds = seconds + i * load.steps};
    loop_post(front->loop, start_call, &streams[i]);
    streams[i].at_engine = fake_engine_take(engine);
  }
  double start = clock_seconds(), cpu_start = cpu_seconds(relay);
  send_tokens(streams, load);
  while (self.open_calls > 0) usleep(1000);
  double rate = total / (clock_seconds() - start), cpu = cpu_seconds(relay) - cpu_start;

  qsort(seconds, total, sizeof(double), compare_doubles);
  printf("%-11s %7d %9.0f %10.3f %8.3f %13.2f %13.1f\n", name, load.streams, rate,
         1e3 * seconds[total / 2], 1e3 * seconds[total * 99 / 100], (double)total / self.replies,
         1e6 * cpu / total);
  free(streams);
  free(seconds);
}

// Keeps this thread, and those that it starts, on the n-th core that it may use.
static void use_core(const cpu_set_t *allowed, int n) {
  int core = 0;
  for (n %= CPU_COUNT(allowed); !CPU_ISSET(core, allowed) || n-- > 0;) core++;
  cpu_set_t one = {0};
  CPU_SET(core, &one);
  sched_setaffinity(0, sizeof one, &one);
}

// Returns its log, in a pipe that is large enough for all of it.
static FILE *start_coordinator(const char *program, int worker_port, const cpu_set_t *cores,
                               pid_t *out) {
  char *workers = format_string("127.0.0.1:%d", worker_port);
  int log[2];
  assert_int_equal(pipe(log), 0);
  assert_true(fcntl(log[0], F_SETPIPE_SZ, 1 << 20) > 0);
  *out = fork();
  if (*out == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    use_core(cores, 1);
    dup2(log[1], STDOUT_FILENO);
    dup2(log[1], STDERR_FILENO);
    const char *any = "127.0.0.1:0";
    execl(program, program, "coordinator", "--workers", workers, "--listen", any, "--admin", any,
          "--http", any, NULL);
    _exit(EXIT_FAILURE);
  }
  close(log[1]);
  free(workers);
  return fdopen(log[0], "r");
}

static service *await_coordinator(FILE *log, loop *client_loop) {
  char line[1024], address[64] = "";
  while (fgets(line, sizeof line, log)) {
    sscanf(line, "sheaf: gRPC port on %63s", address);
    if (strncmp(line, "Ready", 5) == 0) return connect_plainly(client_loop, address);
  }
  abort();
}

int main(int argc, char **argv) {
  assert_int_equal(argc, 2);
  setlinebuf(stdout);
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  use_core(&cores, 0);

  fake_engine *engine = fake_engine_create();
  served_model served = {"fake", "f00d", 1, 1 << 20, {.top_p = 1, .repetition_penalty = 1}, 0, {0}};
  named_files files = {&(named_file){"tokenizer.json", TOKENIZER, strlen(TOKENIZER)}, 1, 1};
  service *sessions = sessions_create(&served, DEFAULT_SESSION_LIMITS, fake_engine_service(engine));
  service *worker = reporter_create(&(reporter_options){&served, &files, NULL, true}, sessions);
  server *listener;
  loop *client_loop = loop_create();
  service *direct = loopback_open(worker, SERVER_STALL_SECONDS, client_loop, &listener);
  pid_t coordinator;
  FILE *log = start_coordinator(argv[1], server_port(listener), &cores, &coordinator);
  service *relayed = await_coordinator(log, client_loop);

  const workload loads[] = {{1, 500, 0.002}, {32, 100, 0.01}, {2000, 150, 0.02}, {2000, 250, 0.01}};
  puts("path        streams  tokens/s  median ms   p99 ms  tokens/reply  CPU us/token");
  for (size_t i = 0; i < COUNT_OF(loads); i++) {
    measure("direct", direct, 0, engine, loads[i]);
    measure("coordinator", relayed, coordinator, engine, loads[i]);
  }
  kill(coordinator, SIGINT);
  waitpid(coordinator, NULL, 0);
  return 0;
}
