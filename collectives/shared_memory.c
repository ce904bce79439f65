// Collectives among the processes of one host. Each rank copies a piece of its data to a tray of
// its own, waits for the others, and reads theirs. Pieces alternate between two sets of trays, so a
// rank can fill the next while a slower one still reads the last.
//
// The memory has no name, so nothing outlives the ranks. They reach it through /proc.
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "collectives/collectives.h"

enum { TRAY_FLOATS = 1 << 15 };
static const double SPIN_SECONDS = 50e-6;
static const struct timespec NAP = {.tv_nsec = 50000000};  // between looks at `aborting`

typedef struct {
  pid_t maker;
  int file;
  double made_at;  // tells the file from another with these two numbers
} address;

typedef struct {
  address self;
  _Alignas(64) atomic_uint arrivals;
  _Alignas(64) float trays[][2][TRAY_FLOATS];
} room;

typedef struct {
  collectives base;
  int file;
  room *room;
  unsigned turn;
} shared_memory_rank;

static size_t room_bytes(int ranks) {
  return sizeof(room) + ranks * sizeof(float[2][TRAY_FLOATS]);
}

static status make_ticket(ticket *out) {
  address made = {getpid(), memfd_create("sheaf ranks", MFD_CLOEXEC), clock_seconds()};
  if (made.file < 0 || write(made.file, &made, sizeof made) < 0) {
    return failure_from_errno("making shared memory");
  }
  *out = (ticket){0};
  memcpy(out->bytes, &made, sizeof made);
  return ok();
}

// Rank 0 made the file, and takes over that descriptor. The others open it through /proc.
static status open_room(const address *wanted, int rank, int *file) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", wanted->maker, wanted->file);
  *file = rank == 0 ? wanted->file : open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
  address found;
  if (pread(*file, &found, sizeof found, 0) == sizeof found && found.made_at == wanted->made_at) {
    return ok();
  }
  close(*file);
  return failure(STATUS_FAILED_PRECONDITION,
                 "CPU ranks share memory, so they must run on one host, as one user");
}

static status join(const ticket *group, int rank, int ranks, collectives **out) {
  address wanted;
  memcpy(&wanted, group->bytes, sizeof wanted);
  int file;
  TRY(open_room(&wanted, rank, &file));
  room *shared = mmap(NULL, room_bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED || ftruncate(file, room_bytes(ranks)) != 0) {
    status result = failure_from_errno("mapping shared memory");
    close(file);
    return result;
  }
  shared_memory_rank *self = NEW(shared_memory_rank);
  *self = (shared_memory_rank){
      {.kind = &shared_memory_collectives, .rank = rank, .ranks = ranks}, file, shared, 0};
  *out = &self->base;
  return ok();
}

static float *tray(const shared_memory_rank *self, int rank) {
  return self->room->trays[rank][self->turn % 2];
}

// Offers a piece, and waits until every rank has. Returns false if aborted.
static bool meet(shared_memory_rank *self, const void *piece, size_t size_bytes) {
  if (self->base.aborting) return false;
  atomic_uint *arrivals = &self->room->arrivals;
  unsigned everyone = ++self->turn * self->base.ranks;
  memcpy(tray(self, self->base.rank), piece, size_bytes);
  if (++*arrivals == everyone) syscall(SYS_futex, arrivals, FUTEX_WAKE, INT_MAX);
  self->base.meetings++;
  double spin_until = clock_seconds() + SPIN_SECONDS;
  for (unsigned seen; (int)(everyone - (seen = *arrivals)) > 0;) {
    if (self->base.aborting) return false;
    if (clock_seconds() > spin_until) syscall(SYS_futex, arrivals, FUTEX_WAIT, seen, &NAP);
  }
  return true;
}

static void sum(collectives *base, float *values, size_t count, void *queue) {
  (void)queue;
  shared_memory_rank *self = (shared_memory_rank *)base;
  for (size_t done = 0; done < count; done += TRAY_FLOATS) {
    size_t length = MIN(TRAY_FLOATS, count - done);
    float *piece = values + done;
    if (!meet(self, piece, length * sizeof *piece)) return;
    memcpy(piece, tray(self, 0), length * sizeof *piece);
    for (int rank = 1; rank < base->ranks; rank++) {
      const float *other = tray(self, rank);
#pragma omp simd
      for (size_t i = 0; i < length; i++) piece[i] += other[i];
    }
  }
}

static void gather(collectives *base, void *all, size_t size_bytes, void *queue) {
  (void)queue;
  shared_memory_rank *self = (shared_memory_rank *)base;
  for (size_t done = 0; done < size_bytes; done += sizeof(float[TRAY_FLOATS])) {
    size_t length = MIN(sizeof(float[TRAY_FLOATS]), size_bytes - done);
    char *pieces = (char *)all + done;
    if (!meet(self, pieces + base->rank * size_bytes, length)) return;
    for (int rank = 0; rank < base->ranks; rank++) {
      memcpy(pieces + rank * size_bytes, tray(self, rank), length);
    }
  }
}

// A tray has a piece for each rank.
static void exchange(collectives *base, const void *from, void *to, size_t size_bytes,
                     void *queue) {
  (void)queue;
  shared_memory_rank *self = (shared_memory_rank *)base;
  char pieces[sizeof(float[TRAY_FLOATS])];
  size_t most = sizeof pieces / base->ranks;
  for (size_t done = 0; done < size_bytes; done += most) {
    size_t length = MIN(most, size_bytes - done);
    for (int rank = 0; rank < base->ranks; rank++) {
      memcpy(pieces + rank * length, (const char *)from + rank * size_bytes + done, length);
    }
    if (!meet(self, pieces, base->ranks * length)) return;
    for (int rank = 0; rank < base->ranks; rank++) {
      memcpy((char *)to + rank * size_bytes + done, (char *)tray(self, rank) + base->rank * length,
             length);
    }
  }
}

static void interrupt(collectives *base) {
  syscall(SYS_futex, &((shared_memory_rank *)base)->room->arrivals, FUTEX_WAKE, INT_MAX);
}

static void destroy(collectives *base) {
  shared_memory_rank *self = (shared_memory_rank *)base;
  munmap(self->room, room_bytes(base->ranks));
  close(self->file);
  free(self);
}

const collectives_kind shared_memory_collectives = {
    .make_ticket = make_ticket,
    .join = join,
    .sum = sum,
    .gather = gather,
    .exchange = exchange,
    .interrupt = interrupt,
    .destroy = destroy,
};
