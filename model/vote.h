// One rank's part in sampling across ranks (ballot.h), written once for both backends.
//
// A crew of threads takes a row: a block on a GPU, one thread on the CPU. Every thread of it calls
// `vote_row`, and the backend that includes this file defines the crew_ functions. Weights are
// added as integers, so their order is moot.
#pragma once

#include <string.h>

#include "model/ballot.h"
#include "model/formulas.h"

#ifdef __CUDACC__
#define CREW static inline __device__
#else
#define CREW static inline
#endif

CREW int crew_index(void);
CREW int crew_size(void);
CREW void crew_sync(void);
CREW nominee crew_best(nominee own);  // by `better`
CREW uint64_t crew_sum(uint64_t own);
CREW void crew_add(uint64_t *shared, uint32_t amount);

// A loop whose turns the crew shares.  NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SHARE_OUT(i, count) for (int i = crew_index(); (i) < (count); (i) += crew_size())

enum { GROUP_BINS = 32, BIN_GROUPS = VOTE_BINS / GROUP_BINS };

typedef struct {
  uint64_t bins[VOTE_BINS];
  float groups[BIN_GROUPS];
} crew_memory;

typedef struct {
  const vote_op *op;
  crew_memory *shared;
  int index;
  batch_output output;
  float *logits;
  survey_ballot all;  // of every rank, once the survey is over
} voter;

CREW nominee nominate(float value, int token) {
  nominee made = {value, token};
  return made;
}

CREW nominee nobody(void) {
  return nominate(-INFINITY, INT32_MAX);
}

CREW bool beats(nominee a, nominee b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
}

CREW nominee better(nominee a, nominee b) {
  return beats(a, b) ? a : b;
}

CREW int ballot_at(const voter *row, int rank) {
  return rank * row->op->sample.rows + row->index;
}

// The rank's i-th token, by the model's own logit and by the adjusted one.
CREW nominee plain(const voter *row, int i) {
  return nominate(row->logits[i], row->op->tokens.first + i);
}

CREW nominee adjusted(const voter *row, int i) {
  nominee own = plain(row, i);
  if (!row->output.adjustments) return own;
  return nominate(adjust_logit(&row->op->sample, &row->output, own.value, own.token), own.token);
}

// Leaves the model's logits in place of the sums.
CREW void survey(const voter *row) {
  const sample_op *sample = &row->op->sample;
  nominee highest = nobody(), best = nobody();
  uint64_t faults = 0;
  SHARE_OUT(i, row->op->tokens.count) {
    row->logits[i] = finish_logit(row->logits[i], sample->logit_scale, sample->logit_cap);
    faults += !isfinite(row->logits[i]);
    highest = better(plain(row, i), highest);
    best = better(adjusted(row, i), best);
  }
  survey_ballot own = {crew_best(highest).value, crew_best(best)};
  if (crew_sum(faults)) own.highest = NAN;
  if (crew_index() == 0) row->op->surveys[ballot_at(row, row->op->rank)] = own;
}

CREW survey_ballot merge_surveys(const voter *row) {
  survey_ballot all = {-INFINITY, nobody()};
  for (int rank = 0; rank < row->op->ranks; rank++) {
    survey_ballot one = row->op->surveys[ballot_at(row, rank)];
    if (isnan(one.highest) || one.highest > all.highest) all.highest = one.highest;
    all.best = better(one.best, all.best);
  }
  return all;
}

CREW bool has_failed(const voter *row) {
  return isnan(row->all.highest) || row->all.best.value == -INFINITY;
}

CREW bool draws(const voter *row) {
  return !has_failed(row) && row->output.target == SAMPLE && row->output.sampling.temperature > 0;
}

// At most 0, so that no temperature makes it overflow upward.
CREW float score_of(const voter *row, int i) {
  float logit = adjusted(row, i).value, best = row->all.best.value;
  return logit == best ? 0 : (logit - best) / row->output.sampling.temperature;
}

CREW uint32_t depth_of(float score) {
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return bits & INT32_MAX;
}

// The first of `count` weights at which their sum reaches `wanted`, which loses those before it.
CREW int reach(const float *weights, int count, float *wanted) {
  int i = 0;
  while (i < count - 1 && weights[i] < *wanted) *wanted -= weights[i++];
  return i;
}

// Narrows a cut to the bin of all ranks' histogram in which it falls.
CREW void narrow(const voter *row, vote_cut *cut) {
  const float *weights = row->op->weights + row->index * VOTE_BINS;
  float *groups = row->shared->groups;
  SHARE_OUT(group, BIN_GROUPS) {
    float sum = 0;
    for (int i = 0; i < GROUP_BINS; i++) sum += weights[group * GROUP_BINS + i];
    groups[group] = sum;
  }
  crew_sync();
  if (cut->as_share) {
    float total = 0;
    for (int group = 0; group < BIN_GROUPS; group++) total += groups[group];
    cut->wanted *= total;
  }
  uint32_t bin = GROUP_BINS * reach(groups, BIN_GROUPS, &cut->wanted);
  bin += reach(weights + bin, GROUP_BINS, &cut->wanted);
  cut->first += bin << cut->shift;
  uint32_t bin_last = cut->first + (1U << cut->shift) - 1;
  if (bin_last < cut->last) cut->last = bin_last;
  cut->counted = cut->as_share = false;
}

