// Layout: in memory order x is [outer][row][middle][column][inner], where rows and columns are the
// two chosen dimensions. A line, [column][inner], holds at most one run of diagonal elements. y and
// `replaced` are [outer][middle][inner][step along the diagonal]; y has strides, as it broadcasts.
//
// Threads: one for each pack of x, which it copies with the diagonal elements exchanged. A pack may
// span several short lines. Without y every element gets `value`. If `replaced` is given, it gets
// the elements that were overwritten, and that makes this kernel its own gradient.

struct Strides {
    alignas(8) Index outer, middle, inner, step;
};

struct Bytes {
    unsigned long long low, high;
};

template <typename Word, int N>
__global__ void fill_diagonal(const Pack<Word, N>* __restrict__ x, const Word* __restrict__ y,
                              Pack<Word, N>* __restrict__ out, Word* __restrict__ replaced,
                              Index packs, Divisor line_length, Divisor middles, Divisor rows,
                              Index inners, Index offset, Index steps, Strides strides,
                              Bytes value) {
    const Index i = thread_index();
    if (i >= packs) return;
    Pack<Word, N> pack = x[i], patch = {};  // apart, so that y is read while x is on its way
    unsigned patched = 0;

    auto [line, position] = split(i * N, line_length);
#pragma unroll 1
    for (; position > -N; ++line, position -= line_length.value) {
        const auto [plane, middle] = split(line, middles);
        const auto [outer, row] = split(plane, rows);
        const Index step = row + min(offset, Index(0));
        if (step < 0 || step >= steps) continue;
        const Index inner = position - (row + offset) * inners;  // of the pack's first element
        if (inner <= -N || inner >= inners) continue;

        const Index source = outer * strides.outer + middle * strides.middle + step * strides.step;
        const Index target = (outer * middles.value + middle) * inners * steps + step;
#pragma unroll 1
        for (int e = max(-inner, Index(0)), end = min(inners - inner, Index(N)); e < end; ++e) {
            const Word incoming =
                y ? y[source + (inner + e) * strides.inner] : bit_cast<Word>(value);
            if (replaced) replaced[target + (inner + e) * steps] = x[i].at[e];
#pragma unroll
            for (int k = 0; k < N; ++k) {  // a variable index would move the pack out of registers
                if (k == e) patch.at[k] = incoming;
            }
            patched |= 1 << e;
        }
    }
#pragma unroll
    for (int e = 0; e < N; ++e) {
        if (patched >> e & 1) pack.at[e] = patch.at[e];
    }
    out[i] = pack;
}
