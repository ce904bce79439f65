// Linked into a copy of `sheaf`, this makes its device hang while the file "hang" exists in the
// folder FAULTS_FOLDER, and fail once the file "fail" does, or one named by the process's id.
#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"
#include "model/backend.h"

static status (*sound_wait)(backend *device, int event);

static bool is_wanted(const char *fault) {
  char *path = format_string("%s/%s", getenv("FAULTS_FOLDER"), fault);
  bool exists = access(path, F_OK) == 0;
  free(path);
  return exists;
}

static status faulty_wait(backend *device, int event) {
  while (is_wanted("hang")) usleep(10000);
  TRY(sound_wait(device, event));
  char process[16];
  snprintf(process, sizeof process, "%d", getpid());
  bool fails = is_wanted("fail") || is_wanted(process);
  return fails ? failure(STATUS_INTERNAL, "fell off the bus") : ok();
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
backend *__real_cpu_backend_create_among(int sharers);
backend *__wrap_cpu_backend_create_among(int sharers);

backend *__wrap_cpu_backend_create_among(int sharers) {
  backend *device = __real_cpu_backend_create_among(sharers);
  sound_wait = device->wait;
  device->wait = faulty_wait;
  return device;
}
// NOLINTEND(bugprone-reserved-identifier)
