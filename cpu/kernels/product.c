// Widens a panel's weights and multiplies by them. One input takes each weight straight from the
// register that it was widened into. More share a chunk of widened columns in the L1 cache.
#include <string.h>

#include "base/numbers.h"
#include "cpu/kernels/numbers.h"
#include "cpu/kernels/tile.h"

enum { CHUNK_COLUMNS = 256, SHORT_CHUNK_COLUMNS = 64, FEW_INPUTS = 16 };
enum { PREFETCH_WORDS = 1024 };

// weight = (value - zero) * scale + offset
typedef struct {
  panel_column zero, scale, offset;
} group_terms;

INLINE floats group_number(const panel *weights, plane which, int v, int group, number_type type) {
  return number_at(weights->words[which] + v * LANES, group, type, 8);
}

INLINE void read_terms(const panel *weights, int group, int column, group_terms *terms) {
  const encoding *scheme = weights->scheme;
  UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
    floats zero = splat((float)scheme->zero), scale = splat(1), offset = splat(0);
    if (scheme->has_zeros) zero = group_number(weights, PLANE_ZEROS, v, group, NUMBER_UNSIGNED);
    if (scheme->scale) scale = group_number(weights, PLANE_SCALES, v, group, scheme->scale);
    if (scheme->has_offsets) offset = group_number(weights, PLANE_OFFSETS, v, group, scheme->scale);
    if (scheme->scale == NUMBER_INT8) {
      int pair = column / SUPER_GROUP * 2;
      scale *= group_number(weights, PLANE_SUPER_SCALES, v, pair, NUMBER_F16);
      offset *= group_number(weights, PLANE_SUPER_SCALES, v, pair + 1, NUMBER_F16);
    }
    terms->zero[v] = zero;
    terms->scale[v] = scale;
    terms->offset[v] = offset;
  }
}

// What a loop is specialized for.
typedef struct {
  number_type code;
  int bits;
  bool scaled;   // there may be scales and offsets
  bool shifted;  // there may be a zero
} variant;

// Columns to widen into `out`, or, with an `input`, to multiply by it into out[0].
typedef struct {
  int first;
  int count;
  const float *input;
  panel_column *out;
} sweep;

// `skip` is the place of the block's first code in `codes`.
INLINE void sweep_block(variant kind, const uint32_t *codes, int skip, const group_terms *terms,
                        const float *input, panel_column *out) {
  UNROLLED for (int k = 0; k < BLOCK_COLUMNS; k++) {
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
      floats weight = number_at(codes + v * LANES, skip + k, kind.code, kind.bits);
      if (kind.shifted) weight -= terms->zero[v];
      if (kind.scaled) weight = multiply_add(weight, terms->scale[v], terms->offset[v]);
      if (input) {
        out[0][v] = multiply_add(weight, splat(input[k]), out[0][v]);
      } else {
        out[k][v] = weight;
      }
    }
  }
}

INLINE void sweep_as(variant kind, const panel *weights, sweep work) {
  int group_columns = weights->scheme->group ? weights->scheme->group : weights->columns;
  int group = work.first / group_columns;
  int block_words = BLOCK_COLUMNS * kind.bits * PANEL_ROWS / 32;
  group_terms terms = {0};
  panel_column sums = {0};
  for (int column = work.first; column < work.first + work.count; column += BLOCK_COLUMNS) {
    if (kind.scaled && column >= group * group_columns)
      read_terms(weights, group++, column, &terms);
    // Codes of an odd width start a word only at every second block.
    int skip = kind.bits % 2 ? column % 32 : 0;
    const uint32_t *codes =
        weights->words[PLANE_CODES] + (column - skip) / BLOCK_COLUMNS * block_words;
    UNROLLED for (int i = 0; i < block_words; i += CACHE_LINE_WORDS) {
      __builtin_prefetch(codes + skip / BLOCK_COLUMNS * block_words + PREFETCH_WORDS + i);
    }
    if (work.input) {
      sweep_block(kind, codes, skip, &terms, work.input + column, &sums);
    } else {
      sweep_block(kind, codes, skip, &terms, NULL, work.out + column - work.first);
    }
  }
  if (work.input) memcpy(work.out, sums, sizeof sums);
}

static void sweep_panel(const panel *weights, sweep work) {
  const encoding *scheme = weights->scheme;
  number_type code = scheme->code;
  bool shifted = scheme->has_zeros || scheme->zero;
  bool plain = !shifted && !scheme->scale;
  if (code == NUMBER_BF16 && plain) {
    sweep_as((variant){NUMBER_BF16, 16, false, false}, weights, work);
  } else if (code == NUMBER_F16 && plain) {
    sweep_as((variant){NUMBER_F16, 16, false, false}, weights, work);
  } else if (code == NUMBER_F32 && plain) {
    sweep_as((variant){NUMBER_F32, 32, false, false}, weights, work);
  } else if (code == NUMBER_E2M1 && !shifted) {
    sweep_as((variant){NUMBER_E2M1, 4, true, false}, weights, work);
  } else if (code == NUMBER_E4M3 && !shifted) {
    sweep_as((variant){NUMBER_E4M3, 8, true, false}, weights, work);
  } else if (code == NUMBER_UNSIGNED && scheme->code_bits == 4) {
    sweep_as((variant){NUMBER_UNSIGNED, 4, true, true}, weights, work);
  } else if (code == NUMBER_UNSIGNED && scheme->code_bits == 5) {
    sweep_as((variant){NUMBER_UNSIGNED, 5, true, true}, weights, work);
  } else if (code == NUMBER_UNSIGNED && scheme->code_bits == 6) {
    sweep_as((variant){NUMBER_UNSIGNED, 6, true, true}, weights, work);
  } else if (code == NUMBER_UNSIGNED && scheme->code_bits == 8) {
    sweep_as((variant){NUMBER_UNSIGNED, 8, true, true}, weights, work);
  } else {
    sweep_as((variant){code, scheme->code_bits, true, true}, weights, work);
  }
}

void FOR_LEVEL(widen_panel)(const panel *weights, int first, int count, float *out) {
  sweep_panel(weights, (sweep){first, count, NULL, (panel_column *)out});
}

static void multiply_in_chunks(const panel *weights, const float *const *inputs, int count,
                               panel_column *sums) {
  _Alignas(64) panel_column chunk[CHUNK_COLUMNS];
  memset(sums, 0, count * sizeof *sums);
  // With few inputs memory sets the pace, and short chunks keep it fetching during the sums.
  int chunk_columns = count <= FEW_INPUTS ? SHORT_CHUNK_COLUMNS : CHUNK_COLUMNS;
  for (int first = 0; first < weights->columns; first += chunk_columns) {
    int depth = MIN(chunk_columns, weights->columns - first);
    sweep_panel(weights, (sweep){first, depth, NULL, chunk});
    accumulate((tile_terms){chunk, depth, first, 1, PANEL_VECTORS}, inputs, count, sums);
  }
}

void FOR_LEVEL(multiply_panel)(const panel *weights, const float *const *inputs, int count,
                               float *sums) {
  panel_column *out = (panel_column *)sums;
  if (count == 1 && weights->columns % BLOCK_COLUMNS == 0) {
    sweep_panel(weights, (sweep){0, weights->columns, inputs[0], out});
  } else {
    multiply_in_chunks(weights, inputs, count, out);
  }
  const floats *row_scales = (const floats *)weights->words[PLANE_ROW_SCALES];
  for (int i = 0; row_scales && i < count; i++) {
    for (int v = 0; v < PANEL_VECTORS; v++) out[i][v] *= row_scales[v];
  }
}
