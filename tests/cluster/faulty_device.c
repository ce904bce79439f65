// Linked into a copy of `sheaf`, this makes its device hang while the file "hang" exists in the
// folder FAULTS_FOLDER, and fail once the file "fail" does.
#include <unistd.h>

#include "base/memory.h"
#include "model/runner.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
status __real_runner_collect(runner *self, const step_output **outputs);
status __wrap_runner_collect(runner *self, const step_output **outputs);

static bool is_wanted(const char *fault) {
  char *path = format_string("%s/%s", getenv("FAULTS_FOLDER"), fault);
  bool exists = access(path, F_OK) == 0;
  free(path);
  return exists;
}

status __wrap_runner_collect(runner *self, const step_output **outputs) {
  while (is_wanted("hang")) usleep(10000);
  TRY(__real_runner_collect(self, outputs));
  return is_wanted("fail") ? failure(STATUS_INTERNAL, "fell off the bus") : ok();
}
// NOLINTEND(bugprone-reserved-identifier)
