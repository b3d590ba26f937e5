#define REAL double
#define BITS uint64_t
#define SQRT __builtin_sqrt
#define KERNELS ev_double_kernels
#include "kernels.inc"