// Makes the rank's histogram for one digit: of tokens for top-k, of probability for top-p.
CREW void count_digit(const voter *row, vote_cut *cut) {
  const vote_op *op = row->op;
  const sampling *rules = &row->output.sampling;
  bool weighs = op->round == VOTE_TOP_P;
  if (!draws(row) || (weighs ? rules->top_p >= 1 : rules->top_k == 0)) return;
  if (op->digit == 0) {
    cut->first = 0;
    cut->wanted = weighs ? rules->top_p : (float)rules->top_k;
    cut->as_share = weighs;
  }
  cut->counted = true;
  cut->shift = (VOTE_DIGITS - 1 - op->digit) * VOTE_DIGIT_BITS;

  uint64_t *bins = row->shared->bins;
  SHARE_OUT(bin, VOTE_BINS) bins[bin] = 0;
  crew_sync();
  SHARE_OUT(i, op->tokens.count) {
    float score = score_of(row, i);
    uint32_t depth = depth_of(score);
    if (depth < cut->first || depth > cut->last) continue;
    crew_add(&bins[(depth - cut->first) >> cut->shift],
             weighs ? (uint32_t)rintf(expf(score) * 0x1p31F) : 1);
  }
  crew_sync();
  SHARE_OUT(bin, VOTE_BINS) op->weights[row->index * VOTE_BINS + bin] = (float)bins[bin];
}

// The rank's candidate for the result, if it has one.
CREW nominee pick(const voter *row, const vote_cut *cut) {
  const batch_output *output = &row->output;
  index_range tokens = row->op->tokens;
  if (!draws(row)) {
    int token = output->target == SAMPLE ? row->all.best.token : output->target;
    bool own = token >= tokens.first && token - tokens.first < tokens.count;
    return own ? nominate(0, token) : nobody();
  }
  float least = logf(output->sampling.min_p);
  nominee best = nobody();
  SHARE_OUT(i, tokens.count) {
    float score = score_of(row, i);
    if (depth_of(score) > cut->last || score < least) continue;
    uint32_t bits = noise_bits(output->sampling.seed, output->position, tokens.first + i);
    best = better(nominate(score + gumbel_noise(bits), tokens.first + i), best);
  }
  return crew_best(best);
}

CREW void draw(const voter *row, const vote_cut *cut) {
  const vote_op *op = row->op;
  if (has_failed(row)) return;
  draw_ballot *own = &op->draws[ballot_at(row, op->rank)];
  uint64_t weight = 0;
  SHARE_OUT(i, op->tokens.count) {
    weight += (uint64_t)(expf(row->logits[i] - row->all.highest) * 0x1p39F + 0.5F);
  }
  weight = crew_sum(weight);
  nominee picked = pick(row, cut);
  if (crew_index() == 0) {
    own->pick = picked;
    own->logit = beats(picked, nobody()) ? row->logits[picked.token - op->tokens.first] : 0;
    own->weight = (float)weight * 0x1p-39F;
  }

  nominee previous = nominate(INFINITY, 0);
  for (int place = 0; place < row->output.top_count; place++) {
    nominee next = nobody();
    SHARE_OUT(i, op->tokens.count) {
      if (beats(previous, plain(row, i))) next = better(plain(row, i), next);
    }
    previous = crew_best(next);
    if (crew_index() == 0) own->likeliest[place] = previous;
  }
}

CREW void merge_likeliest(const voter *row, float log_total, step_output *top) {
  nominee previous = nominate(INFINITY, 0);
  for (int place = 0; place < row->output.top_count; place++) {
    nominee next = nobody();
    for (int rank = 0; rank < row->op->ranks; rank++) {
      const nominee *listed = row->op->draws[ballot_at(row, rank)].likeliest;
      int i = 0;
      while (!beats(previous, listed[i]) && i < place) i++;
      next = better(listed[i], next);
    }
    previous = next;
    top[place].token = next.token;
    top[place].logprob = next.value - log_total;
  }
}

// By one thread.
CREW void decide(const voter *row) {
  const vote_op *op = row->op;
  step_output *results = op->sample.results + row->output.result;
  step_output result = {TOKEN_FAILED, NAN};
  if (!has_failed(row)) {
    const draw_ballot *winner = &op->draws[ballot_at(row, 0)];
    float weight = 0;
    for (int rank = 0; rank < op->ranks; rank++) {
      const draw_ballot *one = &op->draws[ballot_at(row, rank)];
      weight += one->weight;
      if (beats(one->pick, winner->pick)) winner = one;
    }
    float log_total = row->all.highest + logf(weight);
    result.token = winner->pick.token;
    result.logprob = winner->logit - log_total;
    merge_likeliest(row, log_total, results + 1);
  }
  results[0] = result;
  if (row->output.target == SAMPLE) keep_sample(&op->sample, &row->output, result.token);
}

CREW void vote_row(const vote_op *op, int index, crew_memory *shared) {
  float *logits = op->sample.sums + (size_t)index * op->tokens.count;
  voter row = {op, shared, index, op->sample.outputs[index], logits, {0, nobody()}};
  vote_cut cut = {0, depth_of(-INFINITY) - 1, 0, false, false, 0};
  if (op->round == VOTE_SURVEY) {
    survey(&row);
  } else {
    row.all = merge_surveys(&row);
    cut = op->cuts[index];
  }
  if (cut.counted) narrow(&row, &cut);
  if (op->round == VOTE_TOP_K || op->round == VOTE_TOP_P) count_digit(&row, &cut);
  if (op->round == VOTE_DRAW) draw(&row, &cut);
  crew_sync();  // Every thread has read the cut.
  if (crew_index() > 0) return;
  op->cuts[index] = cut;
  if (op->round == VOTE_DECIDE) decide(&row);
}
