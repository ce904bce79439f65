// FORMULA marks a scalar function that both backends compile, so that it is written once.
#pragma once

#ifdef __CUDACC__
#define FORMULA static inline __host__ __device__
#else
#define FORMULA static inline
#endif
