// Layout: in memory order x is [outer][row][middle][column][inner], where rows and columns are the
// two chosen dimensions. A line, [column][inner], holds at most one run of diagonal elements. y and
// `replaced` are [outer][middle][inner][step along the diagonal]; y has strides, as it broadcasts.
//
// Threads: one for each pack of x, which it copies with the diagonal elements exchanged. A pack may
// span several short lines. Without y every element gets `value`. If `replaced` is given, it gets
// the elements that were overwritten, and that makes this kernel its own gradient.

struct Strides {
    Index outer, middle, inner, step;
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
    const Pack<Word, N> original = x[i];
    Pack<Word, N> result = original;
    Word constant;
    memcpy(&constant, &value, sizeof(Word));

    auto [line, position] = split(i * N, line_length);
    for (; position > -N; ++line, position -= line_length.value) {
        const auto [plane, middle] = split(line, middles);
        const auto [outer, row] = split(plane, rows);
        const Index step = row + min(offset, Index(0));
        const Index inner = position - (row + offset) * inners;  // of the pack's first element
        if (step < 0 || step >= steps || inner <= -N || inner >= inners) continue;

        const Index source = outer * strides.outer + middle * strides.middle + step * strides.step;
        const Index target = (outer * middles.value + middle) * inners * steps + step;
        for (int e = max(-inner, Index(0)), end = min(inners - inner, Index(N)); e < end; ++e) {
            const Word incoming = y ? y[source + (inner + e) * strides.inner] : constant;
            Word outgoing = {};
#pragma unroll
            for (int k = 0; k < N; ++k) {  // a variable index would move the packs out of registers
                if (k == e) outgoing = original.at[k], result.at[k] = incoming;
            }
            if (replaced) replaced[target + (inner + e) * steps] = outgoing;
        }
    }
    out[i] = result;
}
