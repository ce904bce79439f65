// Widens a panel's weights and multiplies by them. One input takes each weight straight from the
// register that it was widened into. More share a chunk of widened columns in the L1 cache.
#include <string.h>

#include "base/numbers.h"
#include "cpu/kernels/numbers.h"
#include "cpu/kernels/tile.h"

enum { CHUNK_COLUMNS = 128, SHORT_CHUNK_COLUMNS = 64, FEW_INPUTS = 16 };
enum { PREFETCH_WORDS = 1024 };

// weight = value * scale + offset. The offset includes -zero * scale, which is exact unless zeros
// differ from group to group and scales are F32.
typedef struct {
  panel_column scale, offset;
} group_scales;

// Columns of one super-group, to widen into `out`, or, with an `input`, to multiply by it and add
// to out[0].
typedef struct {
  int first;
  int count;
  const float *input;
  panel_column *out;
} sweep;

static int group_columns(const panel *weights) {
  return weights->scheme->group ? weights->scheme->group : weights->columns;
}

INLINE floats group_number(const panel *weights, plane which, int v, int group, number_type type) {
  return number_at(weights->words[which] + v * LANES, group, type);
}

INLINE void read_scales_as(number_type type, const panel *weights, sweep work, group_scales *out) {
  const encoding scheme = *weights->scheme;  // Copies, which the stores below cannot change.
  const panel rows = *weights;
  int first = work.first / group_columns(weights), pair = work.first / SUPER_GROUP * 2;
  int end = DIVIDE_UP(work.first + work.count, group_columns(weights));
  for (int v = 0; v < PANEL_VECTORS; v++) {
    floats scale_factor = splat(1), offset_factor = splat(1);
    if (number_has_two_levels(type)) {
      scale_factor = group_number(&rows, PLANE_SUPER_SCALES, v, pair, NUMBER_F16);
      offset_factor = group_number(&rows, PLANE_SUPER_SCALES, v, pair + 1, NUMBER_F16);
    }
    for (int group = first; group < end; group++) {
      floats zero = splat((float)scheme.zero), offset = splat(0);
      floats scale = group_number(&rows, PLANE_SCALES, v, group, type) * scale_factor;
      if (scheme.has_zeros) zero = group_number(&rows, PLANE_ZEROS, v, group, NUMBER_UNSIGNED);
      if (scheme.has_offsets) {
        offset = group_number(&rows, PLANE_OFFSETS, v, group, type) * offset_factor;
      }
      out[group - first].scale[v] = scale;
      out[group - first].offset[v] = multiply_add(-zero, scale, offset);
    }
  }
}

// Of each group that the columns touch.
static void read_scales(const panel *weights, sweep work, group_scales *out) {
  number_type type = weights->scheme->scale;
  if (type == NUMBER_INT8) {
    read_scales_as(NUMBER_INT8, weights, work, out);
  } else if (type == NUMBER_UINT4) {
    read_scales_as(NUMBER_UINT4, weights, work, out);
  } else if (type == NUMBER_F16) {
    read_scales_as(NUMBER_F16, weights, work, out);
  } else if (type == NUMBER_E8M0) {
    read_scales_as(NUMBER_E8M0, weights, work, out);
  } else if (type == NUMBER_E4M3) {
    read_scales_as(NUMBER_E4M3, weights, work, out);
  } else {
    read_scales_as(type, weights, work, out);
  }
}

// What a loop is specialized for.
typedef struct {
  number_type code;
  int bits;
} variant;

INLINE bool has_scales(variant kind) {
  return kind.bits <= 8;
}

// A run is the few columns whose codes are fetched as one field.
INLINE int run_columns(variant kind) {
  return kind.code == NUMBER_UNSIGNED ? 4 : 32 / kind.bits;
}

INLINE void sweep_run(variant kind, const uint32_t *codes, int run, const group_scales *groups,
                      const float *input, panel_column *out) {
  words fields[PANEL_VECTORS];
  UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
    fields[v] = field_at(codes + v * LANES, run, run_columns(kind) * kind.bits);
  }
  UNROLLED for (int k = 0; k < run_columns(kind); k++) {
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
      floats weight = number_in(fields[v], k, kind.code, kind.bits);
      if (has_scales(kind)) weight = multiply_add(weight, groups->scale[v], groups->offset[v]);
      if (input) {
        out[0][v] = multiply_add(weight, splat(input[k]), out[0][v]);
      } else {
        out[k][v] = weight;
      }
    }
  }
}

