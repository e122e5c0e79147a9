// gemm.cu's forward pass for a 3x3 convolution of 64 channels to 64, with a stride and a padding of
// one. Gathering its columns would read the input from L2 nine times, which takes three times as
// long as the product.
//
// Layout: dense NHWC. The frames are taken as one tall image, with a line of zeros before each. A
// tile is 28 of its lines by 8 pixels. Shared memory has a panel of weights for each tap, and then
// the tile with a rim of one pixel, as [pack][line][pixel]. The tile's result takes that place on
// its way out, as [line][pixel][pack]. If SUMMED, there is no skip or ReLU, and `totals` has a row
// for each warp.
//
// Threads: those of pixel_products.cuh, with a run for each line. They read and write whole packs,
// as memory would take three cycles for each 32 bytes of their sums. A block takes tile after tile,
// and fetches the next while it writes one. Two blocks take turns on a processor's tensor cores.

constexpr int LINES = 28, PITCH = 10, PLANE = (LINES + 2) * PITCH + 1;  // odd, for the banks
constexpr int PACKS = LINES / 2;                                        // of a thread's results

using Words = Pack<unsigned, 4>;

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

    // Where the thread's kth pack of the result goes, or below zero if nowhere.
    __device__ Index target(int k, Index width) const {
        const Index line = __shfl_sync(~0u, inside ? first_pixel : -8, 2 * k + threadIdx.x / 64 + 1);
        return left + Index(threadIdx.x / 8 % 8) < width ? 8 * line + Index(threadIdx.x % 64) : -1;
    }
};

// A result in shared memory. Pixels that a warp's sums hold use different banks.
__device__ inline Words* staged(unsigned pixel, unsigned pack) {
    return reinterpret_cast<Words*>(shared_memory) + 9 * PANEL + 8 * pixel + (pack ^ pixel % 8);
}

template <typename T, bool SUMMED>
__global__ void __launch_bounds__(128, 2)
    gemm_3x3(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ weights,
             const Pack<float, 2>* __restrict__ bias, const Words* __restrict__ skip,
             Words* __restrict__ out, Pack<double, 2>* __restrict__ totals, Plan plan) {
    Pack<T, 8>* const panels = reinterpret_cast<Pack<T, 8>*>(shared_memory);
    Pack<T, 8>* const planes = panels + 9 * PANEL;
    const int column = threadIdx.x / 8, pack = threadIdx.x % 8, pair = threadIdx.x / 4;
    auto own_pack_of_result = [&](int k) -> Words& { return staged(column, pack)[128 * k]; };
    auto own_pair = [&](int n) -> unsigned& {
        return staged(threadIdx.x % 4 * 2 + n % 2, pair / 4)[n / 2 * 64].at[pair % 4];
    };
    auto values_of = [](Words words) { return convert<float>(bit_cast<Pack<T, 8>>(words)); };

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
    Total own[8] = {};
    Index count = 0;

#pragma unroll 1
    for (Index tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
        Sums<1, 8 * LINES> sums;
#pragma unroll
        for (int i = 0; i < 4 * LINES; ++i) sums(i % 2, i / 2) = biases.at[i % 2];
        pin(sums.at);
        Index targets[PACKS];
#pragma unroll
        for (int k = 0; k < PACKS; ++k) targets[k] = place.target(k, plan.width);
        finish_stages_but<0>();
        publish();

        Words held[PACKS];  // the skip, and then the result
        if (has_skip) {
#pragma unroll
            for (int k = 0; k < PACKS; ++k) held[k] = skip[max(targets[k], Index(0))];
        }
        place = Place(plan, tile + gridDim.x);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (place.inside) prefetch(x + (8 * place.first_pixel + 16 * i + threadIdx.x / 32 * 4));
        }
        open_products();
#pragma unroll
        for (int i = 0; i < 9 * 4; ++i) {
            const int tap = i / 4, offset = i % 4 * 2 * PLANE + tap / 3 * PITCH + tap % 3;
            start_on_pixels(sums.at[0], panels + tap * PANEL, i % 4, planes, offset, PLANE, PITCH);
        }
        close_products();
        finish_products_but<0>();
        pin(sums.at);
        __syncthreads();
        if (has_skip) {
#pragma unroll
            for (int k = 0; k < PACKS; ++k) own_pack_of_result(k) = held[k];
            __syncthreads();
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
        __syncthreads();
#pragma unroll
        for (int k = 0; k < PACKS; ++k) held[k] = own_pack_of_result(k);
        if (SUMMED && tile == blockIdx.x) {  // the tile's first pixel that is in a frame
            const Words first = *staged(__shfl_sync(~0u, Place(plan, tile).inside, 1) ? 0 : 8, pack);
#pragma unroll
            for (int e = 0; e < 8; ++e) own[e].pivot = values_of(first).at[e];
        }
        __syncthreads();

        if (tile + gridDim.x < plan.tiles) fetch(place);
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
            if (column % 4 == 0) totals[64 * (4 * blockIdx.x + column / 4) + 8 * pack + e] = total;
        }
    }
}
