// A ResNet's whole stem for inference: the convolution, the ReLU and the max-pool, to NHWC. The
// layout and the threads are those of stem_band.cuh.

// Layout: from [channel][colour][7][7] to the panels. Threads: one for each of their packs.
template <typename T>
__global__ void stem_panels(const float* __restrict__ weights, const float* __restrict__ bias,
                            Pack<T, 8>* __restrict__ panels) {
    const int i = thread_index(), row = i / 8 % 64, pack = i / PANEL * 8 + (i % 8 ^ row % 8);
    const int channel = paired_channel(row), y = pack / 4;
    Pack<float, 8> values = {};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
        const int x = pack % 4 * 2 + e / 4, colour = e % 4;
        if (y < 7 && x < 7 && colour < 3)
            values.at[e] = weights[((channel * 3 + colour) * 7 + y) * 7 + x];
        if (bias && y == 3 && x == 3 && colour == 3) values.at[e] = bias[channel];
    }
    panels[i] = convert<T>(values);
}

template <typename T>
__device__ inline unsigned larger(unsigned a, unsigned b, T) {
    const auto first = convert<float>(bit_cast<Pack<T, 2>>(a)),
               second = convert<float>(bit_cast<Pack<T, 2>>(b));
    const Pack<float, 2> both = {max_or_nan(first.at[0], second.at[0]),
                                 max_or_nan(first.at[1], second.at[1])};
    return bit_cast<unsigned>(convert<T>(both));
}

#if __CUDA_ARCH__ >= 800
#define LARGER(T, name)                                            \
    __device__ inline unsigned larger(unsigned a, unsigned b, T) { \
        asm("max.NaN." name " %0, %0, %1;" : "+r"(a) : "r"(b));    \
        return a;                                                  \
    }
LARGER(__half, "f16x2")
LARGER(__nv_bfloat16, "bf16x2")
#endif

template <typename From, typename T>
__global__ void __launch_bounds__(128, 3)
    pooled_stem(const From* __restrict__ frames, const Pack<T, 8>* __restrict__ weights,
                unsigned* __restrict__ out, Plan plan) {
    const Band band(plan);
    Sums<1, COLUMNS> sums;
    auto pair = [&](int n) {
        return bit_cast<unsigned>(convert<T>(Pack<float, 2>{sums(0, n), sums(1, n)}));
    };
    // Of two channels in each window, before and with this line. Zeros stand for the ReLU.
    unsigned above[WINDOWS] = {}, largest[WINDOWS] = {};
    auto pool = [&](Index line) {
#pragma unroll 1
        for (Index y = band.first_under(line); y < band.end_under(line); ++y) {
            convolve<T>(sums, 2 * y);
            unsigned before = 0;
#pragma unroll
            for (int w = 0; w < WINDOWS; ++w) {
                const unsigned odd = band.has_sum(2 * w + 1) ? pair(2 * w + 1) : 0;
                const unsigned sides = larger(band.from_the_left(odd, before), odd, T());
                const unsigned across = larger(sides, pair(2 * w), T());
                largest[w] = larger(above[w], across, T());
                above[w] = larger(y % 2 ? 0 : above[w], across, T());
                before = odd;
            }
        }
    };
    auto store = [&](Index line) {
        unsigned* const own = out + (32 * (band.pooled(line) + band.quarter) + threadIdx.x / 4);
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
            if (band.owns_sum(2 * w)) own[32 * 4 * w] = largest[w];
        }
    };
    wait_for_turn();
    band.sweep(frames, weights, pool, store);
}
