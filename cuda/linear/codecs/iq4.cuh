#pragma once

#include "cuda/linear/kernels.cuh"

const Kernels *iq4_kernels(const encoding &scheme);
