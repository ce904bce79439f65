// Collectives through NCCL 2, which is loaded when first needed. The few functions that they use
// are declared here, so Sheaf builds without it.
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#include "base/memory.h"
#include "collectives/collectives.h"

enum { NCCL_SUM = 0, NCCL_UINT8 = 1, NCCL_FLOAT32 = 7, NCCL_BFLOAT16 = 9, NCCL_IN_PROGRESS = 7 };
enum { NCCL_WIN_COLL_SYMMETRIC = 1 };

// Windows came in 2.27, but only from 2.29 does NCCL decline one that the GPUs can't support.
enum { LEAST_WINDOW_VERSION = 22900 };

// An ncclUniqueId is a ticket, and a result of 0 is success.
static struct {
  int (*get_unique_id)(ticket *id);
  int (*init_rank)(void **communicator, int ranks, ticket id, int rank);
  int (*all_reduce)(const void *from, void *to, size_t count, int type, int operation,
                    void *communicator, void *stream);
  int (*all_gather)(const void *from, void *to, size_t count, int type, void *communicator,
                    void *stream);
  int (*send)(const void *from, size_t count, int type, int rank, void *communicator, void *stream);
  int (*receive)(void *to, size_t count, int type, int rank, void *communicator, void *stream);
  int (*start_group)(void);
  int (*end_group)(void);
  int (*get_version)(int *version);
  int (*async_error)(void *communicator, int *error);
  int (*abort)(void *communicator);
  const char *(*error_string)(int result);
  const char *(*last_error)(void *communicator);

  // NULL before LEAST_WINDOW_VERSION.
  int (*allocate)(void **memory, size_t size_bytes);
  int (*free)(void *memory);
  int (*register_window)(void *communicator, void *memory, size_t size_bytes, void **window,
                         int flags);
} nccl;

typedef struct {
  collectives base;
  void *communicator;
  void *window_memory;  // also where NCCL has declined to make it a window
  pthread_mutex_t in_use, polled;
  pthread_t closer;
  int failed_polls;
} nccl_rank;

typedef struct {
  void *pointer;
  const char *name;
} library_function;

static status load_functions(const library_function *functions, size_t count) {
  void *library = dlopen("libnccl.so.2", RTLD_LAZY);
  for (size_t i = 0; i < count; i++) {
    void *found = library ? dlsym(library, functions[i].name) : NULL;
    *(void **)functions[i].pointer = found;
    if (found) continue;
    return failure(STATUS_FAILED_PRECONDITION,
                   "several GPUs need NCCL on the library path (LD_LIBRARY_PATH): %s", dlerror());
  }
  return ok();
}

static status load_library(void) {
  const library_function needed[] = {
      {&nccl.get_unique_id, "ncclGetUniqueId"},
      {&nccl.init_rank, "ncclCommInitRank"},
      {&nccl.all_reduce, "ncclAllReduce"},
      {&nccl.all_gather, "ncclAllGather"},
      {&nccl.send, "ncclSend"},
      {&nccl.receive, "ncclRecv"},
      {&nccl.start_group, "ncclGroupStart"},
      {&nccl.end_group, "ncclGroupEnd"},
      {&nccl.abort, "ncclCommAbort"},
      {&nccl.error_string, "ncclGetErrorString"},
      {&nccl.last_error, "ncclGetLastError"},
      {&nccl.async_error, "ncclCommGetAsyncError"},
      {&nccl.get_version, "ncclGetVersion"},
  };
  const library_function for_windows[] = {
      {&nccl.allocate, "ncclMemAlloc"},
      {&nccl.free, "ncclMemFree"},
      {&nccl.register_window, "ncclCommWindowRegister"},
  };
  TRY(load_functions(needed, COUNT_OF(needed)));
  int version = 0;
  nccl.get_version(&version);
  return version < LEAST_WINDOW_VERSION ? ok() : load_functions(for_windows, COUNT_OF(for_windows));
}

static status nccl_status(int result) {
  if (result == 0) return ok();
  return failure(STATUS_INTERNAL, "NCCL: %s: %s", nccl.error_string(result), nccl.last_error(NULL));
}

static status make_ticket(ticket *out) {
  TRY(load_library());
  return nccl_status(nccl.get_unique_id(out));
}

// In a symmetric window, ranks read and write each other's memory, with NCCL's kernels of the
// lowest latency. Where they can't, NCCL gives no window, and its tuner picks the protocol.
static status open_window(nccl_rank *self) {
  if (!nccl.register_window) return ok();
  void *window = NULL;
  TRY(nccl_status(nccl.allocate(&self->window_memory, COLLECTIVES_WINDOW_BYTES)));
  TRY(nccl_status(nccl.register_window(self->communicator, self->window_memory,
                                       COLLECTIVES_WINDOW_BYTES, &window,
                                       NCCL_WIN_COLL_SYMMETRIC)));
  if (window) self->base.window = self->window_memory;
  return ok();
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
  status result = open_window(self);
  if (result.code == STATUS_OK) {
    *out = &self->base;
  } else {
    nccl_collectives.destroy(&self->base);
  }
  return with_context(result, "registering a window, which NCCL_WIN_ENABLE=0 turns off");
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

static void sum_of_type(collectives *base, void *values, size_t count, int type, void *queue) {
  void *group = take(base);
  give_back(base, group ? nccl.all_reduce(values, values, count, type, NCCL_SUM, group, queue) : 0);
}

static void sum(collectives *base, float *values, size_t count, void *queue) {
  sum_of_type(base, values, count, NCCL_FLOAT32, queue);
}

static void sum_bf16(collectives *base, uint16_t *values, size_t count, void *queue) {
  sum_of_type(base, values, count, NCCL_BFLOAT16, queue);
}

static void gather(collectives *base, void *all, size_t size_bytes, void *queue) {
  const char *own = (char *)all + base->rank * size_bytes;
  void *group = take(base);
  give_back(base, group ? nccl.all_gather(own, all, size_bytes, NCCL_UINT8, group, queue) : 0);
}

// The end of a group returns the first error within it.
static void exchange(collectives *base, const void *from, void *to, size_t size_bytes,
                     void *queue) {
  void *group = take(base);
  nccl.start_group();
  for (int rank = 0; group && rank < base->ranks; rank++) {
    nccl.send((const char *)from + rank * size_bytes, size_bytes, NCCL_UINT8, rank, group, queue);
    nccl.receive((char *)to + rank * size_bytes, size_bytes, NCCL_UINT8, rank, group, queue);
  }
  give_back(base, nccl.end_group());
}

// A network failure shows only in NCCL's own threads, while a kernel waits for ever. So the watch
// polls for it, under a lock of its own, as a stuck operation may hold `in_use`. If a rank has
// died, the watch soon says which one, so NCCL's vaguer error is held back for some polls.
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
  if (self->window_memory) nccl.free(self->window_memory);
  free(self);
}

const collectives_kind nccl_collectives = {
    .make_ticket = make_ticket,
    .join = join,
    .sum = sum,
    .sum_bf16 = sum_bf16,
    .gather = gather,
    .exchange = exchange,
    .interrupt = interrupt,
    .destroy = destroy,
    .poll = poll_for_error,
};
