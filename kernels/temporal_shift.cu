// Layout: [frame][row][position]. In NCHW a frame is one row of C*H*W positions; in NHWC it is H*W
// rows of C. Either way the two moving channel groups are the start of every row: positions
// [0, first_end) come from the frame first_step away, and [first_end, second_end) from the frame
// second_step away. Negating both steps gives the gradient.
//
// Threads: one for each pack of the output, which moves whole unless a group ends inside it. Word
// is an integer of the element's size.

struct Plan {
    Divisor frame_packs, row_packs, num_segments;
    alignas(8) Index packs, first_end, second_end, first_step, second_step;
};

template <typename Word, int N>
__global__ void temporal_shift(const Pack<Word, N>* __restrict__ x, Pack<Word, N>* __restrict__ out,
                               Plan plan) {
    const Index i = thread_index();
    if (i >= plan.packs) return;
    const Index frames = plan.num_segments.value, frame_packs = plan.frame_packs.value;
    const Index time = split(split(i, plan.frame_packs).quotient, plan.num_segments).remainder;
    const Index position = split(i, plan.row_packs).remainder * N;
    auto group_of = [&](Index at) { return (at >= plan.first_end) + (at >= plan.second_end); };
    auto step_of = [&](int group) {
        return group == 0 ? plan.first_step : group == 1 ? plan.second_step : 0;
    };
    auto in_clip = [&](Index step) { return 0 <= time + step && time + step < frames; };

    if (group_of(position) == group_of(position + N - 1)) {
        const Index step = step_of(group_of(position));
        out[i] = load_or_zeros(x, i + step * frame_packs, in_clip(step));
        return;
    }
    Pack<Word, N> result = {};
#pragma unroll
    for (int e = 0; e < N; ++e) {
        const Index step = step_of(group_of(position + e));
        if (in_clip(step)) result.at[e] = x[i + step * frame_packs].at[e];
    }
    out[i] = result;
}
