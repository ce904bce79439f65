// `sheaf rank`: one rank of a worker, on this host or another. Given several devices, it starts a
// child on each and supervises them.
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/command.h"
#include "cli/model_files.h"
#include "cli/ranks.h"

static _Atomic pid_t children[DEVICE_LIMIT];  // 0: none
static volatile sig_atomic_t has_children, told_to_stop;

static void signal_children(int number) {
  for (int i = 0; i < DEVICE_LIMIT; i++) {
    pid_t child = children[i];
    if (child > 0) kill(child, number);
  }
}

// A container's first process would ignore the signal if it had no handler.
static void on_terminate(int number) {
  if (!has_children) _exit(EXIT_SUCCESS);
  told_to_stop = true;
  signal_children(number);
}

static void mask_terminate(int how) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGTERM);
  pthread_sigmask(how, &only, NULL);
}

static status start_child(const settings *asked, int index, const model_files *files) {
  device_name device = device_name_of(ranks_list_devices(asked).items[index]);
  rank_command_line line = rank_command_line_of(asked, index, files);
  pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGTERM, SIG_DFL);
    mask_terminate(SIG_UNBLOCK);
    execv("/proc/self/exe", line.items);
    _exit(EXIT_FAILURE);
  }
  status result =
      child < 0 ? failure_from_errno("starting a rank on device %s", device.text) : ok();
  rank_command_line_deinit(&line);
  TRY(result);
  children[index] = child;
  log_info("the rank on device %s is process %d", device.text, child);
  return ok();
}

// The first failure ends the others, as those that have not joined would never hear of it.
static status await_children(status result) {
  for (;;) {
    if (result.code != STATUS_OK) signal_children(SIGKILL);
    int ending;
    pid_t child = wait(&ending);
    if (child < 0) return result;
    for (int i = 0; i < DEVICE_LIMIT; i++) {
      if (children[i] == child) children[i] = 0;
    }
    bool obeyed = told_to_stop && WIFSIGNALED(ending) && WTERMSIG(ending) == SIGTERM;
    if (ending == 0 || obeyed || result.code != STATUS_OK) continue;
    result = failure(STATUS_UNAVAILABLE, "the rank in process %d has failed", child);
  }
}

static status supervise(const settings *asked, const model_files *files) {
  int count = ranks_list_devices(asked).count;
  status result = ok();
  has_children = true;
  mask_terminate(SIG_BLOCK);  // so that no child runs this process's handler
  for (int i = 0; i < count && result.code == STATUS_OK; i++) result = start_child(asked, i, files);
  mask_terminate(SIG_UNBLOCK);
  if (told_to_stop) signal_children(SIGTERM);  // Another thread may have taken it meanwhile.
  return await_children(result);
}

static status check_options(const settings *asked) {
  return asked->join ? ok() : failure(STATUS_INVALID_ARGUMENT, "--join is missing");
}

static status open_and_follow(const settings *asked, char **token, model_files *files) {
  const char *address = strcmp(asked->join, "-") == 0 ? NULL : asked->join;
  if (address) {
    signal(SIGTERM, on_terminate);
    TRY(ranks_read_token(asked, token));
  }
  TRY(model_files_open(asked, files));
  bool has_several = asked->devices.all || asked->devices.count > 1;
  if (address && has_several) return supervise(asked, files);
  rank_parts parts = rank_parts_of(asked, files);
  TRY(ranks_make_device(asked, &parts.device, &parts.sharers));
  return follow(&parts, address, *token, asked->drain_timeout);
}

static status run_rank(const settings *asked) {
  char *token = NULL;
  model_files files = {0};
  status result = open_and_follow(asked, &token, &files);
  model_files_close(&files);
  free(token);
  return result;
}

const command rank_command = {
    .name = "rank",
    .summary = "Run a share of a model for a worker on another host",
    .example = "/models/qwen3 --devices all --join first-host:50052 --rank-token token.txt",
    .groups = OPTIONS_RANK,
    .check = check_options,
    .run = run_rank,
};