INLINE void sweep_blocks(variant kind, const panel *weights, sweep work,
                         const group_scales *groups) {
  const uint32_t *codes = weights->words[PLANE_CODES];
  int group_size = group_columns(weights), group_end = ROUND_UP(work.first + 1, group_size);
  int block_words = BLOCK_COLUMNS * kind.bits * PANEL_ROWS / 32, length = run_columns(kind);
  for (int column = work.first; column < work.first + work.count; column += BLOCK_COLUMNS) {
    if (column == group_end) groups++, group_end += group_size;
    UNROLLED for (int i = 0; i < block_words; i += CACHE_LINE_WORDS) {
      __builtin_prefetch(codes + column / BLOCK_COLUMNS * block_words + PREFETCH_WORDS + i);
    }
    // Unrolled, this loop would leave the compiler no registers for the sums.
#pragma GCC unroll 1
    for (int run = column / length; run < (column + BLOCK_COLUMNS) / length; run++) {
      if (work.input) {
        sweep_run(kind, codes, run, groups, work.input + run * length, work.out);
      } else {
        sweep_run(kind, codes, run, groups, NULL, work.out + run * length - work.first);
      }
    }
  }
}

INLINE void sweep_as(variant kind, const panel *weights, sweep work) {
  _Alignas(64) group_scales groups[SUPER_GROUP / BLOCK_COLUMNS];
  if (has_scales(kind)) read_scales(weights, work, groups);
  if (!work.input) {
    sweep_blocks(kind, weights, work, groups);
    return;
  }
  panel_column sums;
  UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[v] = work.out[0][v];
  sweep_blocks(kind, weights, (sweep){work.first, work.count, work.input, &sums}, groups);
  UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) work.out[0][v] = sums[v];
}

static void sweep_panel(const panel *weights, sweep work) {
  const encoding *scheme = weights->scheme;
  number_type code = scheme->code;
  if (code == NUMBER_BF16) {
    sweep_as((variant){NUMBER_BF16, 16}, weights, work);
  } else if (code == NUMBER_F16) {
    sweep_as((variant){NUMBER_F16, 16}, weights, work);
  } else if (code == NUMBER_F32) {
    sweep_as((variant){NUMBER_F32, 32}, weights, work);
  } else if (code == NUMBER_E2M1) {
    sweep_as((variant){NUMBER_E2M1, 4}, weights, work);
  } else if (code == NUMBER_E4M3) {
    sweep_as((variant){NUMBER_E4M3, 8}, weights, work);
  } else if (code == NUMBER_E5M2) {
    sweep_as((variant){NUMBER_E5M2, 8}, weights, work);
  } else if (code == NUMBER_IQ4) {
    sweep_as((variant){NUMBER_IQ4, 4}, weights, work);
  } else if (scheme->code_bits == 2) {
    sweep_as((variant){NUMBER_UNSIGNED, 2}, weights, work);
  } else if (scheme->code_bits == 3) {
    sweep_as((variant){NUMBER_UNSIGNED, 3}, weights, work);
  } else if (scheme->code_bits == 4) {
    sweep_as((variant){NUMBER_UNSIGNED, 4}, weights, work);
  } else if (scheme->code_bits == 5) {
    sweep_as((variant){NUMBER_UNSIGNED, 5}, weights, work);
  } else if (scheme->code_bits == 6) {
    sweep_as((variant){NUMBER_UNSIGNED, 6}, weights, work);
  } else if (scheme->code_bits == 8) {
    sweep_as((variant){NUMBER_UNSIGNED, 8}, weights, work);
  } else {
    sweep_as((variant){NUMBER_UNSIGNED, scheme->code_bits}, weights, work);
  }
}

void FOR_LEVEL(widen_panel)(const panel *weights, int first, int count, float *out) {
  sweep_panel(weights, (sweep){first, count, NULL, (panel_column *)out});
}

static void multiply_in_chunks(const panel *weights, const float *const *inputs, int count,
                               panel_column *sums) {
  _Alignas(64) panel_column chunk[CHUNK_COLUMNS];
  // With few inputs memory sets the pace, and short chunks keep it fetching during the sums.
  int chunk_columns = count <= FEW_INPUTS ? SHORT_CHUNK_COLUMNS : CHUNK_COLUMNS;
  for (int first = 0; first < weights->columns; first += chunk_columns) {
    int depth = MIN(chunk_columns, weights->columns - first);
    sweep_panel(weights, (sweep){first, depth, NULL, chunk});
    accumulate((tile_operands){chunk, depth, first, 1, PANEL_VECTORS}, inputs, count, sums);
  }
}

void FOR_LEVEL(multiply_panel)(const panel *weights, const float *const *inputs, int count,
                               float *sums) {
  panel_column *out = (panel_column *)sums;
  memset(out, 0, count * sizeof *out);
  if (count == 1 && weights->columns % BLOCK_COLUMNS == 0) {
    for (int first = 0; first < weights->columns; first += SUPER_GROUP) {
      sweep_panel(weights,
                  (sweep){first, MIN(SUPER_GROUP, weights->columns - first), inputs[0], out});
    }
  } else {
    multiply_in_chunks(weights, inputs, count, out);
  }
  const floats *row_scales = (const floats *)weights->words[PLANE_ROW_SCALES];
  for (int i = 0; row_scales && i < count; i++) {
    for (int v = 0; v < PANEL_VECTORS; v++) out[i][v] *= row_scales[v];
  }
}
