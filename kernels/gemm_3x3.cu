// gemm.cu's forward pass for a 3x3 convolution of 64 channels to 64, with a stride and a padding of
// one. Gathering its columns would read the input from L2 nine times, which takes twice as long.
//
// Layout: dense NHWC. The frames are taken as one tall image, with a line of zeros before each. A
// tile is 28 of its lines by 8 pixels. Shared memory has a panel of weights for each tap, and then
// two buffers for each group. One holds a tile with a rim of one pixel, and later its result on the
// way out, with each pixel's packs as in a panel's line. If SUMMED, there is no bias, skip or ReLU,
// and `totals` has a row for each warp.
//
// Threads: two groups as in pixel_products.cuh, with a run for each line. Each takes tile after
// tile, and writes one while the other group has the tensor cores. A warp holds only 32 bytes of a
// pixel, which is slow to read and write, so the skip and the result pass through the buffer.

constexpr int LINES = 28, PITCH = 10, BUFFER = ((LINES + 2) * PITCH + 7) / 8 * 64;
constexpr int PACKS = LINES / 2;  // of a thread's results

using Words = Pack<unsigned, 4>;

struct Plan {
    Divisor strips, period, num_segments;  // a period is a frame's lines and one of zeros
    alignas(8) Index frames, width, pairs_of_tiles, flipped, relu;
    Shift shift;
};

// Barriers 1 and 2 are each a group's own. Through 3 and 4 they take turns: left alone, both would
// multiply at once, and then both write.
struct Group {
    const int number = own_group();
#ifdef __CUDACC__
    __device__ void sync() const { asm volatile("bar.sync %0, 128;" ::"r"(1 + number) : "memory"); }
    __device__ void take_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(3 + number)); }
    __device__ void end_turn() const { asm volatile("bar.arrive %0, 256;" ::"r"(4 - number)); }
#else
    void sync() const { __syncthreads(); }
    void take_turn() const {}
    void end_turn() const {}
#endif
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

    // Where the thread's kth pack of the result goes, or below zero if nowhere.
    __device__ Index target(int k, Index width) const {
        const int own = threadIdx.x % 64, line = 2 * k + threadIdx.x / 64 % 2 + 1;
        const Index first = __shfl_sync(~0u, inside ? first_pixel : -8, line);
        return left + own / 8 < width ? 8 * first + own : -1;
    }
};

template <typename P>
__device__ inline P* pack_of(P* buffer, unsigned pixel, unsigned pack) {
    return buffer + 8 * pixel + (pack ^ pixel % 8);
}

