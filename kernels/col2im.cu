// Layout: the columns are [image][window row][window column][channel][tap row][tap column], and the
// images are NCHW or NHWC, as their strides say. Pixels gather from the windows that cover them, in
// a fixed order and without atomics.

// The first and last window whose span includes a pixel.
__device__ inline Index first_window(const Axis& axis, Index pixel) {
    const Index past_first = pixel - axis.pixel(0, axis.taps.value - 1);
    return past_first <= 0 ? 0 : split(past_first - 1, axis.stride).quotient + 1;
}

__device__ inline Index last_window(const Axis& axis, Index pixel) {
    return min(split(pixel + axis.padding, axis.stride).quotient, axis.windows.value - 1);
}

// Threads: one for each pack of the images, in NCHW order. This handles any windows, but is fast
// only if whole packs lie side by side in the columns too. Widths in `across` then count packs.
template <typename T, int N>
__global__ void col2im_direct(const Pack<T, N>* __restrict__ cols, Pack<T, N>* __restrict__ x,
                              Index packs, Axis down, Axis across, Divisor channels,
                              ImageStrides strides) {
    if (thread_index() >= packs) return;
    const auto [line, column] = split(thread_index(), across.pixels);
    const auto [plane, row] = split(line, down.pixels);
    const auto [image, channel] = split(plane, channels);
    const Index bottom = last_window(down, row);
    const Index left = first_window(across, column), right = last_window(across, column);

    Pack<Sum<T>, N> sum = {};
#pragma unroll 1
    for (Index window_row = first_window(down, row); window_row <= bottom; ++window_row) {
        const auto [tap_row, rows_off] = split(row - down.pixel(window_row, 0), down.dilation);
        if (rows_off) continue;
        const Index first = (image * down.windows.value + window_row) * across.windows.value;
#pragma unroll 1
        for (Index window = left; window <= right; ++window) {
            const auto [tap, columns_off] =
                split(column - across.pixel(window, 0), across.dilation);
            if (columns_off) continue;
            const Index patch = (first + window) * channels.value + channel;
            accumulate(sum, cols[(patch * down.taps.value + tap_row) * across.taps.value + tap]);
        }
    }
    x[strides.at(image, channel, row, column)] = convert<T>(sum);
}

struct Tile {
    Divisor channel_tiles, column_tiles, row_tiles;
    alignas(8) Index channels, rows, columns;      // the most that a tile covers
    alignas(8) Index window_pitch, buffer_length;  // in shared memory
};

// Threads: one for each channel and column of a tile of the image. The block walks down the rows of
// windows over its tile, fetching the next into shared memory while it sums the last. A thread
// holds the sums of the ROWS pixels under the current window, and writes each as the window leaves
// it. Windows are not dilated, and at most ROWS high; with SQUARE they are exactly ROWS by ROWS,
// which halves the instructions.
template <typename T, int N, int ROWS, bool SQUARE>
__global__ void __launch_bounds__(512)
    col2im_tiled(const Pack<T, N>* __restrict__ cols, T* __restrict__ x, Axis down, Axis across,
                 Index channels, ImageStrides strides, Tile tile) {
    const auto [place, channel_tile] = split(blockIdx.x, tile.channel_tiles);
    const auto [band, column_tile] = split(place, tile.column_tiles);
    const auto [image, row_tile] = split(band, tile.row_tiles);
    const Index first_channel = channel_tile * tile.channels;
    const Index left = column_tile * tile.columns, top = row_tile * tile.rows;
    const unsigned own_channels = min(tile.channels, channels - first_channel);
    const unsigned own_columns = min(tile.columns, across.pixels.value - left);
    const Index bottom = min(top + tile.rows, down.pixels.value) - 1;

    // What to fetch from a row of windows: a run from each, or one run if it has all the channels.
    const int tap_rows = SQUARE ? ROWS : down.taps.value;
    const int tap_columns = SQUARE ? ROWS : across.taps.value;
    const int taps = tap_rows * tap_columns;
    const Index window_length = channels * taps;
    const Index left_window = first_window(across, left);
    const int windows =
        max(last_window(across, left + own_columns - 1) - left_window + 1, Index(0));
    const Index first = left_window * window_length + first_channel * taps;
    const int lead = first & (N - 1);
    const bool joined = own_channels == channels;
    const int runs = joined ? min(windows, 1) : windows;
    const unsigned run_packs = (lead + (joined ? windows : 1) * own_channels * taps + N - 1) / N;
    const Index line_packs = across.windows.value * window_length / N;
    const int pitch = tile.window_pitch, buffer_length = tile.buffer_length;
    T* const buffers = reinterpret_cast<T*>(shared_memory);
    const unsigned team = clamp(Index(run_packs), 1, blockDim.x), teams = blockDim.x / team;
    const int first_run = threadIdx.x / team, first_pack = threadIdx.x % team;
    const bool fetches = first_run < teams && first_pack < run_packs;
    const int own_runs = fetches && first_run < runs ? (runs - 1 - first_run) / teams + 1 : 0;
    const Index run_step = window_length / N, own_packs = run_packs - first_pack;
    const Index own_first = image * down.windows.value * line_packs + first / N + first_pack +
                            min(first_run, runs) * run_step;
    auto fetch = [&](Index window_row) {
        auto* to = reinterpret_cast<Pack<T, N>*>(buffers + (window_row & 1) * buffer_length) +
                   (first_run * (pitch / N) + first_pack);
        Index from = own_first + window_row * line_packs;
#pragma unroll 1
        for (int run = 0; run < own_runs; ++run, to += teams * (pitch / N)) {
            start_copy(to, cols + from);
#pragma unroll 1
            for (int pack = team; pack < own_packs; pack += team) {
                start_copy(to + pack, cols + (from + pack));
            }
            from += min(teams, unsigned(runs)) * run_step;
        }
    };

    // Neighbouring threads write neighbouring elements.
    const bool owns = threadIdx.x < own_channels * own_columns;
    const bool nhwc = strides.channel == 1;
    const int channel = nhwc ? threadIdx.x % own_channels : threadIdx.x / own_columns;
    const Index column = left + (nhwc ? threadIdx.x / own_channels : threadIdx.x % own_columns);
    const Index own_window = first_window(across, column);
    const int overlaps = owns ? last_window(across, column) - own_window + 1 : 0;
    const int source = lead + (own_window - left_window) * pitch + channel * taps + column -
                       across.pixel(own_window, 0);
    const int source_step = pitch - across.stride.value;

    Index window_row = first_window(down, top);
    const Index last_row = last_window(down, bottom);
    Index row = min(down.pixel(window_row, 0), top);
    T* target = x + strides.at(image, first_channel + channel, row, column);
    Sum<T> sums[ROWS] = {};
    auto finish_rows_above = [&](Index end) {
#pragma unroll 1
        for (; row < end; ++row, target += strides.row) {
            if (owns && row >= top) *target = T(sums[0]);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) sums[r] = r + 1 < ROWS ? sums[r + 1] : 0;
        }
    };

    if (window_row <= last_row) fetch(window_row);
    for (; window_row <= last_row; ++window_row) {
        finish_copies();
        __syncthreads();
        if (window_row < last_row) fetch(window_row + 1);
        finish_rows_above(down.pixel(window_row, 0));
        const T* tap = buffers + (window_row & 1) * buffer_length + source;
#pragma unroll 1
        for (int window = 0; window < overlaps; ++window, tap += source_step) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                if (r < tap_rows) sums[r] += Sum<T>(tap[r * tap_columns]);
            }
        }
    }
    finish_rows_above(bottom + 1);
}
