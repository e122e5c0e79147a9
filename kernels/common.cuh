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

// The type in which elements of T are summed.
template <typename T>
struct Summed {
    using Type = float;
};
template <>
struct Summed<double> {
    using Type = double;
};
template <typename T>
using Sum = typename Summed<T>::Type;

template <typename To, typename From, int N>
__device__ inline Pack<To, N> convert(const Pack<From, N>& from) {
    Pack<To, N> to;
#pragma unroll
    for (int e = 0; e < N; ++e) to.at[e] = To(from.at[e]);
    return to;
}

// to += from
template <typename S, typename T, int N>
__device__ inline void accumulate(Pack<S, N>& to, const Pack<T, N> from) {
#pragma unroll
    for (int e = 0; e < N; ++e) to.at[e] += S(from.at[e]);
}

// Sliding windows along one side of an image: tap t of window w lies on pixel
// w * stride + t * dilation - padding.
struct Axis {
    Divisor pixels, windows, taps, stride, dilation;
    Index padding;

    __device__ Index pixel(Index window, Index tap) const {
        return window * stride.value + tap * dilation.value - padding;
    }
    __device__ bool holds(Index pixel) const { return 0 <= pixel && pixel < pixels.value; }
};

struct ImageStrides {
    Index image, channel, row, column;

    __device__ Index at(Index n, Index c, Index h, Index w) const {
        return n * image + c * channel + h * row + w * column;
    }
};

// Copies a pack from global to shared memory, in the background where the GPU can.
template <typename T, int N>
__device__ inline void start_copy(Pack<T, N>* to, const Pack<T, N>* from) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(*to) == 16) {
        const unsigned address = __cvta_generic_to_shared(to);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
    } else
#endif
        *to = *from;
}

// Waits for the copies that this thread started.
__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
