#include "model/run/host_copier.h"

#include <assert.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/queue.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/metrics.h"
#include "base/numbers.h"

GAUGE(host_kv_allocated_bytes, "Host memory that this rank has taken for KV pages.");

// Pinning blocks the CUDA driver for all other threads, so it is done in small chunks.
static const size_t CHUNK_BYTES = 32 << 20;
enum { HUGE_PAGE_BYTES = 2 << 20, SMALL_PAGE_BYTES = 4 << 10 };

// While idle, the saving thread pins spare memory: as much again as is in use, up to this. So a
// long session that evicts many pages does not wait for pinning.
static const size_t MOST_HEADROOM_BYTES = (size_t)4 << 30;

// Other processes may have host tiers too. This one stops growing once the machine's available
// memory has fallen to an eighth of what it was at the start.
enum { RESERVE_DIVISOR = 8 };

typedef struct queued_batch {
  copy_batch copies;
  host_layout layout;
  size_t block_bytes;
  STAILQ_ENTRY(queued_batch) link;
} queued_batch;

typedef struct {
  host_copier *owner;
  copy_direction direction;
  pthread_t thread;
  STAILQ_HEAD(, queued_batch) batches;  // under the lock
  ARRAY(copy_op) pieces;
} copy_queue;

struct host_copier {
  backend *device;
  const placed_state *states;
  int state_count;
  uint8_t *mapping, *memory;
  size_t size_bytes, reserve_bytes;
  copy_queue queues[DIRECTION_COUNT];

  // Only the thread that saves pages touches these. Each counts from the start of `memory`.
  size_t used_bytes, taken_bytes, pinned_bytes;

  pthread_mutex_t lock;
  pthread_cond_t changed;
  copy_progress progress;
  status health;
  bool stopping;
  copy_listener *listener;
  void *listener_context;
};

// ---- Memory

// Memory that the driver won't pin still works, but slowly.
static void take_chunk(host_copier *self) {
  uint8_t *chunk = self->memory + self->taken_bytes;
  size_t size_bytes = MIN(CHUNK_BYTES, self->size_bytes - self->taken_bytes);
  if (self->device->pin && self->pinned_bytes == self->taken_bytes) {
    // Fault the pages in first: zeroing them takes longest, and need not block the driver.
    for (size_t at = 0; at < size_bytes; at += SMALL_PAGE_BYTES) chunk[at] = 0;
    status result = self->device->pin(self->device, chunk, size_bytes);
    if (result.code == STATUS_OK) {
      self->pinned_bytes += size_bytes;
    } else {
      log_warning("the host tier is not pinned past %.3g GB, and is slower there: %s",
                  1e-9 * self->pinned_bytes, result.message);
    }
  }
  self->taken_bytes += size_bytes;
  metric_set(&host_kv_allocated_bytes, self->taken_bytes);
  if (machine_available_bytes() >= self->reserve_bytes) return;
  pthread_mutex_lock(&self->lock);
  if (!self->progress.lacks_memory) {
    log_warning("memory is running out, so the host tier stays at about %.3g GB",
                1e-9 * self->taken_bytes);
  }
  self->progress.lacks_memory = true;
  pthread_mutex_unlock(&self->lock);
}

// Under the lock.
static bool wants_headroom(const host_copier *self) {
  size_t wanted_bytes = self->used_bytes + MIN(self->used_bytes, MOST_HEADROOM_BYTES);
  return self->device->pin && !self->progress.lacks_memory &&
         self->taken_bytes < MIN(wanted_bytes, self->size_bytes);
}

// ---- A batch

// Lists the copies for one page, split where a block or a pinned chunk ends. Returns the highest
// offset in the host memory that they reach.
static size_t list_page(copy_queue *queue, size_t block_bytes, int pool, int page,
                        const int32_t *blocks) {
  const host_copier *self = queue->owner;
  size_t done_bytes = 0, reach_bytes = 0;
  for (const placed_state *state = self->states; state < self->states + self->state_count;
       state++) {
    if (state->pool != pool) continue;
    uint8_t *unit = unit_of(state, page);
    for (size_t left_bytes = state->unit_bytes; left_bytes;) {
      size_t within = done_bytes % block_bytes;
      size_t at = blocks[done_bytes / block_bytes] * block_bytes + within;
      size_t size_bytes =
          MIN(left_bytes, MIN(block_bytes - within, CHUNK_BYTES - at % CHUNK_BYTES));
      uint8_t *host = self->memory + at;
      ARRAY_PUSH(&queue->pieces, queue->direction == TO_HOST ? (copy_op){host, unit, size_bytes}
                                                             : (copy_op){unit, host, size_bytes});
      reach_bytes = MAX(reach_bytes, at + size_bytes);
      unit += size_bytes, done_bytes += size_bytes, left_bytes -= size_bytes;
    }
  }
  return reach_bytes;
}

