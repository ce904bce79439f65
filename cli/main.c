// The `sheaf` program: finds the subcommand, and turns its status into an exit code.
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "cli/options.h"
#include "cli/ranks.h"

#define VERSION "0.1.0"

enum { EXIT_USAGE = 2 };

static const command *const commands[] = {
    &serve_command,    &worker_command, &coordinator_command, &status_command,  &chat_command,
    &generate_command, &score_command,  &bench_command,       &inspect_command, &rank_command,
};

static void print_help(FILE *to) {
  fprintf(to, "Sheaf serves quantized mixture-of-experts language models.\n\n");
  fprintf(to, "Usage: sheaf COMMAND [ARGUMENTS]\n\n");
  for (size_t i = 0; i < COUNT_OF(commands); i++) {
    fprintf(to, "  %-12s %s\n", commands[i]->name, commands[i]->summary);
  }
  fprintf(to, "\n`sheaf COMMAND --help` lists its options, and `sheaf --version` the version.\n");
  fprintf(to, "\nExample:\n  sheaf serve %s\n", serve_command.example);
}

// Each HTTP stream is a connection, and a shell's usual soft limit is 1,024.
static void allow_open_files(void) {
  struct rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  // Once there are threads, each doubling of the kernel's table of files stalls `accept` for tens
  // of milliseconds. So it gets its size now.
  enum { TABLE_SIZE = 32768 };
  int last = fcntl(STDERR_FILENO, F_DUPFD, (int)MIN(files.rlim_cur, TABLE_SIZE) - 1);
  if (last >= 0) close(last);
}

static status run_in_users_folder(const command *chosen, const settings *asked) {
  // `bazel run` starts a program among its runfiles.
  const char *folder = getenv("BUILD_WORKING_DIRECTORY");
  if (folder && chdir(folder) != 0) return failure_from_errno("cannot enter %s", folder);
  if (asked->json_log) log_use_json();
  allow_open_files();
  ranks_set_environment(asked);
  TRY(chosen->run(asked));
  if (fflush(stdout) != 0 || ferror(stdout)) {
    return failure(STATUS_DATA_LOSS, "cannot write to standard output");
  }
  return ok();
}

static int run_command(const command *chosen, int argc, char **argv) {
  settings asked;
  status result = settings_parse(chosen, argc, argv, &asked);
  if (result.code == STATUS_OK && !asked.help && chosen->check) result = chosen->check(&asked);
  int code = EXIT_SUCCESS;
  if (result.code != STATUS_OK) {
    log_error("%s; see `sheaf %s --help`", result.message, chosen->name);
    code = EXIT_USAGE;
  } else if (asked.help) {
    print_command_help(chosen);
  } else {
    result = run_in_users_folder(chosen, &asked);
    if (result.code != STATUS_OK) log_error("%s", result.message);
    code = result.code == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  settings_deinit(&asked);
  return code;
}

int main(int argc, char **argv) {
  if (argc < 2) {
    print_help(stderr);
    return EXIT_USAGE;
  }
  const char *first = argv[1];
  for (size_t i = 0; i < COUNT_OF(commands); i++) {
    if (!strcmp(first, commands[i]->name)) return run_command(commands[i], argc - 1, argv + 1);
  }
  if (!strcmp(first, "--version")) {
    puts("sheaf " VERSION);
  } else if (!strcmp(first, "--help") || !strcmp(first, "-h") || !strcmp(first, "help")) {
    print_help(stdout);
  } else {
    log_error("\"%.80s\" is not a command; see `sheaf --help`", first);
    return EXIT_USAGE;
  }
  return EXIT_SUCCESS;
}
