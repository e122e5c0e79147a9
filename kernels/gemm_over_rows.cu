// The product that sums over pixels: left' * columns(x). It is a convolution's weight gradient, or
// with left = x a Gram matrix. It can also sum the channels of `left`.
//
// Layout: NHWC. The rows are cut into bands, and each band has a float32 matrix of
// its own in `partials`, followed by its sums. The host adds those up, in a fixed order.
//
// Threads: a block computes one Tile of one band. If `centred`, each thread takes the first row
// from the packs that it has copied, so that a mean far above the spread costs no digits.

struct Plan {
    Rows rows;
    Columns columns;
    Strides left;
    Divisor column_tiles, row_tiles;
    alignas(8) Index left_packs, band_steps, centred, summed;
};

// Of two pairs in half precision.
template <typename T>
__device__ inline unsigned difference(unsigned a, unsigned b, T) {
    const auto first = convert<float>(bit_cast<Pack<T, 2>>(a)),
               second = convert<float>(bit_cast<Pack<T, 2>>(b));
    const Pack<float, 2> both = {first.at[0] - second.at[0], first.at[1] - second.at[1]};
    return bit_cast<unsigned>(convert<T>(both));
}

#if __CUDA_ARCH__ >= 800
#define DIFFERENCE(T)                                                             \
    __device__ inline unsigned difference(unsigned a, unsigned b, T) {            \
        return bit_cast<unsigned>(__hsub2(bit_cast<T##2>(a), bit_cast<T##2>(b))); \
    }
DIFFERENCE(__half)
DIFFERENCE(__nv_bfloat16)
#endif

template <typename T, int GROUPS, int DOWN, int COLUMNS, int STAGES>
__global__ void __launch_bounds__(128 * GROUPS, DOWN* COLUMNS > 128 ? 2 / GROUPS
                                                : GROUPS > 1        ? 2
                                                                    : 3)
    gemm_over_rows(const Pack<T, 8>* __restrict__ left, const Pack<T, 8>* __restrict__ x,
                   float* __restrict__ partials, Plan plan) {
    using Ours = Tile<T, GROUPS, DOWN, COLUMNS, STAGES, true>;
    constexpr int ROWS = Ours::ROWS, LINES = Ours::LINES;
    Ours tile;
    const Columns& columns = plan.columns;
    const Split across = split(blockIdx.x, plan.column_tiles);
    const Split down = split(across.quotient, plan.row_tiles);
    const Index top = down.remainder * ROWS, first_column = across.remainder * COLUMNS;
    const Index first_row = down.quotient * plan.band_steps * 64;
    const Index steps = min(plan.band_steps, (plan.rows.count - first_row + 63) / 64);
    const Index left_pack = top / 8 + tile.pack;
    auto has_left = [&](int panel) { return left_pack + 8 * panel < plan.left_packs; };
    auto row_of = [&](Index step, int lines) { return first_row + 64 * step + tile.line + lines; };

    Way ways[COLUMNS / 64];
#pragma unroll
    for (int n = 0; n < COLUMNS / 64; ++n)
        ways[n] = columns.way(first_column / 8 + 8 * n + tile.pack);

    // A line's eight threads each work out one of its next eight rows, and tell the others.
    constexpr int ROWS_A_STEP = 64 / LINES, KNOWN_STEPS = 8 / ROWS_A_STEP;
    Index known_left = 0, known_start = 0;
    unsigned known_inside = 0;
    auto start = [&](Index step, int stage) {
        const int known = step & (KNOWN_STEPS - 1);
        if (!known) {
            const Index row = row_of(step, tile.pack * LINES);
            const Windows<1> window(columns, plan.rows, row, 0);
            known_left = plan.left.at(plan.rows[row]);
            known_start = window.starts[0], known_inside = window.inside[0];
        }
#pragma unroll
        for (int i = 0; i < ROWS_A_STEP; ++i) {
            const int lane = threadIdx.x % 32 - tile.pack + known * ROWS_A_STEP + i;
            const Index first = __shfl_sync(~0u, known_left, lane) + left_pack;
            const Index window = __shfl_sync(~0u, known_start, lane);
            const unsigned inside = __shfl_sync(~0u, known_inside, lane);
#pragma unroll
            for (int m = 0; m < ROWS / 64; ++m) {
                start_copy_or_zeros(tile.own(stage, 64 * m + i * LINES), left, first + 8 * m,
                                    has_all(inside, has_left(m) ? PIXEL_BIT : NEVER));
            }
#pragma unroll
            for (int n = 0; n < COLUMNS / 64; ++n) {
                start_copy_or_zeros(tile.own(stage, ROWS + 64 * n + i * LINES), x,
                                    window + ways[n].offset, has_all(inside, ways[n].needs));
            }
        }
    };
    tile.begin(steps, start);

    using Words = Pack<unsigned, 4>;
    constexpr int PANELS = (ROWS + COLUMNS) / 64;
    Words pivots[PANELS];
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        const int n = panel - ROWS / 64;
        pivots[panel] = load_or_zeros(reinterpret_cast<const Words*>(n < 0 ? left : x),
                                      n < 0 ? left_pack + 8 * panel : ways[max(n, 0)].offset,
                                      plan.centred && (n >= 0 || has_left(panel)));
    }
    tile.sums.clear();
    const bool is_summing = plan.summed && first_column == 0;
    Pack<float, 8> totals[ROWS / 64] = {};
    tile.finish(steps, start, [&](Index step, int stage) {
#pragma unroll
        for (int i = 0; i < 64; i += LINES) {
            if (!plan.centred || row_of(step, i) >= plan.rows.count) continue;
            auto own = [&](int panel) -> Words& {
                return *reinterpret_cast<Words*>(tile.own(stage, 64 * panel + i));
            };
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel) {
                Words words = own(panel);
#pragma unroll
                for (int e = 0; e < 4; ++e)
                    words.at[e] = difference(words.at[e], pivots[panel].at[e], T());
                own(panel) = words;
            }
        }
        if (is_summing) {
#pragma unroll
            for (int i = 0; i < ROWS; i += LINES) accumulate(totals[i / 64], *tile.own(stage, i));
        }
    });

    const Index height = 8 * plan.left_packs, width = 8 * columns.packs;
    partials += down.quotient * height * (width + plan.summed);
#pragma unroll
    for (int m = 0; m < 2 * DOWN; ++m) {
#pragma unroll
        for (int n = 0; n < COLUMNS / 4; n += 2) {
            const Index row = top + tile.sums.row(m),
                        column = first_column + 4 * n + tile.pack % 4 * 2;
            if (row < height && column < width) {
                const Pack<float, 2> pair = {tile.sums(m, n), tile.sums(m, n + 1)};
                *reinterpret_cast<Pack<float, 2>*>(partials + (row * width + column)) = pair;
            }
        }
    }
    if (!is_summing) return;

    float* const table = reinterpret_cast<float*>(shared_memory);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) {
        table[tile.line * ROWS + i / 8 * 64 + 8 * tile.pack + i % 8] = totals[i / 8].at[i % 8];
    }
    __syncthreads();
    for (int row = threadIdx.x; row < ROWS && top + row < height; row += 128 * GROUPS) {
        float total = 0;
#pragma unroll
        for (int line = 0; line < LINES; ++line) total += table[line * ROWS + row];
        partials[height * width + top + row] = total;
    }
}
