// Stands in for an NCCL whose network fails in the background, a moment after it has started.
#include <stdlib.h>

enum { REMOTE_ERROR = 6, IN_PROGRESS = 7, WIN_COLL_SYMMETRIC = 1 };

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

int ncclGetVersion(int *version) {
  *version = 22903;
  return 0;
}

int ncclMemAlloc(void **memory, size_t size_bytes) {
  *memory = malloc(size_bytes);
  return 0;
}

int ncclMemFree(void *memory) {
  free(memory);
  return 0;
}

int ncclCommWindowRegister(void *communicator, void *memory, size_t size_bytes, void **window,
                           int flags) {
  *window = communicator && size_bytes && flags == WIN_COLL_SYMMETRIC ? memory : NULL;
  return 0;
}

void ncclSend(void) {}
void ncclRecv(void) {}
void ncclGroupStart(void) {}
void ncclGroupEnd(void) {}
void ncclGetUniqueId(void) {}
void ncclAllReduce(void) {}
void ncclAllGather(void) {}
// NOLINTEND(readability-identifier-naming)
