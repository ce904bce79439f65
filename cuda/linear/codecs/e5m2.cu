#include "cuda/linear/codecs/families.cuh"

template const Kernels *float8_kernels<5>(const encoding &);
