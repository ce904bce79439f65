#include "model/parallel/rank_comm.h"

// A GPU's steps of up to this many rows are short, and a pulse would slow them.
enum { SHORT_STEP_ROWS = 64 };

status rank_comm_allocate(rank_comm *self, const model_description *model, int rows) {
  backend *device = self->device;
  sharded_sample_op *sharded = &self->sharded;
  sharded->tokens = (index_range){model->first_token, model->head->rows};
  sharded->rank = self->peers->rank;
  sharded->ranks = self->peers->ranks;
  size_t entries = (size_t)rows * sharded->ranks;
  TRY(device->allocate(device, entries * sizeof(shard_maxima), (void **)&sharded->maxima));
  TRY(device->allocate(device, entries * sizeof(shard_draw), (void **)&sharded->draws));
  TRY(device->allocate(device, rows * sizeof(float[RADIX_BINS]), (void **)&sharded->weights));
  TRY(device->allocate(device, rows * sizeof(filter_cut), (void **)&sharded->cuts));
  TRY(device->allocate_host(device, 1, (void **)&self->pulse));
  *self->pulse = 0;
  return ok();
}

static void sum(const rank_comm *self, float *values, size_t count) {
  self->peers->kind->sum(self->peers, values, count, self->device->queue);
}

static void gather(const rank_comm *self, void *all, size_t size_bytes) {
  self->peers->kind->gather(self->peers, all, size_bytes, self->device->queue);
}

void rank_comm_all_reduce(rank_comm *self, float *sums, int rows, int width) {
  backend *device = self->device;
  if (rows > SHORT_STEP_ROWS) {
    device->fill(device, (void *)self->pulse, ++self->queued_pulse, 1);
  }
  sum(self, sums, (size_t)rows * width);
}

static void run_round(rank_comm *self, sharded_round round, int digit) {
  self->sharded.round = round;
  self->sharded.digit = digit;
  self->device->sharded_sample(self->device, &self->sharded);
}

static void find_cut(rank_comm *self, sharded_round filter) {
  for (int digit = 0; digit < RADIX_DIGITS; digit++) {
    run_round(self, filter, digit);
    sum(self, self->sharded.weights, (size_t)self->sharded.sample.rows * RADIX_BINS);
  }
}

void rank_comm_sample(rank_comm *self, const sample_op *op, int filters) {
  self->sharded.sample = *op;
  run_round(self, ROUND_MAXIMA, 0);
  gather(self, self->sharded.maxima, op->rows * sizeof(shard_maxima));
  if (filters & FILTER_TOP_K) find_cut(self, ROUND_TOP_K);
  if (filters & FILTER_TOP_P) find_cut(self, ROUND_TOP_P);
  run_round(self, ROUND_DRAW, 0);
  gather(self, self->sharded.draws, op->rows * sizeof(shard_draw));
  run_round(self, ROUND_DECIDE, 0);
}
