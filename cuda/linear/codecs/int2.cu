#include "cuda/linear/codecs/families.cuh"

template const Kernels *integer_kernels<2>(const encoding &);
