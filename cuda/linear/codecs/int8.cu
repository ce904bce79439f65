#include "cuda/linear/codecs/families.cuh"

template const Kernels *integer_kernels<8>(const encoding &);
