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

template <typename T>
__device__ inline void subtract(Pack<T, 8>* from, Pack<T, 8> pivot) {
    Pack<float, 8> values = convert<float>(*from);
#pragma unroll
    for (int e = 0; e < 8; ++e) values.at[e] -= convert<float>(pivot).at[e];
    *from = convert<T>(values);
}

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
    auto start = [&](Index step, int stage) {
#pragma unroll
        for (int i = 0; i < 64; i += LINES) {
            const Pixel pixel = plan.rows[row_of(step, i)];
            const Index window = columns.window(pixel);
            const Index first = plan.left.at(pixel) + left_pack;
#pragma unroll
            for (int m = 0; m < ROWS / 64; ++m) {
                start_copy_or_zeros(tile.own(stage, 64 * m + i), left, first + 8 * m,
                                    pixel.exists & has_left(m));
            }
#pragma unroll
            for (int n = 0; n < COLUMNS / 64; ++n) {
                start_copy_or_zeros(tile.own(stage, ROWS + 64 * n + i), x, window + ways[n].offset,
                                    columns.holds(pixel, ways[n], plan.rows));
            }
        }
    };
    tile.begin(steps, start);

    tile.sums = {};
    const bool is_summing = plan.summed && first_column == 0;
    Pack<float, 8> totals[ROWS / 64] = {};
    tile.finish(steps, start, [&](Index step, int stage) {
        if (plan.centred) {
#pragma unroll
            for (int panel = 0; panel < (ROWS + COLUMNS) / 64; ++panel) {
                const int n = panel < ROWS / 64 ? -1 : panel - ROWS / 64;
                const Pack<T, 8> pivot =
                    n < 0 ? load_or_zeros(left, left_pack + 8 * panel, has_left(panel))
                          : x[ways[n].offset];
#pragma unroll
                for (int i = 0; i < 64; i += LINES) {
                    if (row_of(step, i) < plan.rows.count)
                        subtract(tile.own(stage, 64 * panel + i), pivot);
                }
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
