// One rank's part in sampling across ranks (sharded.h), written once for both backends.
//
// A group of threads (group.h) takes a row, and every thread of it calls `sample_sharded_row`.
// Weights are added as integers, so the order of addition does not matter.
#pragma once

#include <string.h>

#include "model/sampling/formulas.h"
#include "model/sampling/group.h"
#include "model/sampling/sharded.h"

enum { GROUP_BINS = 32, BIN_GROUPS = RADIX_BINS / GROUP_BINS };

typedef struct {
  uint64_t bins[RADIX_BINS];
  float groups[BIN_GROUPS];
} group_memory;

typedef struct {
  const sharded_sample_op *op;
  group_memory *shared;
  int index;
  batch_output output;
  float *logits;
  shard_maxima all;  // over all ranks, after ROUND_MAXIMA
} sharded_row;

COOPERATIVE int shard_at(const sharded_row *row, int rank) {
  return rank * row->op->sample.rows + row->index;
}

// The rank's i-th token, by the model's own logit and by the adjusted one.
COOPERATIVE candidate plain(const sharded_row *row, int i) {
  return make_candidate(row->logits[i], row->op->tokens.first + i);
}

COOPERATIVE candidate adjusted(const sharded_row *row, int i) {
  candidate own = plain(row, i);
  if (!row->output.adjustments) return own;
  return make_candidate(adjust_logit(&row->op->sample, &row->output, own.value, own.token),
                        own.token);
}

// Leaves the model's logits in place of the sums.
COOPERATIVE void find_maxima(const sharded_row *row) {
  const sample_op *sample = &row->op->sample;
  candidate highest = no_candidate(), best = no_candidate();
  uint64_t faults = 0;
  SHARE_OUT(i, row->op->tokens.count) {
    row->logits[i] = finish_logit(row->logits[i], sample->logit_scale, sample->logit_cap);
    faults += !isfinite(row->logits[i]);
    highest = better(plain(row, i), highest);
    best = better(adjusted(row, i), best);
  }
  shard_maxima own = {group_best(highest).value, group_best(best)};
  if (group_sum(faults)) own.highest = NAN;
  if (group_index() == 0) row->op->maxima[shard_at(row, row->op->rank)] = own;
}

COOPERATIVE shard_maxima merge_maxima(const sharded_row *row) {
  shard_maxima all = {-INFINITY, no_candidate()};
  for (int rank = 0; rank < row->op->ranks; rank++) {
    shard_maxima one = row->op->maxima[shard_at(row, rank)];
    if (isnan(one.highest) || one.highest > all.highest) all.highest = one.highest;
    all.best = better(one.best, all.best);
  }
  return all;
}

COOPERATIVE bool has_failed(const sharded_row *row) {
  return isnan(row->all.highest) || row->all.best.value == -INFINITY;
}

COOPERATIVE bool draws(const sharded_row *row) {
  return !has_failed(row) && row->output.target == SAMPLE && row->output.sampling.temperature > 0;
}

COOPERATIVE float score_of(const sharded_row *row, int i) {
  return relative_score(adjusted(row, i).value, row->all.best.value,
                        row->output.sampling.temperature);
}

COOPERATIVE uint32_t depth_of(float score) {
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return bits & INT32_MAX;
}

// The index at which the running sum of the weights reaches `*wanted`. Subtracts the weights before
// that index from `*wanted`.
COOPERATIVE int reach(const float *weights, int count, float *wanted) {
  int i = 0;
  while (i < count - 1 && weights[i] < *wanted) *wanted -= weights[i++];
  return i;
}

