// Stands in for an NCCL whose network fails in the background, a moment after it has started.
#include <stdlib.h>

enum { REMOTE_ERROR = 6, IN_PROGRESS = 7 };

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's.
int ncclCommInitRank(void **communicator) {
  *communicator = calloc(1, sizeof(int));
  return 0;
}

int ncclCommGetAsyncError(int *polls, int *error) {
  int poll = (*polls)++;
  *error = poll == 0 ? 0 : poll == 1 ? IN_PROGRESS : REMOTE_ERROR;
  return 0;
}

int ncclCommAbort(void *communicator) {
  free(communicator);
  return 0;
}

const char *ncclGetErrorString(int result) {
  return result == REMOTE_ERROR ? "remote error" : "another result";
}

const char *ncclGetLastError(void) {
  return "";
}

void ncclGetUniqueId(void) {}
void ncclAllReduce(void) {}
void ncclAllGather(void) {}
// NOLINTEND(readability-identifier-naming)
