// A matrix's segments: which of its parts go together, their packed shapes, and their kernels.
#include "cuda/linear/codecs/iq4.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

// All dense types are held as BF16, and IQ4 codes are integers once their codec has looked them up.
encoding packed_scheme(encoding stored) {
  if (stored.code_bits >= 16) return {.code = NUMBER_BF16, .code_bits = 16, .scale = stored.scale};
  if (stored.code == NUMBER_IQ4) stored.code = NUMBER_UNSIGNED, stored.zero = Iq4::kZero;
  return stored;
}

const Kernels *find_kernels(const encoding &scheme) {
  static const Kernels *(*const integers[9])(const encoding &) = {nullptr,
                                                                  nullptr,
                                                                  integer_kernels<2>,
                                                                  integer_kernels<3>,
                                                                  integer_kernels<4>,
                                                                  integer_kernels<5>,
                                                                  integer_kernels<6>,
                                                                  nullptr,
                                                                  integer_kernels<8>};
  bool shifted = scheme.zero || scheme.has_zeros || scheme.has_offsets;
  auto family = scheme.code == NUMBER_UNSIGNED ? integers[scheme.code_bits]
                : shifted                      ? nullptr
                : scheme.code == NUMBER_IQ4    ? iq4_kernels
                : scheme.code == NUMBER_E2M1   ? e2m1_kernels
                : scheme.code == NUMBER_E4M3   ? float8_kernels<4>
                : scheme.code == NUMBER_E5M2   ? float8_kernels<5>
                                               : dense_kernels;
  return family ? family(scheme) : nullptr;
}

bool share_a_segment(const matrix_part &a, const matrix_part &b) {
  encoding first = packed_scheme(a.encoding);
  encoding second = packed_scheme(b.encoding);
  return encoding_equal(&first, &second) && !a.order && !b.order;
}

// Completes a segment whose parts are set.
status shape_segment(const matrix &source, Segment &segment) {
  const encoding &stored = source.parts[segment.first_part].encoding;
  Packed &weights = segment.weights = {.scheme = packed_scheme(stored), .columns = source.columns};
  segment.kernels = find_kernels(stored);
  if (!segment.kernels) {
    return failure(STATUS_UNIMPLEMENTED, "no GPU kernel reads the encoding %s",
                   encoding_describe(&stored).text);
  }
  for (int p = 0; p < segment.end_part; p++) {
    (p < segment.first_part ? segment.first_row : weights.rows) += source.parts[p].rows;
  }
  weights.tiles = ROUND_UP(DIVIDE_UP(weights.rows, kTileRows), kTilePair);
  weights.units = DIVIDE_UP(weights.columns, kUnitColumns);
  weights.group_shift =
      __builtin_ctz(kStageColumns | (stored.group < weights.columns ? stored.group : 0));
  weights.scale_bytes = weights.is_dense() ? 0 : segment.kernels->scale_bytes(weights);
  weights.tile_bytes =
      weights.stages() * weights.scale_bytes + weights.units * unit_bytes(weights.scheme.code_bits);
  return ok();
}

}  // namespace

status plan_segments(const matrix &source, placed_matrix *out) {
  int gated_rows = source.gate.kind == GATE_NONE ? 0 : source.rows / 2;
  for (int width : {source.columns, gated_rows}) {
    if (width % 8 == 0) continue;
    return failure(STATUS_UNIMPLEMENTED, "a GPU needs widths that are multiples of 8, not %d",
                   width);
  }
  for (int first = 0, end = 1; first < source.part_count; end++) {
    if (end < source.part_count && share_a_segment(source.parts[first], source.parts[end]))
      continue;
    out->segments.push_back({.first_part = first, .end_part = end});
    TRY(shape_segment(source, out->segments.back()));
    first = end;
  }
  return ok();
}
