// gemm.cu's forward pass for a 3x3 convolution of 64 channels to 64, with a stride and a padding of
// one. Gathering its columns would read the input from L2 nine times, which takes three times as
// long as the product.
//
// Layout: dense NHWC. The frames are taken as one tall image, with a line of zeros before each. A
// tile is 28 of its lines by 8 pixels. Shared memory has a panel of weights for each tap, and then
// the tile with a rim of one pixel, as [pack][line][pixel]. If SUMMED, there is no skip or ReLU, and
// `totals` has a row for each block.
//
// Threads: those of pixel_products.cuh, with a run for each line. A block takes tile after tile,
// and fetches the next while it writes one. Two blocks take turns on a processor's tensor cores.

constexpr int LINES = 28, PITCH = 10, PLANE = (LINES + 2) * PITCH + 1;  // odd, for the banks

struct Plan {
    Divisor strips, period, num_segments;  // a period is a frame's lines and one of zeros
    alignas(8) Index frames, width, tiles, flipped, relu;
    Shift shift;
};

// Each lane knows one of a tile's lines, counting from its rim.
struct Place {
    Index left, first_pixel;
    unsigned inside;

    __device__ Place(const Plan& plan, Index tile) {
        const auto [band, strip] = split(tile, plan.strips);
        const Index line = band * LINES + threadIdx.x % 32;
        const auto [frame, y] = split(line, plan.period);
        const Index time = split(frame, plan.num_segments).remainder;
        left = 8 * strip, first_pixel = (line - frame - 1) * plan.width + left;
        inside = (y > 0 && frame < plan.frames) * step_bits(time, plan.num_segments.value);
    }

    // Calls use(n, pair, exists) for the thread's nth sums, with their pair of channels in `tensor`.
    // It counts bytes, since a wide multiplication would wait for the tensor cores.
    template <typename Pair, typename Use>
    __device__ void each_pixel(Pair* tensor, Index width, Use use) const {
        const int first = threadIdx.x % 4 * 2;
        const Index own_line = inside ? 128 * first_pixel : -1;
        const char* const own = reinterpret_cast<const char*>(tensor + 32 * first + threadIdx.x / 4);
#pragma unroll
        for (int line = 0; line < LINES; ++line) {
            const Index bytes = __shfl_sync(~0u, own_line, line + 1);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                use(2 * line + i, (Pair*)(own + bytes) + 32 * i,
                    (bytes >= 0) & (left + first + i < width));
            }
        }
    }
};

template <typename T, bool SUMMED>
__global__ void __launch_bounds__(128, 2)
    gemm_3x3(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ weights,
             const Pack<float, 2>* __restrict__ bias, const unsigned* __restrict__ skip,
             unsigned* __restrict__ out, Pack<double, 2>* __restrict__ totals, Plan plan) {
    Pack<T, 8>* const panels = reinterpret_cast<Pack<T, 8>*>(shared_memory);
    Pack<T, 8>* const planes = panels + 9 * PANEL;
    const int column = threadIdx.x / 8, pack = threadIdx.x % 8;  // that it copies
    const int pair = threadIdx.x / 4;                            // that it holds

    auto channel = [](unsigned both, int m) {
        return convert<float>(bit_cast<Pack<T, 2>>(both)).at[m];
    };
    auto fetch = [&](const Place& place) {
        const Index step = plan.shift.step(pack);
        const Index offset = step * (plan.period.value - 1) * plan.width + column - 1;
        const unsigned needs = is_below(place.left + column - 1, plan.width) ? step_bit(step) : NEVER;
#pragma unroll
        for (int line = 0; line < LINES + 2; ++line) {
            const Index at = 8 * (__shfl_sync(~0u, place.first_pixel, line) + offset) + pack;
            const bool wanted = has_all(__shfl_sync(~0u, place.inside, line), needs);
            if (column < PITCH)
                start_copy_or_zeros(planes + pack * PLANE + line * PITCH + column, x, at, wanted);
        }
        end_stage();
    };

    Place place(plan, blockIdx.x);
    wait_for_turn();
#pragma unroll 4
    for (int i = 0; i < 9 * 4; ++i) {
        const int tap = plan.flipped ? 8 - i / 4 : i / 4;
        start_copy_or_zeros(own_pack(panels) + 128 * i, weights,
                            8 * (9 * paired_channel(i % 4 * 16 + column) + tap) + pack, true);
    }
    fetch(place);
    const Pack<float, 2> biases = load_or_zeros(bias, pair, bias);
    const float least = plan.relu ? 0 : bit_cast<float>(0xff800000);
    const bool has_skip = !SUMMED && skip;
    Total own[2] = {};
    unsigned pivots = 0;
    Index count = 0;

#pragma unroll 1
    for (Index tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
        Sums<1, 8 * LINES> sums;
#pragma unroll
        for (int i = 0; i < 4 * LINES; ++i) sums(i % 2, i / 2) = biases.at[i % 2];
        pin(sums.at);
        finish_stages_but<0>();
        publish();
        open_products();
#pragma unroll
        for (int i = 0; i < 9 * 4; ++i) {
            const int tap = i / 4, offset = i % 4 * 2 * PLANE + tap / 3 * PITCH + tap % 3;
            start_on_pixels(sums.at[0], panels + tap * PANEL, i % 4, planes, offset, PLANE, PITCH);
        }
        close_products();
        unsigned added[2 * LINES];
        if (has_skip) {
            place.each_pixel(skip, plan.width, [&](int n, const unsigned* from, bool exists) {
                added[n] = load_or_zeros(from, 0, exists);
            });
        }
        finish_products_but<0>();
        pin(sums.at);
        __syncthreads();

        const Place next(plan, tile + gridDim.x);
        if (tile + gridDim.x < plan.tiles) fetch(next);
        if (has_skip) {
#pragma unroll
            for (int i = 0; i < 4 * LINES; ++i) sums(i % 2, i / 2) += channel(added[i / 2], i % 2);
        }
        auto result = [&](int n) {
            Pack<float, 2> values = {sums(0, n), sums(1, n)};
            if (!SUMMED) values = {max_or_nan(values.at[0], least), max_or_nan(values.at[1], least)};
            return bit_cast<unsigned>(convert<T>(values));
        };
        if (SUMMED && tile == blockIdx.x) {  // from the tile's first pixel that is in a frame
            const unsigned first = __shfl_sync(~0u, place.inside, 1) ? result(0) : result(2);
            pivots = __shfl_sync(~0u, first, threadIdx.x % 32 / 4 * 4);
            own[0].pivot = channel(pivots, 0), own[1].pivot = channel(pivots, 1);
        }
        place.each_pixel(out, plan.width, [&](int n, unsigned* to, bool exists) {
            const unsigned both = result(n), counted = exists ? both : pivots;
            if (exists) *to = both;
            if (SUMMED) own[0].add(channel(counted, 0)), own[1].add(channel(counted, 1));
            count += exists;
        });
        place = next;
    }

    if constexpr (SUMMED) {
#pragma unroll
        for (int m = 0; m < 2; ++m) {
            Pack<double, 2> total = own[m].of(count);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                total.at[i % 2] += __shfl_xor_sync(~0u, total.at[i % 2], i / 2 + 1);
            if (threadIdx.x % 4 == 0) totals[64 * blockIdx.x + 2 * pair + m] = total;
        }
    }
}