template <typename T, bool SUMMED>
__global__ void __launch_bounds__(256, 1)
    gemm_3x3(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ weights,
             const Pack<float, 2>* __restrict__ bias, const Words* __restrict__ skip,
             Words* __restrict__ out, Pack<double, 2>* __restrict__ totals, Plan plan) {
    const Group group;
    const int column = threadIdx.x / 8 % 16, pack = threadIdx.x % 8, pair = threadIdx.x / 4 % 32;
    Pack<T, 8>* const panels = reinterpret_cast<Pack<T, 8>*>(shared_memory);
    auto buffer = [&](int round) {
        return panels + 9 * PANEL + (2 * group.number + (round & 1)) * BUFFER;
    };
    auto tile_of = [&](int round) {
        return 2 * (blockIdx.x + round * Index(gridDim.x)) + group.number;
    };
    auto values_of = [](Words words) { return convert<float>(bit_cast<Pack<T, 8>>(words)); };

    auto fetch = [&](int round) {
        const Place place(plan, tile_of(round));
        const Index step = plan.shift.step(pack);
        const Index offset = step * (plan.period.value - 1) * plan.width + column - 1;
        const bool has_column = is_below(place.left + column - 1, plan.width);
        const unsigned needs = has_column ? step_bit(step) : NEVER;
#pragma unroll
        for (int line = 0; line < LINES + 2; ++line) {
            const Index at = 8 * (__shfl_sync(~0u, place.first_pixel, line) + offset) + pack;
            const bool wanted = has_all(__shfl_sync(~0u, place.inside, line), needs);
            Pack<T, 8>* const to = pack_of(buffer(round), line % 4 * PITCH + column, pack);
            if (column < PITCH) start_copy_or_zeros(to + line / 4 * 32 * PITCH, x, at, wanted);
        }
        end_stage();
    };

    const int rounds = (plan.pairs_of_tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
    wait_for_turn();
#pragma unroll 2
    for (int i = 0; i < 9 * 2; ++i) {
        const int tap = plan.flipped ? 8 - i / 2 : i / 2, line = i % 2 * 32 + threadIdx.x / 8;
        start_copy_or_zeros(own_pack(panels) + 256 * i, weights,
                            8 * (9 * paired_channel(line) + tap) + pack, true);
    }
#pragma unroll 1
    for (int round = 0; round < 2; ++round) fetch(round);
    const Pack<float, 2> biases = load_or_zeros(bias, pair, !SUMMED && bias);
    const float least = plan.relu ? 0 : bit_cast<float>(0xff800000);
    const bool has_skip = !SUMMED && skip;
    Total own[8] = {};
    Index count = 0;
    finish_stages_but<1>();
    publish();
    if (group.number) group.end_turn();

#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        const Place place(plan, tile_of(round));
        Index targets[PACKS];
#pragma unroll
        for (int k = 0; k < PACKS; ++k) targets[k] = place.target(k, plan.width);
        Words held[PACKS];  // the skip, and then the result
        if (has_skip) {
#pragma unroll
            for (int k = 0; k < PACKS; ++k) held[k] = skip[max(targets[k], Index(0))];
        }
        Sums<1, 8 * LINES> sums;
#pragma unroll
        for (int i = 0; i < 4 * LINES; ++i) sums(i % 2, i / 2) = biases.at[i % 2];
        pin(sums.at);

        group.take_turn();
        open_products();
#pragma unroll
        for (int i = 0; i < 9 * 4; ++i) {
            const int tap = i / 4, k = i % 4, offset = 8 * (tap / 3 * PITCH + tap % 3) + 2 * k;
            start_on_pixels<true>(sums.at[0], panels + tap * PANEL, k, buffer(round), offset,
                                  8 * PITCH);
        }
        close_products();
        if (!group.number || round + 1 < rounds) group.end_turn();
        finish_products_but<0>();
        pin(sums.at);
        group.sync();

        auto staged = [&](int pixel, int pack) {
            return pack_of(reinterpret_cast<Words*>(buffer(round)), pixel, pack);
        };
        auto own_pair = [&](int n) -> unsigned& {
            return staged(threadIdx.x % 4 * 2 + n % 2, pair / 4)[n / 2 * 64].at[pair % 4];
        };
        if (has_skip) {
#pragma unroll
            for (int k = 0; k < PACKS; ++k) staged(column, pack)[128 * k] = held[k];
            group.sync();
#pragma unroll
            for (int n = 0; n < 2 * LINES; ++n) {
                const Pack<float, 2> added = convert<float>(bit_cast<Pack<T, 2>>(own_pair(n)));
                sums(0, n) += added.at[0], sums(1, n) += added.at[1];
            }
        }
#pragma unroll
        for (int n = 0; n < 2 * LINES; ++n) {
            Pack<float, 2> both = {sums(0, n), sums(1, n)};
            if (!SUMMED) both = {max_or_nan(both.at[0], least), max_or_nan(both.at[1], least)};
            own_pair(n) = bit_cast<unsigned>(convert<T>(both));
        }
        group.sync();
#pragma unroll
        for (int k = 0; k < PACKS; ++k) held[k] = staged(column, pack)[128 * k];
        if (SUMMED && round == 0) {  // the tile's first pixel that is in a frame
            const Words first = *staged(__shfl_sync(~0u, place.inside, 1) ? 0 : 8, pack);
#pragma unroll
            for (int e = 0; e < 8; ++e) own[e].pivot = values_of(first).at[e];
        }
        finish_stages_but<0>();
        fence_for_products();
        group.sync();

        if (round + 2 < rounds) fetch(round + 2);
#pragma unroll
        for (int k = 0; k < PACKS; ++k) {
            if (targets[k] < 0) continue;
            out[targets[k]] = held[k];
            if constexpr (SUMMED) {
                ++count;
#pragma unroll
                for (int e = 0; e < 8; ++e) own[e].add(values_of(held[k]).at[e]);
            }
        }
    }

    if constexpr (SUMMED) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
            Pack<double, 2> total = own[e].of(count);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                total.at[i % 2] += __shfl_xor_sync(~0u, total.at[i % 2], 8 << i / 2);
            if (column % 4 == 0) totals[thread_index() / 32 * 64 + 8 * pack + e] = total;
        }
    }
}
