#include "model/parallel/rank_comm.h"

// A GPU's steps of up to this many rows are short. Their all-reduces are bound by latency, not
// bandwidth, and writing the `pulse` would slow them.
enum { SHORT_STEP_ROWS = 64 };

void rank_comm_add_up(pass *p, float *values, size_t count) {
  pass_record(p, op_all_reduce((all_reduce_op){p->shared->others->peers, values, .count = count}));
}

void rank_comm_all_to_all(pass *p, const void *from, void *to, size_t size_bytes) {
  pass_record(p, op_all_to_all((all_to_all_op){p->shared->others->peers, from, to, size_bytes}));
}

void rank_comm_all_gather(pass *p, void *all, size_t size_bytes) {
  pass_record(p, op_all_gather((all_gather_op){p->shared->others->peers, all, size_bytes}));
}

void rank_comm_all_reduce(pass *p, float *sums, int rows) {
  rank_comm *self = p->shared->others;
  bool is_long = p->rows > SHORT_STEP_ROWS;
  if (is_long) pass_record(p, op_fill((fill_op){(void *)self->pulse, ++self->queued_pulse, 1}));
  pass_record(p, op_all_reduce((all_reduce_op){self->peers, sums, (size_t)rows * p->model->hidden,
                                               .as_operands = is_long}));
}

// Between two add-norms a pass takes a buffer of sums for each branch, and DFlash2 takes two.
char *rank_comm_window(const pass *p) {
  size_t most_bytes = sizeof(float) * 2 * ADD_NORM_BRANCHES * p->rows * p->model->hidden;
  bool suits =
      p->shared->others && p->rows <= SHORT_STEP_ROWS && most_bytes <= COLLECTIVES_WINDOW_BYTES;
  return suits ? p->shared->others->peers->window : NULL;
}

static void run_round(pass *p, sharded_sample_op op, sharded_round round, int digit) {
  op.round = round;
  op.digit = digit;
  pass_record(p, op_sharded_sample(op));
}

static void find_cut(pass *p, const sharded_sample_op *op, sharded_round filter) {
  for (int digit = 0; digit < RADIX_DIGITS; digit++) {
    run_round(p, *op, filter, digit);
    rank_comm_add_up(p, op->weights, (size_t)op->sample.rows * RADIX_BINS);
  }
}

void rank_comm_sample(pass *p, const sample_op *op, int filters) {
  const collectives *peers = p->shared->others->peers;
  arena *scratch = &p->shared->arenas[ARENA_SCRATCH];
  size_t rows = op->rows;
  sharded_sample_op sharded = {
      *op, {p->model->first_token, p->model->head->rows}, peers->rank, .ranks = peers->ranks};
  sharded.maxima = arena_take(scratch, rows * peers->ranks * sizeof(shard_maxima));
  sharded.draws = arena_take(scratch, rows * peers->ranks * sizeof(shard_draw));
  sharded.weights = arena_take(scratch, rows * sizeof(float[RADIX_BINS]));
  sharded.cuts = arena_take(scratch, rows * sizeof(filter_cut));

  run_round(p, sharded, ROUND_MAXIMA, 0);
  rank_comm_all_gather(p, sharded.maxima, rows * sizeof(shard_maxima));
  if (filters & FILTER_TOP_K) find_cut(p, &sharded, ROUND_TOP_K);
  if (filters & FILTER_TOP_P) find_cut(p, &sharded, ROUND_TOP_P);
  run_round(p, sharded, ROUND_DRAW, 0);
  rank_comm_all_gather(p, sharded.draws, rows * sizeof(shard_draw));
  run_round(p, sharded, ROUND_DECIDE, 0);
}
