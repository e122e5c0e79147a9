// The 7x7 convolution of a ResNet's stem to 64 channels, a line at a time and never written.
//
// Layout: the frames have any strides. Shared memory has a ring of the frame's lines with four
// values a pixel: the colours, and a one for the bias. A step of two pixels is then one pack, so
// the windows along a line are a matrix as they lie. The weights' four panels come after the ring,
// since compute-sanitizer counts those windows as if they did not overlap, past the last line.
//
// Threads: a block takes a band of the max-pool's lines, in a strip of 128 of the convolution's
// columns. Strips overlap by two. A thread holds the sums of pixel_products.cuh, and pools them in
// its registers.

constexpr int CHANNELS = 64, COLUMNS = 128, WINDOWS = COLUMNS / 8;  // WINDOWS are a thread's
constexpr int RING = 16, LINE_PIXELS = 2 * COLUMNS + 8;

struct Plan {
    Divisor strips, bands;
    alignas(8) Index band_lines, height, width;
    ImageStrides strides;
};

// The ring counts from the padding's top.
template <typename T>
__device__ inline Pack<T, 8>* ring_line(int line) {
    return reinterpret_cast<Pack<T, 8>*>(shared_memory) + (line & (RING - 1)) * (LINE_PIXELS / 2);
}

template <typename T>
__device__ inline Pack<T, 8>* weight_panels() {
    static_assert(RING * LINE_PIXELS / 2 % 64 == 0, "a swizzle starts at a multiple of 64 packs");
    return ring_line<T>(0) + RING * LINE_PIXELS / 2;
}

// One line of the convolution, from the ring's seven lines from `top` on.
template <typename T>
__device__ inline void convolve(Sums<1, COLUMNS>& sums, int top) {
    sums.clear();
    pin(sums.at);
    open_products();
#pragma unroll
    for (int k = 0; k < 14; ++k) {
        start_on_pixels<false>(sums.at[0], weight_panels<T>() + k / 4 * PANEL, k % 4,
                               ring_line<T>(top + k / 2), k % 2 * 2, 8);
    }
    close_products();
    finish_products_but<0>();
    pin(sums.at);
}

// A thread's share of four lines of the ring: two pixels of each, and one of the eight at their
// ends.
struct Pixels {
    static constexpr int COUNT = 9;
    __device__ static int line(int i) { return i < 8 ? i / 2 : threadIdx.x / 8; }
    __device__ static int column(int i) {
        return i < 8 ? i % 2 * 128 + threadIdx.x : 256 + threadIdx.x % 8;
    }
    __device__ static bool exists(int i) { return i < 8 || threadIdx.x < 32; }
};

struct Band {
    const Plan& plan;
    Index frame, strip, left, lines, columns, pooled_lines, pooled_columns, first, end;
    const int lane = threadIdx.x % 32, quarter = lane % 4;
    unsigned present = 0, owned = 0;  // a bit for each of the thread's columns

    __device__ Band(const Plan& plan) : plan(plan) {
        const Split across = split(blockIdx.x, plan.strips);
        const Split down = split(across.quotient, plan.bands);
        frame = down.quotient, strip = across.remainder, left = strip * (COLUMNS - 2);
        lines = (plan.height + 1) / 2, columns = (plan.width + 1) / 2;
        pooled_lines = (lines + 1) / 2, pooled_columns = (columns + 1) / 2;
        first = down.remainder * plan.band_lines, end = min(first + plan.band_lines, pooled_lines);
#pragma unroll 1
        for (int n = 0; n < 2 * WINDOWS; ++n) {
            present |= unsigned(column(n) < columns) << n, owned |= unsigned(owns(column(n))) << n;
        }
    }

    // Of the thread's nth sum.
    __device__ Index column(int n) const { return left + n / 2 * 8 + 2 * quarter + n % 2; }
    __device__ bool has_sum(int n) const { return present >> n & 1; }
    __device__ bool owns_sum(int n) const { return owned >> n & 1; }
    __device__ bool owns(Index column) const {
        return column < columns && (column >= left + 2 || left == 0);
    }
    // The convolution's lines that a line of the pool adds. The band's first also has one above it.
    __device__ Index first_under(Index line) const {
        return max(max(2 * line, 2 * first - 1), Index(0));
    }
    __device__ Index end_under(Index line) const { return min(2 * line + 2, lines); }
    // The pool's pixel around the strip's first column.
    __device__ Index pooled(Index line) const {
        return (frame * pooled_lines + line) * pooled_columns + left / 2;
    }

    // What a thread holds for the column before its even one.
    template <typename Value>
    __device__ Value from_the_left(Value odd, Value odd_before) const {
        return __shfl_sync(~0u, quarter == 3 ? odd_before : odd,
                           lane - quarter + (quarter + 3) % 4);
    }

    // Calls work(line) for the pool's lines, from three before the band. The ring has the pixels
    // for the convolution's lines under each.
    // store(line) follows for the band's own lines, after the barrier, which would wait for it.
    template <typename From, typename T, typename Work, typename Store>
    __device__ void sweep(const From* frames, const Pack<T, 8>* weights, Work work,
                          Store store) const {
        for (int i = threadIdx.x; i < 4 * PANEL; i += 128)
            start_copy_or_zeros(weight_panels<T>() + i, weights, i, true);
        end_stage();
#pragma unroll 1
        for (Index line = first - 3; line < end; ++line) {
            const Index top = 4 * line + 9;  // of the four lines that the pool's next line adds
            Pack<From, 4> loaded[Pixels::COUNT];
#pragma unroll
            for (int i = 0; i < Pixels::COUNT; ++i) {
                const Index y = top - 3 + Pixels::line(i), x = 2 * left - 3 + Pixels::column(i);
                const bool inside = (line + 1 < end) & Pixels::exists(i) &
                                    is_below(y, plan.height) & is_below(x, plan.width);
                loaded[i] = {From(0.f), From(0.f), From(0.f), From(1.f)};
#pragma unroll
                for (int c = 0; c < 3; ++c) {
                    if (inside) loaded[i].at[c] = frames[plan.strides.at(frame, c, y, x)];
                }
            }
            work(line);
#pragma unroll
            for (int i = 0; i < Pixels::COUNT; ++i) {
                auto* const to = reinterpret_cast<Pack<T, 4>*>(ring_line<T>(top + Pixels::line(i)));
                if (Pixels::exists(i))
                    to[Pixels::column(i)] = convert<T>(convert<float>(loaded[i]));
            }
            finish_stages_but<0>();
            publish();
            if (line >= first) store(line);
        }
    }
};
