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
    Divisor channels, abreast;       // a tile's channels; neighbouring threads in the same channel
    Divisor run_packs;               // the most that is fetched in one piece
    alignas(8) Index rows, columns;  // the most that a tile covers
    alignas(8) Index window_pitch, buffer_length;  // in shared memory
};

// Threads: each takes SHARE columns of single channels, in a tile of the image. The block walks
// down the rows of windows over its tile, fetching the next into shared memory while it sums one. A
// column holds the sums of the ROWS pixels under the current window, and writes each as the window
// leaves it. Windows are not dilated, and at most ROWS high. With a STRIDE, which holds both ways,
// they are exactly ROWS by ROWS, and the inner loops unroll.
template <typename T, int N, int ROWS, int STRIDE, int SHARE>
__global__ void __launch_bounds__(512 / SHARE, SHARE > 1 ? 4 : 0)
    col2im_tiled(const Pack<T, N>* __restrict__ cols, T* __restrict__ x, Axis down, Axis across,
                 Index channels, ImageStrides strides, Tile tile) {
    const auto [place, channel_tile] = split(blockIdx.x, tile.channel_tiles);
    const auto [band, column_tile] = split(place, tile.column_tiles);
    const auto [image, row_tile] = split(band, tile.row_tiles);
    const Index first_channel = channel_tile * tile.channels.value;
    const Index left = column_tile * tile.columns, top = row_tile * tile.rows;
    const unsigned own_channels = min(tile.channels.value, channels - first_channel);
    const unsigned own_columns = min(tile.columns, across.pixels.value - left);
    const Index bottom = min(top + tile.rows, down.pixels.value) - 1;

    // What to fetch from a row of windows: a run from each, or one run if it has all the channels.
    const int tap_rows = STRIDE ? ROWS : down.taps.value;
    const int tap_columns = STRIDE ? ROWS : across.taps.value;
    const int taps = tap_rows * tap_columns;
    const Index window_length = channels * taps;
    const Index left_window = first_window(across, left);
    const int windows =
        max(last_window(across, left + own_columns - 1) - left_window + 1, Index(0));
    const Index first = left_window * window_length + first_channel * taps;
    const int lead = first & (N - 1);
    const bool joined = own_channels == channels;
    const int run_packs = (lead + (joined ? windows : 1) * own_channels * taps + N - 1) / N;
    const int packs = joined && windows ? run_packs : windows * tile.run_packs.value;
    const Index window_packs = window_length / N;
    const Index line_packs = across.windows.value * window_length / N;
    const int pitch = tile.window_pitch, pitch_packs = pitch / N;
    const int buffer_length = tile.buffer_length;
    T* const buffers = reinterpret_cast<T*>(shared_memory);
    const Index first_row = first_window(down, top), last_row = last_window(down, bottom);
    Index line = (image * down.windows.value + first_row) * line_packs + first / N;
    struct Copy {
        int to;
        Index from;
    };
    auto copy_of = [&](int i) {
        const auto [run, pack] = split(min(i, packs), tile.run_packs);
        return Copy{int(run * pitch_packs + pack),
                    run * window_packs + min(pack, Index(run_packs - 1))};
    };
    constexpr int KNOWN = 3 * (SHARE - 1);  // copies that are worked out once, given the registers
    Copy known[KNOWN + 1];
#pragma unroll
    for (int k = 0; k < KNOWN; ++k) known[k] = copy_of(threadIdx.x + k * blockDim.x);
    auto fetch = [&](int buffer) {
        auto start = [&](Copy copy) {
            start_copy(reinterpret_cast<Pack<T, N>*>(buffers + buffer) + copy.to,
                       cols + (line + copy.from));
        };
#pragma unroll
        for (int k = 0; k < KNOWN; ++k) {
            if (int(threadIdx.x + k * blockDim.x) < packs) start(known[k]);
        }
#pragma unroll 1
        for (int i = threadIdx.x + KNOWN * blockDim.x; i < packs; i += blockDim.x)
            start(copy_of(i));
        line += line_packs;
    };
    int full = 0;
    if (first_row <= last_row) fetch(full);

    struct Column {
        bool exists;
        int overlaps, source;
        T* target;
        Sum<T> sums[ROWS];
    } columns[SHARE] = {};
    Index row = min(down.pixel(first_row, 0), top);
#pragma unroll
    for (int s = 0; s < SHARE; ++s) {
        const auto [strip, column_in_strip] = split(threadIdx.x + s * blockDim.x, tile.abreast);
        const auto [strips_before, channel] = split(strip, tile.channels);
        const Index column = left + strips_before * tile.abreast.value + column_in_strip;
        const bool exists = channel < own_channels && column - left < own_columns;
        const Index window = first_window(across, column);
        const int overlaps = exists ? last_window(across, column) - window + 1 : 0;
        const Index tap = channel * taps + column - across.pixel(window, 0);
        Column& own = columns[s];
        own.exists = exists, own.overlaps = overlaps;
        own.source = overlaps > 0 ? lead + (window - left_window) * pitch + tap : 0;
        own.target = x + strides.at(image, first_channel + channel, row, column);
    }
    const int source_step = pitch - across.stride.value;

    auto finish_row = [&] {
#pragma unroll
        for (Column& own : columns) {
            if (own.exists && top <= row && row <= bottom) *own.target = T(own.sums[0]);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) own.sums[r] = r + 1 < ROWS ? own.sums[r + 1] : 0;
            own.target += strides.row;
        }
        ++row;
    };
    auto add = [&](Column& own, int window) {
        const bool wanted = window < own.overlaps;  // without a branch, the reads overlap
        const T* const tap = buffers + (full + own.source + wanted * window * source_step);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (r >= tap_rows) continue;
            const Sum<T> term = Sum<T>(tap[r * tap_columns]);
            if (wanted) own.sums[r] += term;
        }
    };

#pragma unroll 1
    for (Index window_row = first_row; window_row <= last_row; ++window_row) {
        finish_copies();
        __syncthreads();
        if (window_row < last_row) fetch(buffer_length - full);
        if constexpr (STRIDE > 0) {  // which leaves no gaps between the windows
#pragma unroll
            for (int i = 0; i < SHARE * ((ROWS - 1) / STRIDE + 1); ++i)
                add(columns[i % SHARE], i / SHARE);
#pragma unroll
            for (int r = 0; r < STRIDE; ++r) finish_row();
        } else {
            static_assert(SHARE == 1);
#pragma unroll 1
            while (row < down.pixel(window_row, 0)) finish_row();
#pragma unroll 1
            for (int window = 0; window < columns[0].overlaps; ++window) add(columns[0], window);
        }
        full = buffer_length - full;
    }
#pragma unroll 1
    while (row <= bottom) finish_row();
}
