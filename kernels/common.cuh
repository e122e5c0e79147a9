// Placed before every kernel file. Sizes and indices are 64-bit, as CuPy passes Python's integers.

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
extern __shared__ __align__(16) unsigned char shared_memory[];
#endif

using Index = long long;

// N neighbouring elements, moved by one instruction of up to 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T at[N];
};

// Division by multiplication: a 64-bit `/` would cost more than moving a pack does.
struct Divisor {
    Index value;
    unsigned long long multiplier;
    Index shift;
};

struct Split {
    Index quotient, remainder;
};

// For n >= 0.
__device__ inline Split split(Index n, const Divisor& by) {
    const Index quotient = __umul64hi(2ull * n, by.multiplier) >> by.shift;
    return {quotient, n - quotient * by.value};
}

__device__ inline Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline Index clamp(Index n, Index low, Index high) { return max(low, min(n, high)); }
