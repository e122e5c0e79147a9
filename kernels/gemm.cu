// A convolution as one matrix product: columns(x) * weights + skip. The channels of `side` continue
// the columns. FORWARD adds a bias, and may apply a ReLU, write its mask and sum the result's
// channels. BACKWARD takes the product as the gradient of a shifted tensor: it moves each pack back
// to its own frame, before the skip is added, and may apply a mask.
//
// Layout: the weights have a row for each output channel. A mask has a byte for each pack of the
// result, as [pack / 4][row][pack % 4]. A `halved` skip has every second line and pixel. `totals`
// has a row for each row of tiles, with each channel's sum and sum of squares.
//
// Threads: a block computes one Tile, and a thread writes whole packs of it.

enum Pass { FORWARD, BACKWARD };

struct Plan {
    Rows rows;
    Columns columns;
    Divisor column_tiles;
    alignas(8) Index out_packs, side_packs, halved, relu;
    Strides side, skip, out;
    Shift unshift;
};

// A thread's part of the result: packs that lie 4 apart, in 2 * DOWN rows.
template <typename T, Pass PASS, int DOWN, int COLUMNS>
struct Results {
    static constexpr int HEIGHT = 2 * DOWN, WIDTH = COLUMNS / 32;
    const Plan& plan;
    Index first_row, first_pack;
    unsigned char masks[HEIGHT][WIDTH];

    // Where a pack goes. One that leaves its clip stands for the zeros at the other end.
    struct Target {
        Index out, skip, mask;
        bool exists, in_clip, has_skip;
    };

    __device__ Target target(int m, int n) const {
        const Index row = first_row + m / 2 * 64 + m % 2 * 8, pack = first_pack + 4 * n;
        const Rows& rows = plan.rows;
        const Pixel p = rows[row];
        const Index step = PASS == BACKWARD ? plan.unshift.step(pack) : 0;
        const bool exists = p.exists & (pack < plan.out_packs);
        const bool in_clip = PASS == FORWARD || rows.in_clip(p, step);
        const Index frames = step * (in_clip ? 1 : 1 - rows.num_segments.value);
        const Index skip = plan.skip.at(p.frame, p.y >> plan.halved, p.x >> plan.halved);
        const Index mask = ((first_pack >> 2) + n) * rows.count + row;
        return {plan.out.at(p) + frames * plan.out.frame + pack,
                skip + frames * plan.skip.frame + pack,
                4 * (mask + frames * (rows.height.value * rows.width.value)) + (first_pack & 3),
                exists,
                in_clip,
                exists && !((p.y | p.x) & plan.halved)};
    }

    // Where a tile waits to be summed. Neighbouring rows use different banks.
    __device__ static Pack<T, 8>& kept(int row, int pack) {
        return reinterpret_cast<Pack<T, 8>*>(
            shared_memory)[row * COLUMNS / 8 + (pack ^ row % 2 * 4)];
    }

    // The sums start as the skip, which so arrives with the first steps and needs no registers.
    __device__ void begin(Sums<DOWN, COLUMNS>& sums, const Pack<T, 8>* skip,
                          const unsigned char* mask) {
        Pack<T, 8> added[HEIGHT][WIDTH] = {};
        if (skip) {
#pragma unroll
            for (int i = 0; i < HEIGHT * WIDTH; ++i) {
                const Target to = target(i / WIDTH, i % WIDTH);
                added[i / WIDTH][i % WIDTH] = load_or_zeros(skip, to.skip, to.has_skip);
            }
        }
#pragma unroll
        for (int i = 0; i < HEIGHT * WIDTH; ++i) {
            const Target to = target(i / WIDTH, i % WIDTH);
            if (PASS == BACKWARD)
                masks[i / WIDTH][i % WIDTH] = mask && to.exists ? mask[to.mask] : 255;
        }
#pragma unroll
        for (int i = 0; i < HEIGHT * WIDTH; ++i) {
            sums.set_pack(i / WIDTH, i % WIDTH, convert<float>(added[i / WIDTH][i % WIDTH]));
        }
    }

