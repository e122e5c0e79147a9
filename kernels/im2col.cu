// Layout: the columns are [image][window row][window column][channel][tap row][tap column]. An
// image is [plane][row][column][depth]: NCHW has C planes of depth 1, and NHWC one plane of depth
// C.

// Threads: one for each pack of the columns. This handles any windows, but is fast only if whole
// packs lie side by side in the image too. Widths in `across` then count packs.
template <typename Word, int N>
__global__ void im2col_direct(const Pack<Word, N>* __restrict__ x, Pack<Word, N>* __restrict__ cols,
                              Index packs, Axis down, Axis across, Divisor channels,
                              ImageStrides strides) {
    const Index i = thread_index();
    if (i >= packs) return;
    const auto [tap_line, tap_column] = split(i, across.taps);
    const auto [patch, tap_row] = split(tap_line, down.taps);
    const auto [window, channel] = split(patch, channels);
    const auto [window_line, window_column] = split(window, across.windows);
    const auto [image, window_row] = split(window_line, down.windows);
    const Index row = down.pixel(window_row, tap_row);
    const Index column = across.pixel(window_column, tap_column);

    const bool inside = down.holds(row) && across.holds(column);
    cols[i] = load_or_zeros(x, inside ? strides.at(image, channel, row, column) : 0, inside);
}

struct Tile {
    Divisor plane_tiles, column_tiles, row_tiles;
    Divisor rows, row_packs, taps;  // the part of a plane that its windows lie on; a window's taps
    alignas(8) Index planes, window_rows, window_columns;  // the most that a tile covers
    alignas(8) Index row_pitch, plane_pitch;               // in shared memory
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
    const unsigned own_columns = min(tile.window_columns, across.windows.value - first_column);

    const Index left = across.pixel(first_column, 0) * depth;
    const int lead = left & (IN - 1);
    const Index first_pack = (left - lead) / IN, line_packs = across.pixels.value * depth / IN;
    const int row_pitch = tile.row_pitch, plane_pitch = tile.plane_pitch;
    const int plane_packs = tile.rows.value * tile.row_packs.value;
    const Index top = down.pixel(first_row, 0);
    x += (image * planes + first_plane) * down.pixels.value * line_packs;
#pragma unroll 2
    for (int i = threadIdx.x; i < own_planes * plane_packs; i += blockDim.x) {
        const auto [line, pack] = split(i, tile.row_packs);
        const auto [plane, row] = split(line, tile.rows);
        const Index column = first_pack + pack;
        const bool inside = down.holds(top + row) && 0 <= column && column < line_packs;
        const Index source = inside ? (plane * down.pixels.value + top + row) * line_packs : 0;
        const Pack<Word, IN> value = load_or_zeros(x, source + column, inside);
#pragma unroll
        for (int e = 0; e < IN; ++e) {
            pixels[plane * plane_pitch + row * row_pitch + pack * IN + e] = value.at[e];
        }
    }
    __syncthreads();

    const Index taps = tile.taps.value;
    const unsigned channels = own_planes * depth,
                   run = channels * taps;  // of a window, in the tile
    const Index window_length = planes * depth * taps;
    const Index line_length = across.windows.value * window_length;
    const int channel_step = depth == 1 ? plane_pitch : 1;
    const unsigned window_step = unsigned(across.stride.value) * depth;
    const unsigned tap_column_step = unsigned(across.dilation.value) * depth;
    const unsigned row_step = unsigned(down.stride.value) * row_pitch;
    const unsigned tap_row_step = unsigned(down.dilation.value) * row_pitch;
    cols += (image * down.windows.value + first_row) * line_length + first_column * window_length +
            first_plane * taps;
    for (unsigned first = threadIdx.x * OUT; first < own_columns * run; first += blockDim.x * OUT) {
        int sources[OUT];
#pragma unroll
        for (int e = 0; e < OUT; ++e) {
            const auto [patch, tap] = split(first + e, tile.taps);
            const auto [tap_row, tap_column] = split(tap, across.taps);
            const int window = unsigned(patch) / channels, channel = unsigned(patch) % channels;
            sources[e] = lead + window * window_step + channel * channel_step +
                         tap_row * tap_row_step + tap_column * tap_column_step;
        }
        Word* target = cols + first / run * window_length + first % run;
#pragma unroll 2
        for (int row = 0; row < own_rows; ++row, target += line_length) {
            Pack<Word, OUT> value;
#pragma unroll
            for (int e = 0; e < OUT; ++e) value.at[e] = pixels[sources[e] + row * row_step];
            *reinterpret_cast<Pack<Word, OUT>*>(target) = value;
        }
    }
}
