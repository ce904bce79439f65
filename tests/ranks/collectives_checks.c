#include <pthread.h>
#include <unistd.h>

#include "base/memory.h"
#include "tests/backend/run_op.h"
#include "tests/ranks/checks.h"
#include "tests/support/check.h"

static float value_at(size_t i, int rank, int round) {
  return (float)((i * 7 + round) % 1000) * (float)(rank + 1);
}

// The second round replays the first, on other values.
static void check_size(backend *device, collectives *peers, size_t count, int variant) {
  size_t size_bytes = count * sizeof(float), gathered_count = peers->ranks * count;
  float *host = NEW_ARRAY(float, gathered_count);
  float *sums = copy_in(device, host, size_bytes);
  float *gathered = copy_in(device, host, peers->ranks * size_bytes);
  const any_op ops[] = {op_all_reduce((all_reduce_op){peers, sums, .count = count}),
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
    for (size_t i = 0; i < gathered_count; i++) {
      assert_true(host[i] == value_at(i % count, i / count, round));
    }
  }
  free(host);
}

// Byte i of the part that one rank sends to another.
static uint8_t byte_at(size_t i, int from, int to) {
  return (uint8_t)(i % 251 + 16 * from + to);
}

static void check_exchange(backend *device, collectives *peers, size_t part_bytes) {
  size_t size_bytes = part_bytes * peers->ranks;
  uint8_t *host = NEW_ARRAY(uint8_t, size_bytes);
  void *to = copy_in(device, host, size_bytes);
  for (size_t i = 0; i < size_bytes; i++)
    host[i] = byte_at(i % part_bytes, peers->rank, i / part_bytes);
  any_op op =
      op_all_to_all((all_to_all_op){peers, copy_in(device, host, size_bytes), to, part_bytes});
  device->run(device, &op, 1, part_bytes);
  copy_out(device, host, to, size_bytes);
  for (size_t i = 0; i < size_bytes; i++) {
    assert_int_equal(host[i], byte_at(i % part_bytes, i / part_bytes, peers->rank));
  }
  free(host);
}

// These numbers and their sums are exact in 16 bits too.
static void check_operand_sums(backend *device, collectives *peers) {
  float host[5000];
  for (size_t i = 0; i < COUNT_OF(host); i++) host[i] = (float)(i % 7 * (peers->rank + 1));
  float *sums = copy_in(device, host, sizeof host);
  any_op op = op_all_reduce((all_reduce_op){peers, sums, COUNT_OF(host), .as_operands = true});
  run_op(device, op);
  copy_out(device, host, sums, sizeof host);
  int triangle = peers->ranks * (peers->ranks + 1) / 2;
  for (size_t i = 0; i < COUNT_OF(host); i++) assert_true(host[i] == (float)(i % 7 * triangle));
}

void check_collectives(const rank_rig *rig) {
  backend *device = rig->create_backend();
  const size_t counts[] = {1, 2816, 1 << 15, 100003};
  for (size_t i = 0; i < COUNT_OF(counts); i++) check_size(device, rig->peers, counts[i], i);
  check_exchange(device, rig->peers, 1040);
  check_exchange(device, rig->peers, 200016);
  check_operand_sums(device, rig->peers);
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