static status run_batch(copy_queue *queue, const queued_batch *next) {
  host_copier *self = queue->owner;
  const int32_t *words = next->copies.words, *end = words + next->copies.word_count;
  size_t reach_bytes = 0;
  queue->pieces.count = 0;
  for (; words < end; words += 2 + next->layout.page_blocks[words[0]]) {
    size_t own_bytes = list_page(queue, next->block_bytes, words[0], words[1], words + 2);
    reach_bytes = MAX(reach_bytes, own_bytes);
  }
  assert(reach_bytes <= self->size_bytes);
  if (queue->direction == TO_HOST) {
    self->used_bytes = MAX(self->used_bytes, reach_bytes);
    while (self->taken_bytes < self->used_bytes) take_chunk(self);
  }
  return self->device->copy_aside(self->device, queue->direction, queue->pieces.items,
                                  (int)queue->pieces.count);
}

static void drop_first(copy_queue *queue) {
  queued_batch *first = STAILQ_FIRST(&queue->batches);
  STAILQ_REMOVE_HEAD(&queue->batches, link);
  free((void *)first->copies.words);
  free(first);
}

static void *serve_queue(void *context) {
  copy_queue *queue = context;
  host_copier *self = queue->owner;
  pthread_setname_np(pthread_self(), queue->direction == TO_HOST ? "save pages" : "load pages");
  pthread_mutex_lock(&self->lock);
  while (!self->stopping) {
    const queued_batch *next = STAILQ_FIRST(&queue->batches);
    if (next && copy_marks_reached(next->copies.after, self->progress.ended)) {
      pthread_mutex_unlock(&self->lock);
      status result = run_batch(queue, next);
      pthread_mutex_lock(&self->lock);
      if (self->health.code == STATUS_OK) self->health = result;
      drop_first(queue);
      self->progress.ended.batches[queue->direction]++;
      pthread_cond_broadcast(&self->changed);
      if (self->listener) self->listener(self->listener_context);
    } else if (queue->direction == TO_HOST && wants_headroom(self)) {
      pthread_mutex_unlock(&self->lock);
      take_chunk(self);
      pthread_mutex_lock(&self->lock);
    } else {
      pthread_cond_wait(&self->changed, &self->lock);
    }
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

// ---- On the runner's thread

status host_copier_create(backend *device, const placed_state *states, int state_count,
                          size_t size_bytes, host_copier **out) {
  uint8_t *mapping = mmap(NULL, size_bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    return failure_from_errno("reserving %.3g GB for the host tier", 1e-9 * size_bytes);
  }
  madvise(mapping, size_bytes + HUGE_PAGE_BYTES, MADV_HUGEPAGE);
  madvise(mapping, size_bytes + HUGE_PAGE_BYTES, MADV_DONTDUMP);
  host_copier *self = *out = NEW(host_copier);
  *self = (host_copier){
      .device = device,
      .states = states,
      .state_count = state_count,
      .mapping = mapping,
      .memory = mapping + -(uintptr_t)mapping % HUGE_PAGE_BYTES,
      .size_bytes = size_bytes,
      .reserve_bytes = machine_available_bytes() / RESERVE_DIVISOR,
  };
  pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->changed, NULL);
  for (int i = 0; i < DIRECTION_COUNT; i++) {
    copy_queue *queue = &self->queues[i];
    *queue = (copy_queue){.owner = self, .direction = i};
    STAILQ_INIT(&queue->batches);
    pthread_create(&queue->thread, NULL, serve_queue, queue);
  }
  return ok();
}

void host_copier_destroy(host_copier *self) {
  if (!self) return;
  pthread_mutex_lock(&self->lock);
  self->stopping = true;
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->lock);
  for (copy_queue *queue = self->queues; queue < self->queues + DIRECTION_COUNT; queue++) {
    pthread_join(queue->thread, NULL);
    while (!STAILQ_EMPTY(&queue->batches)) drop_first(queue);
    free(queue->pieces.items);
  }
  for (size_t at = 0; at < self->pinned_bytes; at += CHUNK_BYTES) {
    self->device->unpin(self->device, self->memory + at);
  }
  munmap(self->mapping, self->size_bytes + HUGE_PAGE_BYTES);
  pthread_cond_destroy(&self->changed);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

void host_copier_queue(host_copier *self, const copy_batch *copies, const host_layout *layout,
                       size_t block_bytes) {
  queued_batch *added = NEW(queued_batch);
  *added = (queued_batch){.copies = *copies, .layout = *layout, .block_bytes = block_bytes};
  added->copies.words = duplicate(copies->words, copies->word_count * sizeof *copies->words);
  pthread_mutex_lock(&self->lock);
  STAILQ_INSERT_TAIL(&self->queues[copies->direction].batches, added, link);
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->lock);
}

void host_copier_await(host_copier *self, copy_marks wanted) {
  pthread_mutex_lock(&self->lock);
  while (!copy_marks_reached(wanted, self->progress.ended)) {
    pthread_cond_wait(&self->changed, &self->lock);
  }
  pthread_mutex_unlock(&self->lock);
}

copy_progress host_copier_progress(host_copier *self) {
  pthread_mutex_lock(&self->lock);
  copy_progress progress = self->progress;
  pthread_mutex_unlock(&self->lock);
  return progress;
}

status host_copier_health(host_copier *self) {
  pthread_mutex_lock(&self->lock);
  status health = self->health;
  pthread_mutex_unlock(&self->lock);
  return health;
}

void host_copier_set_listener(host_copier *self, copy_listener *listener, void *context) {
  pthread_mutex_lock(&self->lock);
  self->listener = listener;
  self->listener_context = context;
  pthread_mutex_unlock(&self->lock);
}
