#include "model/ops/ops.h"

#include "collectives/collectives.h"

void queue_all_reduce(const all_reduce_op *op, void *queue) {
  op->peers->kind->sum(op->peers, op->values, op->count, queue);
}

void queue_all_gather(const all_gather_op *op, void *queue) {
  op->peers->kind->gather(op->peers, op->all, op->size_bytes, queue);
}

void queue_all_to_all(const all_to_all_op *op, void *queue) {
  op->peers->kind->exchange(op->peers, op->from, op->to, op->size_bytes, queue);
}

void queue_operand_sum(const all_reduce_op *op, operand *values, void *queue) {
  op->peers->kind->sum_bf16(op->peers, (uint16_t *)values, op->count, queue);
}