    __device__ void finish(Sums<DOWN, COLUMNS>& sums, const Pack<float, 4>* bias,
                           const Pack<T, 8>* skip, unsigned char* mask, Pack<T, 8>* out,
                           bool keeps) const {
        const float least = plan.relu ? 0 : bit_cast<float>(0xff800000);
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
            const Index pack = first_pack + 4 * n;
            const bool has_bias = PASS == FORWARD && bias && pack < plan.out_packs;
            const Pack<float, 4> halves[] = {load_or_zeros(bias, 2 * pack, has_bias),
                                             load_or_zeros(bias, 2 * pack + 1, has_bias)};
#pragma unroll
            for (int m = 0; m < HEIGHT; ++m) {
                const Target to = target(m, n);
                Pack<float, 8> values = sums.pack(m, n);
                if constexpr (PASS == BACKWARD) {
                    if (!to.in_clip)
                        values = convert<float>(load_or_zeros(skip, to.skip, skip && to.has_skip));
                    values = keep(values, masks[m][n]);
                } else {
#pragma unroll
                    for (int e = 0; e < 8; ++e) {
                        values.at[e] = max_or_nan(values.at[e] + halves[e / 4].at[e % 4], least);
                    }
                    if (mask) {
                        unsigned passed = 0;
#pragma unroll
                        for (int e = 0; e < 8; ++e) passed |= values.at[e] <= 0 ? 0 : 1 << e;
                        if (to.exists) mask[to.mask] = passed;
                    }
                }
                const Pack<T, 8> result = convert<T>(values);
                if (to.exists) out[to.out] = result;
                if (keeps) kept(sums.row(m), 4 * n + threadIdx.x % 4) = result;
            }
        }
    }

    // Of distances from the first row, so that a mean far above the spread costs no digits.
    __device__ static Pack<double, 2> total(int column, int rows) {
        auto value = [&](int row) { return float(kept(row, column / 8).at[column % 8]); };
        const float pivot = value(0);
        float distances = 0, squares = 0;
#pragma unroll 16
        for (int row = 0; row < rows; ++row) {
            const float distance = value(row) - pivot;
            distances += distance, squares += distance * distance;
        }
        const double sum = distances + double(rows) * pivot;
        return {sum, squares + (sum + distances) * pivot};
    }
};

template <typename T, Pass PASS, int GROUPS, int DOWN, int COLUMNS, int STAGES>
__global__ void __launch_bounds__(128 * GROUPS, DOWN* COLUMNS > 128 ? 2 / GROUPS : 4 / GROUPS)
    gemm(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ side,
         const Pack<T, 8>* __restrict__ weights, const Pack<float, 4>* __restrict__ bias,
         const Pack<T, 8>* __restrict__ skip, unsigned char* __restrict__ mask,
         Pack<T, 8>* __restrict__ out, Pack<double, 2>* __restrict__ totals, Plan plan) {
    using Ours = Tile<T, GROUPS, DOWN, COLUMNS, STAGES, false>;
    constexpr int ROWS = Ours::ROWS, LINES = Ours::LINES;
    Ours tile;
    const Columns& columns = plan.columns;
    const Split place = split(blockIdx.x, plan.column_tiles);
    const Index top = place.quotient * ROWS, left = place.remainder * COLUMNS;
    const Index all_packs = columns.packs + plan.side_packs, steps = (all_packs + 7) >> 3;

    Windows<ROWS / LINES> windows(columns, plan.rows, top + tile.line, LINES);
    const Index channel = left + channel_in(tile.line);
    auto start = [&](Index step, int stage) {
        const Index pack = 8 * step + tile.pack;
        if (8 * step == columns.packs) {
            x = side;
#pragma unroll
            for (int i = 0; i < ROWS / LINES; ++i) {
                windows.starts[i] = plan.side.at(plan.rows[top + tile.line + i * LINES]);
            }
        }
        const Way way = columns.way(pack);
        const bool is_side = pack >= columns.packs, exists = pack < all_packs;
        const unsigned holding = !exists ? 0 : is_side ? windows.existing() : windows.holding(way);
        const Pack<T, 8>* const from = x + (is_side ? pack - columns.packs : way.offset);
#pragma unroll
        for (int i = 0; i < ROWS / LINES; ++i) {
            start_copy_or_zeros(tile.own(stage, i * LINES), from, windows.starts[i],
                                holding & 1 << i);
        }
        const Index channels = exists ? 8 * plan.out_packs - channel : 0;
#pragma unroll
        for (int i = 0; i < COLUMNS; i += LINES) {
            start_copy_or_zeros(tile.own(stage, ROWS + i), weights + (channel * all_packs + pack),
                                channel_in(i) * all_packs, channel_in(i) < channels);
        }
    };
    Results<T, PASS, DOWN, COLUMNS> results{plan, top + tile.sums.row(0),
                                            (left >> 3) + tile.pack % 4};
    tile.begin(steps, start);
    results.begin(tile.sums, skip, mask);
    tile.finish(steps, start, [](Index, int) {});
    const bool is_summing = PASS == FORWARD && totals;
    if (is_summing) __syncthreads();  // the other group may still be reading the last stage
    results.finish(tile.sums, bias, skip, mask, out, is_summing);
    if (!is_summing) return;
    __syncthreads();
    const Index channels = 8 * plan.out_packs, column = threadIdx.x;
    if (column < COLUMNS && left + column < channels) {
        totals[place.quotient * channels + left + column] =
            results.total(column, min(plan.rows.count - top, Index(ROWS)));
    }
}
