#include "model/ops/ops.h"

#include "collectives/collectives.h"

void queue_all_reduce(const all_reduce_op *op, void *queue) {
  op->peers->kind->sum(op->peers, op->values, op->count, queue);
}

void queue_all_gather(const all_gather_op *op, void *queue) {
  op->peers->kind->gather(op->peers, op->all, op->size_bytes, queue);
}
