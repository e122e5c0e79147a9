// Layout: [frame][row][position]. In NCHW a frame is one row of C*H*W positions; in NHWC it is H*W
// rows of C. Either way the two moving channel groups are the start of every row: positions
// [0, first_end) come from the frame first_step away, and [first_end, second_end) from the frame
// second_step away. Negating both steps gives the gradient.
//
// Threads: one for each pack of the output. A pack loads only the frames it takes elements from,
// which is one frame unless a group ends inside it. Word is an integer of the element's size.

template <typename Word, int N>
__global__ void temporal_shift(const Pack<Word, N>* __restrict__ x, Pack<Word, N>* __restrict__ out,
                               Index packs, Divisor frame_packs, Divisor row_packs,
                               Divisor num_segments, Index first_end, Index second_end,
                               Index first_step, Index second_step) {
    const Index i = thread_index();
    if (i >= packs) return;
    const Index time = split(split(i, frame_packs).quotient, num_segments).remainder;
    const Index position = split(i, row_packs).remainder * N;
    const int first_stop = clamp(first_end - position, 0, N);
    const int second_stop = clamp(second_end - position, 0, N);

    auto load = [&](bool needed, Index step) {
        const bool in_clip = 0 <= time + step && time + step < num_segments.value;
        Pack<Word, N> pack = {};
        if (needed && in_clip) pack = x[i + step * frame_packs.value];
        return pack;
    };
    const Pack<Word, N> first = load(0 < first_stop, first_step);
    const Pack<Word, N> second = load(first_stop < second_stop, second_step);
    Pack<Word, N> result = load(second_stop < N, 0);

#pragma unroll
    for (int e = 0; e < N; ++e) {
        if (e < second_stop) result.at[e] = e < first_stop ? first.at[e] : second.at[e];
    }
    out[i] = result;
}
