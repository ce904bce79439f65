#include <pthread.h>
#include <unistd.h>

#include "base/memory.h"
#include "tests/ranks/checks.h"
#include "tests/support/check.h"

void *copy_in(backend *device, const void *from, size_t size_bytes) {
  void *memory;
  assert_ok(device->allocate(device, size_bytes, &memory));
  device->upload(device, memory, from, size_bytes);
  return memory;
}

void copy_out(backend *device, void *to, const void *from, size_t size_bytes) {
  device->download(device, to, from, size_bytes);
  device->record_event(device, 0);
  assert_ok(device->wait(device, 0));
}

static float value_at(size_t i, int rank, int round) {
  return (float)((i * 7 + round) % 1000) * (float)(rank + 1);
}

// The second round replays the first, on other values.
static void check_size(backend *device, collectives *peers, size_t count, int variant) {
  size_t size_bytes = count * sizeof(float);
  float *host = NEW_ARRAY(float, peers->ranks *count);
  float *sums = copy_in(device, host, size_bytes),
        *gathered = copy_in(device, host, peers->ranks * size_bytes);
  const any_op ops[] = {op_all_reduce((all_reduce_op){peers, sums, count}),
                        op_all_gather((all_gather_op){peers, gathered, size_bytes})};
  for (int round = 0; round < 2; round++) {
    for (size_t i = 0; i < count; i++) host[i] = value_at(i, peers->rank, round);
    device->upload(device, sums, host, size_bytes);
    device->upload(device, gathered + peers->rank * count, host, size_bytes);
    device->run(device, ops, COUNT_OF(ops), 1 + variant);
    copy_out(device, host, sums, size_bytes);
    int triangle = peers->ranks * (peers->ranks + 1) / 2;
    for (size_t i = 0; i < count; i++) assert_true(host[i] == value_at(i, triangle - 1, round));
    copy_out(device, host, gathered, peers->ranks * size_bytes);
    for (size_t i = 0; i < peers->ranks * count; i++) {
      assert_true(host[i] == value_at(i % count, i / count, round));
    }
  }
  free(host);
}

void check_collectives(const rank_rig *rig) {
  backend *device = rig->create_backend();
  const size_t counts[] = {1, 2816, 1 << 15, 100003};
  for (size_t i = 0; i < COUNT_OF(counts); i++) check_size(device, rig->peers, counts[i], i);
  assert_ok(collectives_health(rig->peers));
  device->destroy(device);
}

static void *abort_soon(void *peers) {
  usleep(100000);  // The check holds whether or not the sum has begun by then.
  collectives_abort(peers, failure(STATUS_UNAVAILABLE, "the first cause"));
  collectives_abort(peers, failure(STATUS_INTERNAL, "the second"));
  return NULL;
}

// Rank 0 waits for a sum that the others never join.
void check_abort(const rank_rig *rig) {
  backend *device = rig->create_backend();
  collectives *peers = rig->peers;
  float value = 1;
  float *sums = copy_in(device, &value, sizeof value);
  peers->kind->sum(peers, sums, 1, device->queue);
  copy_out(device, &value, sums, sizeof value);
  pthread_t thread;
  pthread_create(&thread, NULL, abort_soon, peers);
  for (int i = 0; i < 2 && peers->rank == 0; i++) {
    peers->kind->sum(peers, sums, 1, device->queue);
    copy_out(device, &value, sums, sizeof value);
  }
  pthread_join(thread, NULL);
  assert_status(collectives_health(peers), STATUS_UNAVAILABLE, "the first cause");
  device->destroy(device);
}
