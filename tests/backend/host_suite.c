// Pages that go to host memory and come back, compared byte for byte.
#include "base/numbers.h"
#include "model/run/host_copier.h"
#include "model/state/host_plan.h"
#include "tests/backend/run_op.h"
#include "tests/backend/suites.h"
#include "tests/support/check.h"

// With these, units straddle blocks, and blocks straddle the pieces in which memory is pinned.
static const struct {
  int pool;
  size_t unit_bytes;
} STATES[] = {{0, 65536}, {1, 262144}, {NO_POOL, 4096}, {0, 36864}, {1, 128}, {1, 200000}, {0, 64}};

enum { STATE_COUNT = COUNT_OF(STATES), POOLS = 2, PAGES = 72 };

static backend_factory *create_backend;

typedef struct {
  backend *device;
  runner_capacity capacity;
  placed_state states[STATE_COUNT];
  uint64_t *contents[STATE_COUNT];
  host_copier *copier;
  int32_t *blocks;  // in a random order
  copy_marks queued;
} rig;

static void rig_init(rig *self) {
  *self = (rig){create_backend(), .capacity = {.pool_count = POOLS}};
  backend *device = self->device;
  uint64_t seed = 1;
  size_t total_bytes = 0;
  for (int i = 0; i < STATE_COUNT; i++) {
    placed_state *state = &self->states[i];
    *state = (placed_state){.pool = STATES[i].pool, .unit_bytes = STATES[i].unit_bytes};
    if (state->pool == NO_POOL) continue;
    size_t size_bytes = PAGES * state->unit_bytes;
    self->capacity.pools[state->pool].page_bytes += state->unit_bytes;
    self->contents[i] = allocate(size_bytes, 1);
    for (size_t at = 0; at < size_bytes / 8; at++) self->contents[i][at] = random_bits(&seed);
    assert_ok(device->allocate(device, size_bytes, &state->memory));
    device->upload(device, state->memory, self->contents[i], size_bytes);
    total_bytes += size_bytes;
  }
  finish_queued(device);
  host_layout *layout = &self->capacity.host;
  *layout = host_plan(&self->capacity, total_bytes + total_bytes / 12);
  assert_true(layout->block_count >= PAGES * (layout->page_blocks[0] + layout->page_blocks[1]));
  self->blocks = NEW_ARRAY(int32_t, layout->block_count);
  for (int i = 0; i < layout->block_count; i++) {
    int other = random_below(&seed, i + 1);
    self->blocks[i] = self->blocks[other];
    self->blocks[other] = i;
  }
  assert_ok(
      host_copier_create(device, self->states, STATE_COUNT, layout->size_bytes, &self->copier));
}

static void rig_deinit(rig *self) {
  host_copier_destroy(self->copier);
  self->device->destroy(self->device);
  for (int i = 0; i < STATE_COUNT; i++) free(self->contents[i]);
  free(self->blocks);
}

// Copies the host's pages from `first` to `end`. Host page p pairs with device page p + `shift`.
static void queue_batch(rig *self, copy_direction direction, int first, int end, int shift) {
  const host_layout *layout = &self->capacity.host;
  ARRAY(int32_t) words = {0};
  const int32_t *blocks = self->blocks + first * (layout->page_blocks[0] + layout->page_blocks[1]);
  for (int page = first; page < end; page++) {
    for (int pool = 0; pool < POOLS; blocks += layout->page_blocks[pool++]) {
      ARRAY_PUSH(&words, pool);
      ARRAY_PUSH(&words, (page + shift) % PAGES);
      ARRAY_APPEND(&words, blocks, layout->page_blocks[pool]);
    }
  }
  copy_batch copies = {direction, self->queued, (int)words.count, words.items};
  host_copier_queue(self->copier, &copies, layout, host_block_bytes(&self->capacity, layout));
  self->queued.batches[direction]++;
  free(words.items);
}

// The loads overwrite the pages that are being saved, so only their marks keep them right.
TEST(a_page_comes_back_with_the_bits_that_left) {
  enum { SHIFT = 29 };
  rig test;
  rig_init(&test);
  queue_batch(&test, TO_HOST, 0, 5, 0);
  queue_batch(&test, TO_HOST, 5, PAGES, 0);
  queue_batch(&test, TO_DEVICE, 0, PAGES - 1, SHIFT);
  queue_batch(&test, TO_DEVICE, PAGES - 1, PAGES, SHIFT);
  host_copier_await(test.copier, test.queued);
  assert_ok(host_copier_health(test.copier));
  for (int i = 0; i < STATE_COUNT; i++) {
    if (STATES[i].pool == NO_POOL) continue;
    size_t unit_bytes = STATES[i].unit_bytes;
    uint8_t *now = allocate(PAGES, unit_bytes);
    test.device->download(test.device, now, test.states[i].memory, PAGES * unit_bytes);
    finish_queued(test.device);
    for (int page = 0; page < PAGES; page++) {
      const uint8_t *before = (uint8_t *)test.contents[i] + page * unit_bytes;
      assert_int_equal(memcmp(now + (page + SHIFT) % PAGES * unit_bytes, before, unit_bytes), 0);
    }
    free(now);
  }
  rig_deinit(&test);
}

int run_host_suite(backend_factory *create) {
  create_backend = create;
  const struct CMUnitTest host_tests[] = {
      cmocka_unit_test(a_page_comes_back_with_the_bits_that_left),
  };
  return cmocka_run_group_tests(host_tests, NULL, NULL);
}
