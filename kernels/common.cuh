// Placed before every kernel file. The runtime defines Index: int, or for large tensors long long,
// whose arithmetic would hold most kernels below the speed of memory. The host always passes 64
// bits, of which an int reads the low half, so the fields of a struct from the host are alignas(8).

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
extern __shared__ __align__(1024) unsigned char shared_memory[];  // as wgmma needs
#endif

// N neighbouring elements, moved by one instruction of up to 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T at[N];
};

template <typename To, typename From>
__device__ inline To bit_cast(const From& from) {
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// Chooses between whole registers; the compiler would take 16-bit elements one by one.
template <typename P>
__device__ inline P load_or_zeros(const P* packs, Index i, bool wanted) {
    if constexpr (sizeof(P) < 4) {
        return wanted ? packs[i] : P{};
    } else {
        Pack<unsigned, sizeof(P) / 4> words = {};
        if (wanted) words = reinterpret_cast<const decltype(words)*>(packs)[i];
        return bit_cast<P>(words);
    }
}

// Division as multiplication by a reciprocal, which is several times cheaper than `/`.
struct Divisor {
    alignas(8) Index value, shift;
    unsigned long long multiplier32, multiplier64;
};

struct Split {
    Index quotient, remainder;
};

// For n >= 0.
__device__ inline Split split(Index n, const Divisor& by) {
    const Index quotient = sizeof(Index) == 4 ? __umulhi(2u * n, by.multiplier32) >> by.shift
                                              : __umul64hi(2ull * n, by.multiplier64) >> by.shift;
    return {quotient, n - quotient * by.value};
}

__device__ inline Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

template <typename Integer>
__device__ inline Index clamp(Integer n, Index low, Index high) {
    return max(Integer(low), min(n, Integer(high)));
}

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

// A register's worth of conversions at a time, which for 16-bit types halves their cost.
template <typename To, typename From>
__device__ inline void convert_pair(const Pack<From, 2>& from, To* to) {
    to[0] = To(from.at[0]), to[1] = To(from.at[1]);
}

#ifdef __CUDACC__
__device__ inline void convert_pair(const Pack<__nv_bfloat16, 2>& from, float* to) {
    const unsigned bits = bit_cast<unsigned>(from);
    to[0] = __uint_as_float(bits << 16), to[1] = __uint_as_float(bits & 0xffff0000);
}

__device__ inline void convert_pair(const Pack<float, 2>& from, __nv_bfloat16* to) {
    *reinterpret_cast<__nv_bfloat162*>(to) = __floats2bfloat162_rn(from.at[0], from.at[1]);
}

__device__ inline void convert_pair(const Pack<float, 2>& from, __half* to) {
    *reinterpret_cast<__half2*>(to) = __floats2half2_rn(from.at[0], from.at[1]);
}
#endif

template <typename To, typename From, int N>
__device__ inline Pack<To, N> convert(const Pack<From, N> from) {
    Pack<To, N> to;
    if constexpr (N == 1) {
        to.at[0] = To(from.at[0]);
    } else {
#pragma unroll
        for (int pair = 0; pair < N / 2; ++pair) {
            convert_pair(bit_cast<Pack<Pack<From, 2>, N / 2>>(from).at[pair], to.at + 2 * pair);
        }
    }
    return to;
}

// to += from
template <typename S, typename T, int N>
__device__ inline void accumulate(Pack<S, N>& to, const Pack<T, N> from) {
    const Pack<S, N> terms = convert<S>(from);
#pragma unroll
    for (int e = 0; e < N; ++e) to.at[e] += terms.at[e];
}

// The values whose bit is set, and zeros for the others.
template <int N>
__device__ inline Pack<float, N> keep(Pack<float, N> values, unsigned passed) {
#pragma unroll
    for (int e = 0; e < N; ++e) values.at[e] = passed >> e & 1 ? values.at[e] : 0;
    return values;
}

// A channel's sum and sum of squares. They are gathered as distances from a pivot, which is one of
// its values, so that a mean far above the spread costs the variance no digits.
struct Total {
    float pivot, distances = 0, squares = 0;

    __device__ void add(float value) {
        const float distance = value - pivot;
        distances += distance, squares += distance * distance;
    }
    __device__ Pack<double, 2> of(double count) const {
        const double sum = distances + count * pivot;
        return {sum, squares + (sum + distances) * pivot};
    }
};

__device__ inline float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return b > a || b != b ? b : a;
#endif
}

// Sliding windows along one side of an image: tap t of window w lies on pixel
// w * stride + t * dilation - padding.
struct Axis {
    Divisor pixels, windows, taps, stride, dilation;
    alignas(8) Index padding;

    __device__ Index pixel(Index window, Index tap) const {
        return window * stride.value + tap * dilation.value - padding;
    }
    __device__ bool holds(Index pixel) const { return 0 <= pixel && pixel < pixels.value; }
};

struct ImageStrides {
    alignas(8) Index image, channel, row, column;

    __device__ Index at(Index n, Index c, Index h, Index w) const {
        return n * image + c * channel + h * row + w * column;
    }
};

// In a graph, a kernel may start while the one before it ends. It must call this before it writes
// global memory, or reads what another kernel of the graph writes.
__device__ inline void wait_for_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch(const void* address) {
#ifdef __CUDACC__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Copies a pack from global to shared memory, in the background where the GPU can.
template <typename T, int N>
__device__ inline void start_copy(Pack<T, N>* to, const Pack<T, N>* from) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(*to) == 16) {
        const unsigned address = __cvta_generic_to_shared(to);
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address),
                     "l"(from));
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
