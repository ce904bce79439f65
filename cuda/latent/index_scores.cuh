// The indexer's scores, which `latent_index.cu` chooses from.
#pragma once

#include "cuda/latent/arguments.cuh"

// For a run of the batch's rows. Rows that see no more than `top_k` tokens get no scores.
struct IndexArguments : LatentArguments {
  column_range queries, weights;
  int heads, size, top_k;
  bool interleaved;
  float *scores;  // [end_row - first_row][stride], by key
  int stride;
  int first_row, end_row;

  __device__ bool keeps_all(int row) const {
    return tokens[row].position < top_k;
  }
  __device__ float *scores_of(int row) const {
    return scores + ptrdiff_t{row - first_row} * stride;
  }
};

// `sequence_rows` is the most that one sequence has.
void plan_index_scores(Planner &planner, const IndexArguments &in, int sequence_rows);
