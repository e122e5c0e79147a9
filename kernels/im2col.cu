// Layout: the columns are [image][window row][window column][channel][tap row][tap column]. An image
// is [plane][row][column][depth]: NCHW has C planes of depth 1, and NHWC one plane of depth C.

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

    Pack<Word, N> value = {};
    if (down.holds(row) && across.holds(column)) value = x[strides.at(image, channel, row, column)];
    cols[i] = value;
}

struct Tile {
    Divisor plane_tiles, column_tiles, row_tiles;
    Index planes, window_rows, window_columns;  // the most that a tile covers
    Index rows, row_packs;                      // the part of a plane that its windows lie on
    Index row_pitch, plane_pitch;               // in shared memory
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
    const unsigned own_planes = min(tile.planes, planes - first_plane);
    const int own_rows = min(tile.window_rows, down.windows.value - first_row);
    const unsigned own_columns = min(tile.window_columns, across.windows.value - first_column);

    const Index left = across.pixel(first_column, 0) * depth;
    const int lead = left & (IN - 1);
    const Index first_pack = (left - lead) / IN, line_packs = across.pixels.value * depth / IN;
    const unsigned rows = tile.rows, row_packs = tile.row_packs;
    const int row_pitch = tile.row_pitch, plane_pitch = tile.plane_pitch;
    const Index top = down.pixel(first_row, 0);
    x += (image * planes + first_plane) * down.pixels.value * line_packs;
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < own_planes * rows * row_packs; i += blockDim.x) {
        const unsigned pack = i % row_packs, row = i / row_packs % rows, plane = i / row_packs / rows;
        Pack<Word, IN> value = {};
        if (down.holds(top + row) && 0 <= first_pack + pack && first_pack + pack < line_packs) {
            value = x[(plane * down.pixels.value + top + row) * line_packs + first_pack + pack];
        }
#pragma unroll
        for (int e = 0; e < IN; ++e) {
            pixels[plane * plane_pitch + row * row_pitch + pack * IN + e] = value.at[e];
        }
    }
    __syncthreads();

    const unsigned tap_columns = across.taps.value, taps = down.taps.value * tap_columns;
    const unsigned run = own_planes * depth * taps;  // of one window, in this tile
    const Index window_length = planes * depth * taps;
    const Index line_length = across.windows.value * window_length;
    const int channel_step = depth == 1 ? plane_pitch : 1;
    const int window_step = across.stride.value * depth, row_step = down.stride.value * row_pitch;
    const int tap_row_step = down.dilation.value * row_pitch;
    const int tap_column_step = across.dilation.value * depth;
    cols += (image * down.windows.value + first_row) * line_length + first_column * window_length +
            first_plane * taps;
    for (unsigned first = threadIdx.x * OUT; first < own_columns * run; first += blockDim.x * OUT) {
        int sources[OUT];
#pragma unroll
        for (int e = 0; e < OUT; ++e) {
            const unsigned window = (first + e) / run, channel = (first + e) % run / taps;
            const unsigned tap = (first + e) % run % taps;
            sources[e] = lead + window * window_step + channel * channel_step +
                         tap / tap_columns * tap_row_step + tap % tap_columns * tap_column_step;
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