// Narrows a cut to the bin of all ranks' histogram in which it falls.
COOPERATIVE void narrow(const sharded_row *row, filter_cut *cut) {
  const float *weights = row->op->weights + row->index * RADIX_BINS;
  float *groups = row->shared->groups;
  SHARE_OUT(group, BIN_GROUPS) {
    float sum = 0;
    for (int i = 0; i < GROUP_BINS; i++) sum += weights[group * GROUP_BINS + i];
    groups[group] = sum;
  }
  group_sync();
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
COOPERATIVE void count_digit(const sharded_row *row, filter_cut *cut) {
  const sharded_sample_op *op = row->op;
  const sampling *rules = &row->output.sampling;
  bool weighs = op->round == ROUND_TOP_P;
  if (!draws(row) || (weighs ? rules->top_p >= 1 : rules->top_k == 0)) return;
  if (op->digit == 0) {
    cut->first = 0;
    cut->wanted = weighs ? rules->top_p : (float)rules->top_k;
    cut->as_share = weighs;
  }
  cut->counted = true;
  cut->shift = (RADIX_DIGITS - 1 - op->digit) * RADIX_DIGIT_BITS;

  uint64_t *bins = row->shared->bins;
  SHARE_OUT(bin, RADIX_BINS) bins[bin] = 0;
  group_sync();
  SHARE_OUT(i, op->tokens.count) {
    float score = score_of(row, i);
    uint32_t depth = depth_of(score);
    if (depth < cut->first || depth > cut->last) continue;
    group_add(&bins[(depth - cut->first) >> cut->shift],
              weighs ? (uint32_t)rintf(expf(score) * 0x1p31F) : 1);
  }
  group_sync();
  SHARE_OUT(bin, RADIX_BINS) op->weights[row->index * RADIX_BINS + bin] = (float)bins[bin];
}

// The rank's candidate for the result, if it has one.
COOPERATIVE candidate pick(const sharded_row *row, const filter_cut *cut) {
  const batch_output *output = &row->output;
  index_range tokens = row->op->tokens;
  if (!draws(row)) {
    int token = output->target == SAMPLE ? row->all.best.token : output->target;
    bool own = token >= tokens.first && token - tokens.first < tokens.count;
    return own ? make_candidate(0, token) : no_candidate();
  }
  float least = min_p_floor(&output->sampling, row->all.best.value);
  candidate best = no_candidate();
  SHARE_OUT(i, tokens.count) {
    candidate own = adjusted(row, i);
    if (depth_of(score_of(row, i)) > cut->last || own.value < least) continue;
    best = better(make_candidate(draw_score(output, own.value, own.token), own.token), best);
  }
  return group_best(best);
}

COOPERATIVE void draw(const sharded_row *row, const filter_cut *cut) {
  const sharded_sample_op *op = row->op;
  if (has_failed(row)) return;
  shard_draw *own = &op->draws[shard_at(row, op->rank)];
  uint64_t weight = 0;
  SHARE_OUT(i, op->tokens.count) {
    weight += (uint64_t)(expf(row->logits[i] - row->all.highest) * 0x1p39F + 0.5F);
  }
  weight = group_sum(weight);
  candidate picked = pick(row, cut);
  if (group_index() == 0) {
    own->pick = picked;
    own->logit = beats(picked, no_candidate()) ? row->logits[picked.token - op->tokens.first] : 0;
    own->weight = (float)weight * 0x1p-39F;
  }

  candidate previous = make_candidate(INFINITY, 0);
  for (int place = 0; place < row->output.top_count; place++) {
    candidate next = no_candidate();
    SHARE_OUT(i, op->tokens.count) {
      if (beats(previous, plain(row, i))) next = better(plain(row, i), next);
    }
    previous = group_best(next);
    if (group_index() == 0) own->likeliest[place] = previous;
  }
}

COOPERATIVE void merge_likeliest(const sharded_row *row, float log_total, step_output *top) {
  candidate previous = make_candidate(INFINITY, 0);
  for (int place = 0; place < row->output.top_count; place++) {
    candidate next = no_candidate();
    for (int rank = 0; rank < row->op->ranks; rank++) {
      const candidate *listed = row->op->draws[shard_at(row, rank)].likeliest;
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
COOPERATIVE void decide(const sharded_row *row) {
  const sharded_sample_op *op = row->op;
  step_output *results = op->sample.results + row->output.result;
  step_output result = {TOKEN_FAILED, NAN};
  if (!has_failed(row)) {
    const shard_draw *winner = &op->draws[shard_at(row, 0)];
    float weight = 0;
    for (int rank = 0; rank < op->ranks; rank++) {
      const shard_draw *one = &op->draws[shard_at(row, rank)];
      weight += one->weight;
      if (beats(one->pick, winner->pick)) winner = one;
    }
    float log_total = row->all.highest + logf(weight);
    result.token = winner->pick.token;
    result.logprob = winner->logit - log_total;
    merge_likeliest(row, log_total, results + 1);
  }
  results[0] = result;
}

COOPERATIVE void sample_sharded_row(const sharded_sample_op *op, int index, group_memory *shared) {
  float *logits = op->sample.sums + (size_t)index * op->tokens.count;
  sharded_row row = {op, shared, index, op->sample.outputs[index], logits, {0, no_candidate()}};
  filter_cut cut = {0, depth_of(-INFINITY) - 1, 0, false, false, 0};
  if (op->round == ROUND_MAXIMA) {
    find_maxima(&row);
  } else {
    row.all = merge_maxima(&row);
    cut = op->cuts[index];
  }
  if (cut.counted) narrow(&row, &cut);
  if (op->round == ROUND_TOP_K || op->round == ROUND_TOP_P) count_digit(&row, &cut);
  if (op->round == ROUND_DRAW) draw(&row, &cut);
  group_sync();  // Every thread has read the cut.
  if (group_index() > 0) return;
  op->cuts[index] = cut;
  if (op->round == ROUND_DECIDE) decide(&row);
}
