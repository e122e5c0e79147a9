// The two ends of a ResNet's stem.

// Layout: the cells are [frame][line / 2][cell][line % 2][32], where lines count from the top of
// the padding. Each 32 are the pixels of that line under the cell's `pixels` neighbouring outputs
// of the 7x7 convolution, as [column][colour], and then zeros. The frames have any strides.
//
// Threads: one for each pack of the cells.
template <typename From, typename T, int N>
__global__ void stem_cells(const From* __restrict__ frames, Pack<T, N>* __restrict__ cells,
                           Index packs, Divisor cells_across, Divisor cells_down, Index height,
                           Index width, Index pixels, ImageStrides strides) {
    const Index i = thread_index();
    if (i >= packs) return;
    constexpr int RUN = 32 / N;
    const auto [pair, cell] = split(i / (2 * RUN), cells_across);
    const auto [frame, cell_row] = split(pair, cells_down);
    const Index line = 2 * cell_row + i / RUN % 2 - 3, left = 2 * pixels * cell - 3;
    const Index end = 0 <= line && line < height ? min(left + 2 * pixels + 5, width) : 0;

    Pack<float, N> values;
#pragma unroll
    for (int e = 0; e < N; ++e) {
        const unsigned position = unsigned(i) % RUN * N + e;
        const Index column = left + Index(position / 3);
        const bool inside = 0 <= column && column < end;
        values.at[e] = inside ? float(frames[strides.at(frame, position % 3, line, column)]) : 0;
    }
    cells[i] = convert<T>(values);
}

// Layout: NHWC. The windows are 3x3.
//
// Threads: one for each pack of the result. With BEFORE_NORM it finds the value that will be
// largest once it is scaled by the channel's weight, so that only a quarter of the pixels need
// normalising, and notes the value's tap. As in PyTorch, the first of equals wins, and a NaN beats
// any number.
template <typename T, int N, bool BEFORE_NORM>
__global__ void stem_max_pool(const Pack<T, N>* __restrict__ x, Pack<T, N>* __restrict__ out,
                              Pack<unsigned char, N>* __restrict__ taps,
                              const float* __restrict__ weights, Index rows, Divisor packs,
                              Axis down, Axis across) {
    const auto [row, pack] = split(thread_index(), packs);
    if (row >= rows) return;
    const auto [line, window] = split(row, across.windows);
    const auto [frame, window_row] = split(line, down.windows);

    // A tap in the padding reads its neighbour again, and is given that neighbour's number.
    Pack<T, N> loaded[9];
    int numbers[9];
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
        const Index y = clamp(2 * window_row + tap / 3 - 1, 0, down.pixels.value - 1);
        const Index column = clamp(2 * window + tap % 3 - 1, 0, across.pixels.value - 1);
        const Index pixel = (frame * down.pixels.value + y) * across.pixels.value + column;
        loaded[tap] = x[pixel * packs.value + pack];
        numbers[tap] = 3 * (y - 2 * window_row + 1) + column - 2 * window + 1;
    }

    Pack<float, N> best;
    Pack<unsigned char, N> chosen;
#pragma unroll
    for (int e = 0; e < N; ++e) {
        const float weight = BEFORE_NORM ? weights[pack * N + e] : 1;
        const float sign = weight > 0 ? 1 : weight < 0 ? -1 : 0;
        const float first = convert<float>(loaded[0]).at[e];
        float largest = sign * first;
        int number = numbers[0];
#pragma unroll
        for (int tap = 1; tap < 9; ++tap) {
            const float value = sign * convert<float>(loaded[tap]).at[e];
            if (value > largest) number = numbers[tap];
            largest = max_or_nan(largest, value);
        }
        best.at[e] = sign == 0 ? first : sign * largest, chosen.at[e] = number;
    }
    out[thread_index()] = convert<T>(best);
    if (BEFORE_NORM) taps[thread_index()] = chosen;
}
