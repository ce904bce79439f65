// Products of many inputs through cuBLASLt. Quantized weights are first written out row by row,
// as BF16 or as the E4M3 that they are, which a long prompt repays several times.
#include "cuda/linear/blas.cuh"
#include "cuda/linear/fp8.cuh"

void plan_library_product(Planner &planner, const linear_op &op, const Segment &segment,
                          const ProductArguments &in, bool rounds) {
  const Packed &weights = in.weights;
  BlasProduct product = {
      .rows = weights.rows,
      .columns = weights.columns,
      .weights = weights.bytes,
      .weights_width = weights.padded_columns(),
      .bias = weights.bias,
      .input = in.input,
      .input_count = op.rows,
      .input_width = weights.columns,
      .sums = in.output,
      .sums_width = in.output_width,
      .rounds = rounds,
      .workspace = planner.buffer<uint8_t>(Buffer::kBlasWorkspace, kBlasWorkspaceBytes)};
  if (!weights.is_dense()) {
    bool fp8 = planner.hopper && library_multiplies_fp8(*op.matrix, segment);
    UnpackArguments unpack = {weights, nullptr,
                              uint32_t(weights.padded_columns() * (fp8 ? 1 : sizeof(bf16)))};
    product.weights = unpack.rows = planner.buffer<uint8_t>(
        Buffer::kUnpackedWeights, size_t{unpack.row_bytes} * weights.tiles * kTileRows);
    if (fp8) product.row_scales = weights.row_scales;
    if (fp8) plan_library_fp8_inputs(planner, op, product);
    planner.launch(
        fp8 ? e4m3_unpack_kernel() : segment.kernels->unpack,
        {dim3(weights.tiles, DIVIDE_UP(weights.stages(), kUnpackWarps)), kUnpackWarps * kWarp},
        unpack);
  }
  auto multiply = [product, blas = planner.resources.blas,
                   name = op.matrix->name](cudaStream_t stream) {
    return with_context(blas->multiply(product, stream), "%s", name);
  };
  planner.call(multiply).is_product = true;
}
