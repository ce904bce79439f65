// The gated delta net, and Mamba-2 as a simpler case of it, as plain data and as formulas.
//
// Each value head has a state S [key_size][value_size], and reads the queries and keys of one key
// head. With the projections of a token:
//
//  1. q, k and v each pass a causal convolution over CONVOLUTION_TAPS tokens, and silu.
//  2. q and k get length 1, and q is then divided by sqrt(key_size).
//  3. S = e^g S;  u = beta (v - S'k);  S += k u';  o = S'q, with g from a and beta from b.
//  4. The result is N(o) * silu(z).
//
// Mamba-2 calls q, k and v its C, B and x, and a key head a group. Both b and a are its dt. It has
// no step 2; its u is softplus(b + decay_bias) v, and its o gains skip * v. Its result is
// N(o * silu(z)), with the norm over all value heads of a key head.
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
enum { DELTA_RECORD_TOKENS = +DELTA_HISTORY + DECODE_ROW_LIMIT };

#define DELTA_LENGTH_EPSILON 1e-6F

typedef struct {
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  vector *convolution;  // [value_heads][CONVOLUTION_TAPS, oldest first, and the bias][channels]
  vector *decay_rate;   // [value_heads]: g = decay_rate * softplus(a + decay_bias)
  vector *decay_bias;
  vector *norm;  // [value_heads][value_size]
  vector *skip;  // NULL, or [value_heads]
  bool mamba;

  // The order of the output, as GGUF has it: the first value head of every key head, then the
  // second of every key head, and so on. Otherwise value heads keep their order.
  bool tiled_output;
} delta_net_spec;

// A token's projections are grouped by key head, so that ranks can take ranges of them:
//
//     for each key head: q, k, its v's | each value head's z
typedef struct {
  int query, value, gate;  // one value head's first columns; its key follows its query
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
//     the projections of the DELTA_HISTORY tokens before S, and of those after | its position | S
//
// A token's projections are its channels, b, a and two spare floats. The position is an int32_t.
typedef struct {
  int channels;  // q, k and v, which is padded with zeros to the size of k
  int token_floats;
  int position_at;
  int state_at;
  int state_floats;
  int pieces;
} delta_record;

FORMULA delta_record delta_record_of(int key_size, int value_size) {
  delta_record at;
  at.channels = 2 * key_size + (value_size > key_size ? value_size : key_size);
  at.token_floats = at.channels + 4;
  at.position_at = DELTA_RECORD_TOKENS * at.token_floats;
  at.state_at = (at.position_at / PIECE_FLOATS + 1) * PIECE_FLOATS;
  at.state_floats = key_size * value_size;
  at.pieces = (at.state_at + at.state_floats - 1) / PIECE_FLOATS + 1;
  return at;
}

FORMULA float softplus(float x) {
  return x > 20 ? x : log1pf(expf(x));
}
