// Layout: the columns are [image][window row][window column][channel][tap row][tap column]. An
// image is [plane][row][column][depth]: NCHW has C planes of depth 1, and NHWC one plane of depth
// C.

// Threads: one for each pack of the columns. This handles any windows, but is fast only if whole
// packs lie side by side in the image too. Widths in `across` then count packs. With a DEPTH, the
// image is NHWC, and a thread takes that many packs and sorts them by channel.
template <typename Word, int N, int DEPTH>
__global__ void im2col_direct(const Pack<Word, N>* __restrict__ x, Pack<Word, N>* __restrict__ cols,
                              Index threads, Axis down, Axis across, Divisor planes,
                              ImageStrides strides) {
    const Index i = thread_index();
    if (i >= threads) return;
    const auto [tap_line, tap_column] = split(i, across.taps);
    const auto [patch, tap_row] = split(tap_line, down.taps);
    const auto [window, plane] = split(patch, planes);
    const auto [window_line, window_column] = split(window, across.windows);
    const auto [image, window_row] = split(window_line, down.windows);
    const Index row = down.pixel(window_row, tap_row);
    const Index column = across.pixel(window_column, tap_column);

    const bool inside = down.holds(row) && across.holds(column);
    const Index source = inside ? strides.at(image, plane, row, column) * DEPTH : 0;
    Pack<Word, N> mixed[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) mixed[k] = load_or_zeros(x, source + k, inside);
    const Index patch_packs = down.taps.value * across.taps.value;
#pragma unroll
    for (int channel = 0; channel < DEPTH; ++channel) {
        Pack<Word, N> sorted;
#pragma unroll
        for (int e = 0; e < N; ++e) {
            sorted.at[e] = mixed[(e * DEPTH + channel) / N].at[(e * DEPTH + channel) % N];
        }
        cols[i + (patch * (DEPTH - 1) + channel) * patch_packs] = sorted;
    }
}

struct Tile {
    Divisor plane_tiles, column_tiles, row_tiles;
    Divisor rows, row_packs;  // the part of a plane that its windows lie on
    Divisor taps, run;        // a window's elements in one channel, and in all of the tile's
    alignas(8) Index planes, window_rows, window_columns;  // the most that a tile covers
    alignas(8) Index row_pitch, plane_pitch;               // in shared memory, as are the steps
    // An element lies one step after the last, and further ones if it starts something new.
    alignas(8) Index step, tap_row_step, channel_step, window_step;
};

// Threads: a block copies the pixels under a tile of windows to shared memory, in packs of IN and
// with the padding filled in. Then each thread takes one pack of OUT in the tile's first row of
// windows, works out once where its elements come from, and repeats that for the rows below.
template <typename Word, int IN, int OUT>
__global__ void im2col_tiled(const Pack<Word, IN>* __restrict__ x, Word* __restrict__ cols,
                             Axis down, Axis across, Index planes, Index depth, Tile tile) {
    Word* const pixels = reinterpret_cast<Word*>(shared_memory);
    const auto [place, plane_tile] = split(blockIdx.x, tile.plane_tiles);
    const auto [band, column_tile] = split(place, tile.column_tiles);
    const auto [image, row_tile] = split(band, tile.row_tiles);
    const Index first_plane = plane_tile * tile.planes;
    const Index first_row = row_tile * tile.window_rows;
    const Index first_column = column_tile * tile.window_columns;
    const int own_planes = min(tile.planes, planes - first_plane);
    const int own_rows = min(tile.window_rows, down.windows.value - first_row);
    const int own_columns = min(tile.window_columns, across.windows.value - first_column);

    const Index left = across.pixel(first_column, 0) * depth;
    const int lead = left & (IN - 1);
    const Index first_pack = (left - lead) / IN, line_packs = across.pixels.value * depth / IN;
    const int row_pitch = tile.row_pitch, plane_pitch = tile.plane_pitch;
    const int plane_packs = tile.rows.value * tile.row_packs.value;
    const Index top = down.pixel(first_row, 0);
    x += (image * planes + first_plane) * down.pixels.value * line_packs;
    constexpr int PIECES = sizeof(Word) == 2 ? (IN + 1) / 2 : IN;  // pitches are in whole banks
    using Piece = Pack<Word, IN / PIECES>;
#pragma unroll 2
    for (int i = threadIdx.x; i < own_planes * plane_packs; i += blockDim.x) {
        const auto [line, pack] = split(i, tile.row_packs);
        const auto [plane, row] = split(line, tile.rows);
        const Index column = first_pack + pack;
        const bool inside = down.holds(top + row) && 0 <= column && column < line_packs;
        const Index source = inside ? (plane * down.pixels.value + top + row) * line_packs : 0;
        const auto value = bit_cast<Pack<Piece, PIECES>>(load_or_zeros(x, source + column, inside));
        Word* const to = pixels + (plane * plane_pitch + row * row_pitch + pack * IN);
#pragma unroll
        for (int k = 0; k < PIECES; ++k) reinterpret_cast<Piece*>(to)[k] = value.at[k];
    }
    __syncthreads();

    const Index taps = tile.taps.value, own_run = own_planes * depth * taps;
    const Index window_length = planes * depth * taps;
    const Index line_length = across.windows.value * window_length;
    const unsigned row_bytes = unsigned(down.stride.value) * row_pitch * sizeof(Word);
    cols += (image * down.windows.value + first_row) * line_length + first_column * window_length +
            first_plane * taps;
    for (int first = threadIdx.x * OUT; first < own_columns * tile.run.value;
         first += blockDim.x * OUT) {
        const auto [window, position] = split(first, tile.run);
        if (position >= own_run) continue;
        unsigned sources[OUT];  // in bytes
#pragma unroll
        for (int e = 0; e < OUT; ++e) {
            const unsigned n = first + e;
            auto passed = [&](const Divisor& by) { return unsigned(split(n, by).quotient); };
            sources[e] = sizeof(Word) * unsigned(lead + n * tile.step +
                                                 passed(across.taps) * tile.tap_row_step +
                                                 passed(tile.taps) * tile.channel_step +
                                                 passed(tile.run) * tile.window_step);
        }
        Word* target = cols + (window * window_length + position);
#pragma unroll 1
        for (int row = 0; row < own_rows; ++row, target += line_length) {
            Pack<Word, OUT> value;
#pragma unroll
            for (int e = 0; e < OUT; ++e) {
                value.at[e] = *reinterpret_cast<const Word*>(shared_memory + sources[e]);
                sources[e] += row_bytes;
            }
            *reinterpret_cast<Pack<Word, OUT>*>(target) = value;
        }
    }
}
