// The weight formats. These are all the encodings that they produce, where "float" is BF16, F16 or
// F32 as the checkpoint has it, and any encoding of 8 bits or fewer also has row scales:
//
//   code            scale      group  zero          offsets  from
//   BF16, F16, F32  none                                     dense
//   E2M1            E4M3       16                            NVFP4
//   E2M1            E8M0       32                            MXFP4
//   E4M3, E5M2      none                                     FP8 per tensor or channel
//   E4M3, E5M2      float      any                           FP8 per block (128) or group
//   E4M3, E5M2      E8M0       any                           MXFP8 (32), FP8 per block (128)
//   u2 3 4 5 6 8    float      any                  yes      MLX affine (32, 64, 128), Q4_1, Q5_1
//   u2 3 4 5 6 8    none              2^(bits - 1)           symmetric integers per channel
//   u2 3 4 5 6 8    float      any    2^(bits - 1)           those per group, Q4_0, Q5_0, Q8_0
//   u2 3 4 5 6 8    float      any    a plane                asymmetric integers, GPTQ, AWQ
//   u4, u5          two-level  32                   yes      Q4_K, Q5_K
//   u2              two-level  16                   yes      Q2_K, whose scales have 4 bits
//   u3, u6          two-level  16     2^(bits - 1)           Q3_K, Q6_K
//   IQ4             F16        32                            IQ4_NL
//   IQ4             two-level  32                            IQ4_XS
//
// "any" is a multiple of 16. With zeros per channel it is the whole row, rounded up to 16. Only
// integers with float scales and no offsets can have a column order. Scales may be negative.

#include "model/formats/format.h"

// The first that recognizes a module takes it.
static const weight_format *const formats[] = {
    &dense_format,      &gguf_block_format,         &nvfp4_format, &microscaled_format, &fp8_format,
    &mlx_affine_format, &compressed_integer_format, &awq_format,   &gptq_format,
};

bool format_finds_weights(const module *from) {
  return module_find(from, codes_name(from));
}

status format_bind(const module *from, stored_matrix *out) {
  *out = (stored_matrix){.columns = from->columns, .lower = lower_by_copying};
  for (size_t i = 0; i < COUNT_OF(formats); i++) {
    if (formats[i]->recognizes(from)) return formats[i]->bind(from, out);
  }
  return dense_format.bind(from, out);  // which says what is missing, or of an unknown type
}
