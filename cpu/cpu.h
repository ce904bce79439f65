// The CPU backend: FP32 throughout, threaded and vectorized, and the reference for every GPU
// kernel. A sequence's results do not depend on its batch, its chunks or the number of threads.
//
// Operations run when they are called, and need no `reserve` beforehand.
#pragma once

#include "model/backend.h"

// With the best instructions and all the cores that the process may use.
backend *cpu_backend_create(void);

// The same, with an equal share of those cores for each of several processes.
backend *cpu_backend_create_among(int sharers);

typedef enum { CPU_BASELINE, CPU_AVX2, CPU_AVX512 } cpu_level;
cpu_level cpu_best_level(void);

// `level` is at most the best.
backend *cpu_backend_create_with(cpu_level level, int threads);
