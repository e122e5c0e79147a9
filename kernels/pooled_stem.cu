// A ResNet's whole stem for inference: the 7x7 convolution to 64 channels, the ReLU and the
// max-pool.
//
// Layout: the frames have any strides, and the result is NHWC. Shared memory has the weights' four
// panels, and a ring of the frame's lines with four values a pixel: the colours, and a one for the
// bias. A step of two pixels is then one pack, so the windows along a line are a matrix as they
// lie.
//
// Threads: a block takes a band of the pool's lines, in a strip of 128 of the convolution's
// columns. Strips overlap by two. The channels are the product's rows, so a thread holds two
// channels of neighbouring columns, and pools in its registers.

constexpr int COLUMNS = 128, RING = 16, LINE_PIXELS = 2 * COLUMNS + 8,
              AT_ONCE = 4 * LINE_PIXELS / 128 + 1;

struct Plan {
    Divisor strips, bands;
    alignas(8) Index band_lines, height, width;
    ImageStrides strides;
};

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

// One line of the convolution, from the ring's seven lines from `top` on.
template <typename T>
__device__ inline void convolve(Sums<1, COLUMNS>& sums, const Pack<T, 8>* weights,
                                const Pack<T, 8>* ring, int top) {
    sums = {};
    pin(sums.at);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
#pragma unroll
    for (int k = 0; k < 14; ++k) {
        const Pack<T, 8>* const panel = weights + k / 4 * PANEL;
        const Pack<T, 8>* const windows =
            ring + ((top + k / 2) & (RING - 1)) * (LINE_PIXELS / 2) + k % 2 * 2;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        // Not swizzled. The sum goes on in the next pack, and the next eight columns after eight.
        const unsigned long long plain =
            (shared_address(windows) & 0x3ffff) / 16 | 1ull << 16 | 8ull << 32;
        start_multiply_add<false>(sums.at[0], describe(panel) + k % 4 * 2, plain, T());
#else
        const int lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
        unsigned left[4], right[4];
        load_matrices<false>(left, panel + 8 * (threadIdx.x / 32 * 16 + lane % 16) +
                                       ((k % 4 * 2 + high) ^ lane % 8));
#pragma unroll
        for (int n = 0; n < COLUMNS; n += 16) {
            load_matrices<false>(right, windows + n + 8 * high + lane % 8 + low);
            multiply_add(sums.at[0] + n / 2, left, right, T());
            multiply_add(sums.at[0] + n / 2 + 4, left, right + 2, T());
        }
#endif
    }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
    finish_products_but<0>();
    pin(sums.at);
}

template <typename From, typename T>
__global__ void __launch_bounds__(128, 3)
    pooled_stem(const From* __restrict__ frames, const Pack<T, 8>* __restrict__ weights,
                unsigned* __restrict__ out, Plan plan) {
    Pack<T, 8>* const panels = reinterpret_cast<Pack<T, 8>*>(shared_memory);
    Pack<T, 8>* const ring = panels + 4 * PANEL;
    const Split across = split(blockIdx.x, plan.strips), down = split(across.quotient, plan.bands);
    const Index frame = down.quotient, left = across.remainder * (COLUMNS - 2);
    const Index lines = (plan.height + 1) / 2, columns = (plan.width + 1) / 2;
    const Index pooled_lines = (lines + 1) / 2, pooled_columns = (columns + 1) / 2;
    const Index first = down.remainder * plan.band_lines,
                end = min(first + plan.band_lines, pooled_lines);
    const int lane = threadIdx.x % 32, quarter = lane % 4;

    wait_for_turn();
    for (int i = threadIdx.x; i < 4 * PANEL; i += 128)
        start_copy_or_zeros(panels + i, weights, i, true);
    end_stage();

    Sums<1, COLUMNS> sums;
    auto pair = [&](int n) {
        return bit_cast<unsigned>(convert<T>(Pack<float, 2>{sums(0, n), sums(1, n)}));
    };
    unsigned largest[COLUMNS / 4] = {};  // down each column, for two channels
#pragma unroll 1
    for (Index line = first - 3; line < end; ++line) {
        // The four lines that the pool's next line adds. The ring counts from the padding's top.
        const Index top = 4 * line + 9;
        Pack<From, 4> loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const unsigned at = threadIdx.x + 128 * i;
            const Index y = top - 3 + int(at / LINE_PIXELS),
                        x = 2 * left - 3 + int(at % LINE_PIXELS);
            const bool inside = (line + 1 < end) & (at < 4 * LINE_PIXELS) &
                                is_below(y, plan.height) & is_below(x, plan.width);
            loaded[i] = {From(0.f), From(0.f), From(0.f), From(1.f)};
#pragma unroll
            for (int c = 0; c < 3; ++c) {
                if (inside) loaded[i].at[c] = frames[plan.strides.at(frame, c, y, x)];
            }
        }

        if (line >= first) {
            convolve(sums, panels, ring, 4 * line);
#pragma unroll
            for (int n = 0; n < COLUMNS / 4; ++n) largest[n] = larger(largest[n], pair(n), T());
        }
        if (line >= first - 1) {
            if (is_below(2 * line + 1, lines)) convolve(sums, panels, ring, 4 * line + 2);
            else sums = {};
            unsigned before = 0;
            const Index start = (frame * pooled_lines + line) * pooled_columns + left / 2 + quarter;
#pragma unroll
            for (int n = 0; n < COLUMNS / 4; n += 2) {
                const Index column = left + 4 * n + 2 * quarter;
                const unsigned lower[] = {pair(n), pair(n + 1)};
                const unsigned even = larger(largest[n], lower[0], T());
                const unsigned odd =
                    column + 1 < columns ? larger(largest[n + 1], lower[1], T()) : 0;
                const unsigned previous = __shfl_sync(~0u, quarter == 3 ? before : odd,
                                                      lane - quarter + (quarter + 3) % 4);
                const unsigned result =
                    larger(larger(larger(previous, even, T()), odd, T()), 0, T());
                if (line >= first && column < columns && (column > left || left == 0)) {
                    out[32 * (start + 2 * n) + threadIdx.x / 4] = result;
                }
                before = odd, largest[n] = lower[0], largest[n + 1] = lower[1];
            }
        }

#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const unsigned at = threadIdx.x + 128 * i,
                           place = ((top + at / LINE_PIXELS) & (RING - 1)) * LINE_PIXELS +
                                   at % LINE_PIXELS;
            if (at < 4 * LINE_PIXELS)
                reinterpret_cast<Pack<T, 4>*>(ring)[place] = convert<T>(convert<float>(loaded[i]));
        }
        finish_stages_but<0>();
        publish();
    }
}
