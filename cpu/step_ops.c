// The operations that need no kernel: the start and the end of a step, collectives and copies.
#include <string.h>

#include "cpu/operations.h"
#include "model/step/cursor.h"

void cpu_prepare(backend *device, const prepare_op *op) {
  (void)device;
  for (int i = 0; i < op->batch->sequence_count; i++) prepare_sequence(op->batch, op->cursors, i);
}

void cpu_commit(backend *device, const commit_op *op) {
  (void)device;
  for (int i = 0; i < op->batch->sequence_count; i++) commit_sequence(op, op->batch, i);
}

void cpu_all_reduce(backend *device, const all_reduce_op *op) {
  queue_all_reduce(op, device->queue);
}

void cpu_all_gather(backend *device, const all_gather_op *op) {
  queue_all_gather(op, device->queue);
}

void cpu_all_to_all(backend *device, const all_to_all_op *op) {
  queue_all_to_all(op, device->queue);
}

void cpu_fill(backend *device, const fill_op *op) {
  device->fill(device, op->to, op->byte, op->size_bytes);
}

void cpu_copy(backend *device, const copy_op *op) {
  (void)device;
  memcpy(op->to, op->from, op->size_bytes);
}
