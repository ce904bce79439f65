// Collectives through NCCL 2, which is loaded when first needed. The few functions that they use
// are declared here, so Sheaf builds without it.
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#include "base/memory.h"
#include "collectives/collectives.h"

enum { NCCL_SUM = 0, NCCL_UINT8 = 1, NCCL_FLOAT32 = 7, NCCL_IN_PROGRESS = 7 };

// An ncclUniqueId is a ticket, and a result of 0 is success.
static struct {
  int (*get_unique_id)(ticket *id);
  int (*init_rank)(void **communicator, int ranks, ticket id, int rank);
  int (*all_reduce)(const void *from, void *to, size_t count, int type, int operation,
                    void *communicator, void *stream);
  int (*all_gather)(const void *from, void *to, size_t count, int type, void *communicator,
                    void *stream);
  int (*async_error)(void *communicator, int *error);
  int (*abort)(void *communicator);
  const char *(*error_string)(int result);
  const char *(*last_error)(void *communicator);
} nccl;

typedef struct {
  collectives base;
  void *communicator;
  pthread_mutex_t in_use, polled;
  pthread_t closer;
  int failed_polls;
} nccl_rank;

static status load_library(void) {
  const struct {
    void *pointer;
    const char *name;
  } functions[] = {
      {&nccl.get_unique_id, "ncclGetUniqueId"}, {&nccl.init_rank, "ncclCommInitRank"},
      {&nccl.all_reduce, "ncclAllReduce"},      {&nccl.all_gather, "ncclAllGather"},
      {&nccl.abort, "ncclCommAbort"},           {&nccl.error_string, "ncclGetErrorString"},
      {&nccl.last_error, "ncclGetLastError"},   {&nccl.async_error, "ncclCommGetAsyncError"},
  };
  void *library = dlopen("libnccl.so.2", RTLD_LAZY);
  for (size_t i = 0; i < COUNT_OF(functions); i++) {
    void *found = library ? dlsym(library, functions[i].name) : NULL;
    *(void **)functions[i].pointer = found;
    if (found) continue;
    return failure(STATUS_FAILED_PRECONDITION,
                   "several GPUs need NCCL on the library path (LD_LIBRARY_PATH): %s", dlerror());
  }
  return ok();
}

static status nccl_status(int result) {
  if (result == 0) return ok();
  return failure(STATUS_INTERNAL, "NCCL: %s: %s", nccl.error_string(result), nccl.last_error(NULL));
}

static status make_ticket(ticket *out) {
  TRY(load_library());
  return nccl_status(nccl.get_unique_id(out));
}

static status join(const ticket *group, int rank, int ranks, collectives **out) {
  TRY(load_library());
  void *communicator;
  TRY(nccl_status(nccl.init_rank(&communicator, ranks, *group, rank)));
  nccl_rank *self = NEW(nccl_rank);
  self->base = (collectives){.kind = &nccl_collectives, .rank = rank, .ranks = ranks};
  self->communicator = communicator;
  pthread_mutex_init(&self->in_use, NULL);
  pthread_mutex_init(&self->polled, NULL);
  *out = &self->base;
  return ok();
}

// Returns NULL once the communicator is being aborted.
static void *take(collectives *base) {
  nccl_rank *self = (nccl_rank *)base;
  pthread_mutex_lock(&self->in_use);
  return base->aborting ? NULL : self->communicator;
}

static void give_back(collectives *base, int result) {
  if (result != 0) collectives_abort(base, nccl_status(result));
  pthread_mutex_unlock(&((nccl_rank *)base)->in_use);
}

static void sum(collectives *base, float *values, size_t count, void *queue) {
  void *group = take(base);
  give_back(base, group
                      ? nccl.all_reduce(values, values, count, NCCL_FLOAT32, NCCL_SUM, group, queue)
                      : 0);
}

static void gather(collectives *base, void *all, size_t size_bytes, void *queue) {
  const char *own = (char *)all + base->rank * size_bytes;
  void *group = take(base);
  give_back(base, group ? nccl.all_gather(own, all, size_bytes, NCCL_UINT8, group, queue) : 0);
}

// NCCL's own threads meet a network's failures, and a kernel then waits for ever. This has a lock
// of its own, as an operation may be stuck too. Where a rank has died, the watch soon says which,
// so NCCL's vaguer error waits for some polls.
static void poll_for_error(collectives *base) {
  enum { PATIENT_POLLS = 20 };
  nccl_rank *self = (nccl_rank *)base;
  int error = 0;
  pthread_mutex_lock(&self->polled);
  int result = base->aborting ? 0 : nccl.async_error(self->communicator, &error);
  pthread_mutex_unlock(&self->polled);
  if (result == 0 && error != NCCL_IN_PROGRESS) result = error;
  if (result != 0 && ++self->failed_polls > PATIENT_POLLS)
    collectives_abort(base, nccl_status(result));
}

// An abort frees the communicator, so it lets a call end first, unless that call is stuck. It stops
// NCCL's kernels at once, but returns only when no graph holds them.
static void *close_communicator(void *context) {
  nccl_rank *self = context;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec++;
  if (pthread_mutex_timedlock(&self->in_use, &deadline) == 0) pthread_mutex_unlock(&self->in_use);
  pthread_mutex_lock(&self->polled);
  pthread_mutex_unlock(&self->polled);
  nccl.abort(self->communicator);
  return NULL;
}

static void interrupt(collectives *base) {
  nccl_rank *self = (nccl_rank *)base;
  pthread_create(&self->closer, NULL, close_communicator, self);
}

// An orderly close would wait for the other ranks.
static void destroy(collectives *base) {
  nccl_rank *self = (nccl_rank *)base;
  collectives_abort(base, failure(STATUS_CANCELLED, "closed"));
  pthread_join(self->closer, NULL);
  free(self);
}

const collectives_kind nccl_collectives = {make_ticket, join,    sum,           gather,
                                           interrupt,   destroy, poll_for_error};
