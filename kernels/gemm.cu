// A convolution as one matrix product: columns(x) * weights + skip. The channels of `side` continue
// the columns. FORWARD adds a bias, and may apply a ReLU, write its mask and sum the result's
// channels. BACKWARD takes the product as the gradient of a shifted tensor: it moves each pack back
// to its own frame, before the skip is added, and may apply a mask.
//
// Layout: the weights have a row for each output channel. A mask has a byte for each pack of the
// result, as [pack / 4][row][pack % 4]. A `halved` skip has every second line and pixel. `totals`
// has a row for each row of tiles, with each channel's sum and sum of squares.
//
// Threads: a block computes one Tile, or for the smallest tiles one Part of its sum. A thread
// writes whole packs.

enum Pass { FORWARD, BACKWARD };

struct Plan {
    Rows rows;
    Columns columns;
    Divisor column_tiles, parts;
    alignas(8) Index steps, out_packs, side_packs, halved, relu, has_fixed_weights;
    Strides side, skip, out;
    Shift unshift;
};

// A thread's part of the result: packs that lie 4 apart, in 2 * DOWN rows.
template <typename T, Pass PASS, int DOWN, int COLUMNS>
struct Results {
    static constexpr int HEIGHT = 2 * DOWN, WIDTH = COLUMNS / 32;
    const Plan& plan;
    const Index first_row, first_pack;
    Index outs[HEIGHT], skips[HEIGHT];  // where a row starts; -1 if it has no skip
    unsigned inside[HEIGHT];
    unsigned masks[HEIGHT][WIDTH];

    __device__ Results(const Plan& plan, Index first_row, Index first_pack)
        : plan(plan), first_row(first_row), first_pack(first_pack) {
#pragma unroll
        for (int m = 0; m < HEIGHT; ++m) {
            const Pixel p = plan.rows[row(m)];
            const Index skip = plan.skip.at(p.frame, p.y >> plan.halved, p.x >> plan.halved);
            outs[m] = plan.out.at(p) + first_pack;
            skips[m] = (p.y | p.x) & plan.halved ? -1 : skip + first_pack;
            inside[m] = p.exists * step_bits(p.time, plan.rows.num_segments.value);
        }
    }
    __device__ Index row(int m) const { return first_row + m / 2 * 64 + m % 2 * 8; }

    // Where a pack goes. One that leaves its clip stands for the zeros at the other end.
    struct Target {
        Index out, skip, mask;
        bool exists, in_clip, has_skip;
    };

    __device__ Target target(int m, int n) const {
        const Rows& rows = plan.rows;
        const Index pack = first_pack + 4 * n;
        const Index step = PASS == BACKWARD ? plan.unshift.step(pack) : 0;
        const bool exists = has_all(inside[m], PIXEL_BIT) & (pack < plan.out_packs);
        const bool in_clip = PASS == FORWARD || has_all(inside[m], step_bit(step));
        const Index frames = step - !in_clip * step * rows.num_segments.value;
        const Index mask = ((first_pack >> 2) + n) * rows.count + row(m);
        return {outs[m] + frames * plan.out.frame + 4 * n,
                skips[m] + frames * plan.skip.frame + 4 * n,
                4 * (mask + frames * (rows.height.value * rows.width.value)) + (first_pack & 3),
                exists,
                in_clip,
                bool(exists & (skips[m] >= 0))};
    }

    // Where a tile waits to be summed. Neighbouring rows use different banks.
    __device__ static Pack<T, 8>& kept(int row, int pack) {
        return reinterpret_cast<Pack<T, 8>*>(
            shared_memory)[row * COLUMNS / 8 + (pack ^ row % 2 * 4)];
    }

    // The sums start as the bias and the skip, which so arrive with the first steps.
    __device__ void begin(Sums<DOWN, COLUMNS>& sums, const Pack<float, 4>* bias,
                          const Pack<T, 8>* skip, const unsigned char* mask) {
        // Whole words, and no branch around a load: or each would wait for the one before.
        Pack<unsigned, 4> added[HEIGHT][WIDTH] = {};
        if (skip) {
#pragma unroll
            for (int i = 0; i < HEIGHT * WIDTH; ++i) {
                const Target to = target(i / WIDTH, i % WIDTH);
                added[i / WIDTH][i % WIDTH] =
                    reinterpret_cast<const Pack<unsigned, 4>*>(skip)[to.has_skip * to.skip];
            }
        }
#pragma unroll
        for (int i = 0; i < HEIGHT * WIDTH; ++i) {
            const Target to = target(i / WIDTH, i % WIDTH);
            if (PASS == BACKWARD)
                masks[i / WIDTH][i % WIDTH] = mask ? mask[to.exists * to.mask] : 255;
        }
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
            const Index pack = first_pack + 4 * n;
            const bool has_bias = bias && pack < plan.out_packs;
            const Pack<float, 4> halves[] = {load_or_zeros(bias, 2 * pack, has_bias),
                                             load_or_zeros(bias, 2 * pack + 1, has_bias)};
#pragma unroll
            for (int m = 0; m < HEIGHT; ++m) {
                Pack<float, 8> values = convert<float>(
                    bit_cast<Pack<T, 8>>(load_or_zeros(&added[m][n], 0, target(m, n).has_skip)));
                if (PASS == FORWARD) accumulate(values, bit_cast<Pack<float, 8>>(halves));
                sums.set_pack(m, n, values);
            }
        }
    }

    __device__ void finish(Sums<DOWN, COLUMNS>& sums, const Pack<T, 8>* skip, unsigned char* mask,
                           Pack<T, 8>* out, bool keeps) const {
        const float least = plan.relu ? 0 : bit_cast<float>(0xff800000);
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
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
                    for (int e = 0; e < 8; ++e) values.at[e] = max_or_nan(values.at[e], least);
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

    __device__ static Pack<double, 2> total(int column, int rows) {
        auto value = [&](int row) { return float(kept(row, column / 8).at[column % 8]); };
        Total total{value(0)};
#pragma unroll 16
        for (int row = 0; row < rows; ++row) total.add(value(row));
        return total.of(rows);
    }
};

