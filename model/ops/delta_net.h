// The gated delta net, as plain data and as formulas.
//
// Each value head has a state S [key_size][value_size], and reads the queries and keys of one key
// head. With the projections of a token:
//
//  1. q, k and v each pass a causal convolution over CONVOLUTION_TAPS tokens, and silu.
//  2. q and k get length 1, and q is then divided by sqrt(key_size).
//  3. S = e^g S;  u = beta (v - S'k);  S += k u';  o = S'q, with g from a and beta from b.
//  4. The result is N(o) * silu(z).
//
// Up to DECODE_ROW_LIMIT rows of a sequence may be rejected drafts, or be run again. So a step with
// no more than that leaves S before its first row, and stores the rows' projections. The next step
// first applies those that lie before its own first row. A longer step applies all its rows.
#pragma once

#include <math.h>

#include "model/state/recurrent.h"
#include "model/step/step.h"
#include "model/weights/weights.h"

enum { CONVOLUTION_TAPS = 4, DELTA_HISTORY = CONVOLUTION_TAPS - 1 };
enum { DELTA_RECORD_TOKENS = (int)DELTA_HISTORY + DECODE_ROW_LIMIT };

#define DELTA_LENGTH_EPSILON 1e-6F

typedef struct {
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  vector *convolution;  // [value_heads][CONVOLUTION_TAPS, oldest first][q, k, v]
  vector *decay_rate;   // [value_heads]: g = decay_rate * softplus(a + decay_bias)
  vector *decay_bias;
  vector *norm;  // [value_size]

  // The results of each key head's first value head come first, then those of its second, and so
  // on. Otherwise value heads keep their order.
  bool tiled_output;
} delta_net_spec;

// A token's projections are grouped by key head, so that ranks can take ranges of them:
//
//     for each key head: q, k, its v's | each value head's z
typedef struct {
  int query, value, gate;  // where one value head's start; its key follows its query
  int output;              // in a row of results
} delta_columns;

FORMULA int delta_group(const delta_net_spec *spec) {
  return spec->value_heads / spec->key_heads;
}

FORMULA int delta_key_head_width(const delta_net_spec *spec) {
  return 2 * spec->key_size + delta_group(spec) * spec->value_size;
}

FORMULA int delta_input_width(const delta_net_spec *spec) {
  return spec->key_heads * delta_key_head_width(spec) + spec->value_heads * spec->value_size;
}

FORMULA delta_columns delta_columns_of(const delta_net_spec *spec, int head) {
  int group = delta_group(spec), key_head = head / group, member = head % group;
  int gates = spec->key_heads * delta_key_head_width(spec);
  delta_columns at;
  at.query = key_head * delta_key_head_width(spec);
  at.value = at.query + 2 * spec->key_size + member * spec->value_size;
  at.gate = gates + head * spec->value_size;
  at.output = (spec->tiled_output ? member * spec->key_heads + key_head : head) * spec->value_size;
  return at;
}

// What a sequence keeps for one value head, in floats from the start of a piece:
//
//     S | the projections of the DELTA_HISTORY tokens before it, and of those after | its position
//
// A token's projections are q, k, v, b, a and two spare floats. The position is an int32_t.
typedef struct {
  int channels;  // of q, k and v
  int token_floats;
  int tokens_at;
  int position_at;
  int pieces;
} delta_record;

FORMULA delta_record delta_record_of(int key_size, int value_size) {
  delta_record at;
  at.channels = 2 * key_size + value_size;
  at.token_floats = at.channels + 4;
  at.tokens_at = key_size * value_size;
  at.position_at = at.tokens_at + DELTA_RECORD_TOKENS * at.token_floats;
  at.pieces = at.position_at / PIECE_FLOATS + 1;
  return at;
}

// g
FORMULA float delta_log_decay(float a, float rate, float bias) {
  float x = a + bias;
  return rate * (x > 20 ? x : log1pf(expf(x)));
}
