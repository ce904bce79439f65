// Quantizes a product's inputs to E4M3, as activations.h describes, in the order of columns that
// its weights have (fp8_weights.cuh).
//
// A thread holds 32 columns, so each input is read once. An input takes whole warps of a block.
#pragma once

#include "cuda/linear/fp8_weights.cuh"

static_assert(ACTIVATION_GROUP == kFp8SlotColumns);
constexpr int kQuantizeThreadLimit = 1024;
constexpr int kQuantizeColumnLimit = kQuantizeThreadLimit * kFp8StepColumns;

// Rows are padded with zeros to whole groups.
struct QuantizedInputs {
  uint8_t *codes;  // [rows, or routes in their sorted order][groups][ACTIVATION_GROUP]
  float *scales;   // [rows][groups], or else [rows]
  uint32_t groups;
};

struct QuantizeArguments {
  const bf16 *input;
  QuantizedInputs to;
  int rows;
  int columns;
  int row_warps;
  bool per_group;     // or else a row has one scale
  bool group_scales;  // which is stored for each group all the same

  // For a bank, each of a row's routes gets a copy of the codes, so that an expert's lie together.
  const int32_t *places;  // NULL, or as in `Fp8Routing`
  int copies;
};

template <class Order>
__global__ __launch_bounds__(kQuantizeThreadLimit) void quantize_kernel(
    const QuantizeArguments in) {
  __shared__ float warp_peaks[kWarp];
  let_next_kernel_start();
  int warp = warp_index(), first_warp = warp / in.row_warps * in.row_warps;
  size_t row = blockIdx.x * (blockDim.x / kWarp / in.row_warps) + warp / in.row_warps;
  int first = (threadIdx.x - first_warp * kWarp) * kFp8StepColumns;
  await_inputs();

  uint32_t pairs[kFp8StepColumns / 2] = {};
#pragma unroll
  for (int i = 0; i < kFp8StepColumns; i += 8) {
    if (row < in.rows && first + i < in.columns) {
      load_words<4>(pairs + i / 2, in.input + row * in.columns + first + i);
    }
  }
  float peak = ACTIVATION_LEAST_PEAK;
#pragma unroll
  for (uint32_t pair : pairs)
    peak = fmaxf(peak, fmaxf(fabsf(first_of(pair)), fabsf(second_of(pair))));
  peak = lane_max<1, ACTIVATION_GROUP / kFp8StepColumns>(peak);
  if (!in.per_group) {
    peak = lane_max<ACTIVATION_GROUP / kFp8StepColumns>(peak);
    if (lane_index() == 0) warp_peaks[warp] = peak;
    __syncthreads();
    peak = lane_max(warp_peaks[first_warp + min(int(lane_index()), in.row_warps - 1)]);
  }
  if (row >= in.rows || first >= in.to.groups * ACTIVATION_GROUP) return;

  float factor = E4M3_GREATEST / peak, values[kFp8StepColumns];
  [&]<int... k>(std::integer_sequence<int, k...>) {
    constexpr int kColumns[] = {Order::column_at(k)...};
    ((values[k] = one_of(pairs[kColumns[k] / 2], kColumns[k] % 2) * factor), ...);
  }(std::make_integer_sequence<int, kFp8StepColumns>());
  uint4 codes[2];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float *own = values + 16 * i;
    codes[i] = {e4m3_quad(own), e4m3_quad(own + 4), e4m3_quad(own + 8), e4m3_quad(own + 12)};
  }
#pragma unroll 4
  for (int copy = 0; copy < in.copies; copy++) {
    int place = in.places ? __ldcg(in.places + row * in.copies + copy) : row;
    if (place < 0) continue;
    uint8_t *to = in.to.codes + size_t(place) * in.to.groups * ACTIVATION_GROUP + first;
    for (int i = 0; i < 2; i++) reinterpret_cast<uint4 *>(to)[i] = codes[i];
  }
  if (in.group_scales ? first % ACTIVATION_GROUP == 0 : first == 0) {
    size_t at = in.group_scales ? row * in.to.groups + first / ACTIVATION_GROUP : row;
    in.to.scales[at] = peak / E4M3_GREATEST;
  }
}
