// The kernels on AVX-512 with its bf16 conversion. Only the compiler's flags differ.
#define DSBACKEND_MODULE _avx512_bf16

#include "native/avx512.cpp"
