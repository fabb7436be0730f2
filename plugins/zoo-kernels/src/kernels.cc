// Every kernel, for the instruction set that this file is compiled for.
//
// All of it has internal linkage and uses no inline function of the standard library. Otherwise the
// linker could keep an AVX2 copy of one for a processor that has no AVX2.

#include <cstring>
#ifdef ZOO_AVX2
#include <immintrin.h>
#endif

#include "call.h"

namespace {
#include "vector.h"
// These stand on the above, and the LSTM on the product.
#include "matrix.h"
#include "product.h"
#include "lstm.h"
#include "selective.h"
}  // namespace

#ifdef ZOO_AVX2
const Kernel avx2_kernels[] = {
#else
const Kernel portable_kernels[] = {
#endif
    {"lstm_forward", lstm::forward},
    {"lstm_backward", lstm::backward},
    {"matrix_forward", matrix::forward},
    {"matrix_backward", matrix::backward},
    {"selective_forward", selective::forward},
    {"selective_backward", selective::backward},
    {nullptr, nullptr},
};
