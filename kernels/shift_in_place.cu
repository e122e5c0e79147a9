// Layout: x is NHWC, [clip][frame][pixel][pack], and `edges` is [clip][pixel][moving pack].
//
// Threads: one for each pack of the edges, which walks through its clip and hands each frame's pack
// on to the next. The first frame gets zeros, and what leaves the last is kept in `edges`. With
// `undo` it walks the other way and starts from what was kept.

template <int FRAMES>
__global__ void shift_in_place(Pack<unsigned, 4>* x, Pack<unsigned, 4>* edges, Index count,
                               Divisor moving_packs, Divisor pixels, Index packs,
                               Index num_segments, Index first_end, Index first_step,
                               Index second_step, Index undo) {
    const Index i = thread_index();
    if (i >= count) return;
    const auto [place, pack] = split(i, moving_packs);
    const auto [clip, pixel] = split(place, pixels);
    const bool forwards = ((pack < first_end ? first_step : second_step) < 0) != undo;
    const Index stride = (forwards ? 1 : -1) * pixels.value * packs;
    x += ((clip * num_segments + (forwards ? 0 : num_segments - 1)) * pixels.value + pixel) * packs;

    Pack<unsigned, 4> carried = load_or_zeros(edges, i, undo);
#pragma unroll 1
    for (Index first = 0; first < num_segments; first += FRAMES) {
        Pack<unsigned, 4> loaded[FRAMES];
#pragma unroll
        for (int t = 0; t < FRAMES; ++t) {
            loaded[t] = x[min(first + t, num_segments - 1) * stride + pack];
        }
#pragma unroll
        for (int t = 0; t < FRAMES; ++t) {
            if (first + t < num_segments) x[(first + t) * stride + pack] = carried;
            carried = loaded[t];
        }
    }
    if (edges && !undo) edges[i] = carried;
}
