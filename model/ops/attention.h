// Attention and its rotary embedding (RoPE), as plain data.
#pragma once

#include <math.h>

#include "model/ops/formula.h"
#include "model/step/batch.h"
#include "model/weights/weights.h"

// Multimodal RoPE (M-RoPE): bit i says that pair i rotates by a token's row, or column, in its
// image.
typedef struct {
  uint64_t by_row;
  uint64_t by_column;
} rope_axes;

enum { AXIS_PAIR_LIMIT = 64 };

// The position that a pair rotates by.
FORMULA int rope_position(rope_axes axes, const batch_token *token, int position, int pair) {
  if (!(axes.by_row | axes.by_column)) return position;
  uint64_t bit = pair < AXIS_PAIR_LIMIT ? (uint64_t)1 << pair : 0;
  return position + token->rope_shift + (axes.by_row & bit ? token->grid_row : 0) +
         (axes.by_column & bit ? token->grid_column : 0);
}

// The first `size` elements of each query and key rotate in pairs, i with i + size / 2 (NeoX
// style), by an angle of position * frequencies[i].
typedef struct {
  int size;             // 0: no RoPE
  vector *frequencies;  // [size / 2]
  float scale;          // multiplies the cosine and the sine

  // Queries grow with their position, by 1 + growth * ln(1 + floor(position / growth_period)).
  float growth;
  int growth_period;

  rope_axes axes;
} rope_spec;

FORMULA float query_growth(float growth, int period, int position) {
  if (growth == 0) return 1;
  int periods = position / period;
  return 1 + growth * logf((float)(1 + periods));
}

typedef struct {
  int heads;
  int kv_heads;
  int head_size;
  int window;           // keys that a query sees, its own included; 0: all
  float scale;          // of the scores
  bool value_from_key;  // the value is the key's projection, before its norm and rotation
  bool value_norm;      // v = rms(v)
  vector *query_norm;   // NULL, or [head_size], before the rotation
  vector *key_norm;
  rope_spec rope;
  vector *sinks;  // NULL, or [heads]: attention sinks, an extra score in each softmax

  // It has only queries, and reads the keys and values that another block has stored.
  bool shares_kv;

  // Within a block of drafts, each row sees the keys that the last row sees.
  bool sees_block;

  // An image's token also sees the later ones (`keys_ahead`), in a batch with `sees_ahead`.
  bool bidirectional;
} attention_spec;

// A norm over all of a token's queries, and another over all of its keys, in place of each head's.
enum { QK_PARTS = 2 };
typedef struct {
  vector *weights[QK_PARTS];  // NULL, or as long as this rank's queries, and as its keys

  // The weight of each square in the mean over all ranks: 1 / the unsharded length, or 0 where
  // another rank counts the same keys.
  float shares[QK_PARTS];
} qk_norm_spec;

// The width of a token's qkv: its query heads, then any key heads and value heads.
static inline int attention_input_width(const attention_spec *spec) {
  int per_kv_head = spec->shares_kv ? 0 : spec->value_from_key ? 1 : 2;
  return (spec->heads + per_kv_head * spec->kv_heads) * spec->head_size;
}