// Groups on a processor. mma.sync needs registers for its operands too.
constexpr int AT_ONCE = HAS_WGMMA ? 4 : 3;

template <typename T, Pass PASS, int GROUPS, int DOWN, int COLUMNS, int STAGES>
__global__ void __launch_bounds__(128 * GROUPS, DOWN* COLUMNS > 128 ? 2 / GROUPS : AT_ONCE / GROUPS)
    gemm(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ side,
         const Pack<T, 8>* __restrict__ weights, const Pack<float, 4>* __restrict__ bias,
         const Pack<T, 8>* __restrict__ skip, unsigned char* __restrict__ mask,
         Pack<T, 8>* __restrict__ out, Pack<double, 2>* __restrict__ totals, Plan plan) {
    using Ours = Tile<T, GROUPS, DOWN, COLUMNS, STAGES, false>;
    constexpr int ROWS = Ours::ROWS, LINES = Ours::LINES;
    Ours tile;
    const Columns& columns = plan.columns;
    constexpr bool HAS_PARTS = PASS == FORWARD && ROWS == 64 && COLUMNS == 64;
    const Split block = HAS_PARTS ? split(blockIdx.x, plan.parts) : Split{Index(blockIdx.x), 0};
    const Part part(block.remainder, HAS_PARTS ? plan.parts.value : 1);
    const Split place = split(block.quotient, plan.column_tiles);
    const Index top = place.quotient * ROWS, left = place.remainder * COLUMNS;
    const Index all_packs = columns.packs + plan.side_packs, steps = plan.steps;

    Windows<ROWS / LINES> windows(columns, plan.rows, top + tile.line, LINES);
    const Index channel = left + channel_in(tile.line);
    Index pack = 8 * steps * part.own + tile.pack, channels_left = 8 * plan.out_packs - channel;
    const Pack<T, 8>* own_weights = weights + channel * all_packs + pack;

    // Finding a pack's way takes as long as the tensor cores take for a step. So the thread keeps
    // to it until the tap or the shift's group ends.
    const Pack<T, 8>* from = x;
    unsigned needs = NEVER;
    Index turn = 0;
    auto find_way = [&] {
        if (pack < columns.packs) {
            const Way way = columns.way(pack);
            from = x + way.offset, needs = way.needs, turn = pack + way.packs;
        } else if (pack < all_packs) {
#pragma unroll
            for (int i = 0; i < ROWS / LINES; ++i) {
                windows.starts[i] = plan.side.at(plan.rows[top + tile.line + i * LINES]);
            }
            from = side + (pack - columns.packs), needs = PIXEL_BIT, turn = all_packs;
        } else {
            needs = NEVER, channels_left = 0;
        }
    };
    auto start_rows = [&](int stage) {
        if (pack >= turn) find_way();
#pragma unroll
        for (int i = 0; i < ROWS / LINES; ++i) {
            start_copy_or_zeros(tile.own(stage, i * LINES), from, windows.starts[i],
                                has_all(windows.inside[i], needs));
        }
        pack += 8, from += 8;
    };
    auto start_weights = [&](int stage, Index channels) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i += LINES) {
            start_copy_or_zeros(tile.own(stage, ROWS + i), own_weights, channel_in(i) * all_packs,
                                channel_in(i) < channels);
        }
        own_weights += 8;
    };
    Results<T, PASS, DOWN, COLUMNS> results(plan, top + tile.sums.row(0),
                                            (left >> 3) + tile.pack % 4);

    // Fixed weights need not wait for the kernel before: a few steps come here, the rest to L2.
    const bool weights_go_first = PASS == FORWARD && plan.has_fixed_weights;
    if (weights_go_first) {
#pragma unroll 1
        for (int step = 0; step < min(steps, Index(Ours::AHEAD)); ++step)
            start_weights(step, pack + 8 * step < all_packs ? channels_left : 0);
        const Index lines = plan.out_packs * all_packs;  // of 128 bytes
#pragma unroll 1
        for (Index line = thread_index(); line < lines; line += Index(gridDim.x) * blockDim.x)
            prefetch(weights + 8 * line);
        if (bias && left + threadIdx.x < 8 * plan.out_packs)
            prefetch(bias + (left + threadIdx.x) / 4);
    }
    tile.begin(steps, [&](Index, int stage) {
        start_rows(stage);
        if (!weights_go_first) start_weights(stage, channels_left);
    });
    if (!part.is_last()) bias = nullptr, skip = nullptr;
    results.begin(tile.sums, bias, skip, mask);
    auto start = [&](Index, int stage) { start_rows(stage), start_weights(stage, channels_left); };
    tile.finish(steps, start, [](Index, int) {});
    part.join(tile.sums.at[0], tile.panels(STAGES));
    if (!part.is_last()) return;

    const bool is_summing = PASS == FORWARD && totals;
    if (is_summing) __syncthreads();  // the other group may still be reading the last stage
    results.finish(tile.sums, skip, mask, out, is_summing);
    if (!is_summing) return;
    __syncthreads();
    const Index channels = 8 * plan.out_packs, column = threadIdx.x;
    if (column < COLUMNS && left + column < channels) {
        totals[place.quotient * channels + left + column] =
            results.total(column, min(plan.rows.count - top, Index(ROWS)));
    }
}
