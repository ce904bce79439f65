// A rank's part of its machine's memory, for the host tier.
#include "base/machine.h"
#include "worker/ranks/ranks.h"

// The rest is for requests and sessions, the page cache, and other programs.
enum { USUAL_DIVISOR = 2 };

status rank_open_host_tier(const rank_parts *parts, runner *loaded) {
  const host_allowance *allowed = &parts->host;
  size_t size_bytes = allowed->size_bytes, available_bytes = machine_available_bytes();
  if (!allowed->is_given) {
    size_bytes = parts->device->pin ? available_bytes / USUAL_DIVISOR : 0;
  } else if (size_bytes > available_bytes) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "--host-kv asks for %.3g GB, and this machine or container has %.3g GB left",
                   1e-9 * size_bytes, 1e-9 * available_bytes);
  }
  return runner_open_host_tier(loaded, size_bytes / allowed->ranks);
}
