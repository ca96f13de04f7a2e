// Stands in for a header of CUDA's compiler, which the wheels lack. driver_types.h includes it, and
// needs only these words of it.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __inline_hint__
#define CUDARTAPI
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
