#include "cuda/linear/codecs/families.cuh"

template const Kernels *float8_kernels<4>(const encoding &);
