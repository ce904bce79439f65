#include "model/exchange.h"

// A GPU's steps of up to this many rows are short, and a pulse would slow them.
enum { SHORT_STEP_ROWS = 64 };

status exchange_allocate(exchange *self, const model_description *model, int rows) {
  backend *device = self->device;
  vote_op *vote = &self->vote;
  vote->tokens = (index_range){model->first_token, model->head->rows};
  vote->rank = self->peers->rank;
  vote->ranks = self->peers->ranks;
  size_t ballots = (size_t)rows * vote->ranks;
  TRY(device->allocate(device, ballots * sizeof(survey_ballot), (void **)&vote->surveys));
  TRY(device->allocate(device, ballots * sizeof(draw_ballot), (void **)&vote->draws));
  TRY(device->allocate(device, rows * sizeof(float[VOTE_BINS]), (void **)&vote->weights));
  TRY(device->allocate(device, rows * sizeof(vote_cut), (void **)&vote->cuts));
  TRY(device->allocate_host(device, 1, (void **)&self->pulse));
  *self->pulse = 0;
  return ok();
}

static void sum(const exchange *self, float *values, size_t count) {
  self->peers->kind->sum(self->peers, values, count, self->device->queue);
}

static void gather(const exchange *self, void *all, size_t size_bytes) {
  self->peers->kind->gather(self->peers, all, size_bytes, self->device->queue);
}

void exchange_sums(exchange *self, float *sums, int rows, int width) {
  backend *device = self->device;
  if (rows > SHORT_STEP_ROWS) {
    device->fill(device, (void *)self->pulse, ++self->queued_pulse, 1);
  }
  sum(self, sums, (size_t)rows * width);
}

static void run_round(exchange *self, vote_round round, int digit) {
  self->vote.round = round;
  self->vote.digit = digit;
  self->device->vote(self->device, &self->vote);
}

static void find_cut(exchange *self, vote_round filter) {
  for (int digit = 0; digit < VOTE_DIGITS; digit++) {
    run_round(self, filter, digit);
    sum(self, self->vote.weights, (size_t)self->vote.sample.rows * VOTE_BINS);
  }
}

void exchange_sample(exchange *self, const sample_op *op, int filters) {
  self->vote.sample = *op;
  run_round(self, VOTE_SURVEY, 0);
  gather(self, self->vote.surveys, op->rows * sizeof(survey_ballot));
  if (filters & FILTER_TOP_K) find_cut(self, VOTE_TOP_K);
  if (filters & FILTER_TOP_P) find_cut(self, VOTE_TOP_P);
  run_round(self, VOTE_DRAW, 0);
  gather(self, self->vote.draws, op->rows * sizeof(draw_ballot));
  run_round(self, VOTE_DECIDE, 0);
}
