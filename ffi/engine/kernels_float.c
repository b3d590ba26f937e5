#define REAL float
#define BITS uint32_t
#define SQRT __builtin_sqrtf
#define KERNELS ev_float_kernels
#include "kernels.inc"
