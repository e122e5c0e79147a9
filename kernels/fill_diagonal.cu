// Layout: in memory order x is [outer][row][middle][column][inner], where rows and columns are the
// two chosen dimensions. A line, [column][inner], holds at most one run of diagonal elements. y and
// `replaced` are [outer][middle][inner][step along the diagonal]; y has strides, as it broadcasts.
//
// Threads: each copies a pack of x with the diagonal elements exchanged. A pack may span several
// short lines. But with SINGLE, packs lie within lines that have no inner dimension, so each has at
// most one such element.
//
// Without y every element gets `value`. If `replaced` is given, it gets the elements that were
// overwritten, and that makes this kernel its own gradient.

struct Strides {
    alignas(8) Index outer, middle, inner, step;
};

struct Bytes {
    unsigned long long low, high;
};

struct Diagonal {
    Divisor line_length, middles, rows;
    alignas(8) Index inners, offset, steps;
    Strides strides;
    Bytes value;
};

// Where a line meets the diagonal, if it does: in the line, in y and in `replaced`.
struct Crossing {
    bool exists;
    Index position, source, target;

    __device__ Crossing(const Diagonal& d, Index line) {
        const auto [plane, middle] = split(line, d.middles);
        const auto [outer, row] = split(plane, d.rows);
        const Index along = row + min(d.offset, Index(0));
        exists = 0 <= along && along < d.steps;
        const Index step = exists ? along : 0;
        position = (step + max(d.offset, Index(0))) * d.inners;
        source = outer * d.strides.outer + middle * d.strides.middle + step * d.strides.step;
        target = (outer * d.middles.value + middle) * d.inners * d.steps + step;
    }
};

// Puts an element into a pack and returns what was there. It goes through whole registers, since a
// variable index would move the pack out of them, and narrow elements would be taken one by one.
template <typename Word, int N>
__device__ inline Word exchange(Pack<Word, N>& pack, unsigned e, Word incoming) {
    if constexpr (sizeof(Word) < 4 && sizeof(pack) > 4) {
        constexpr unsigned WIDTH = 4 / sizeof(Word), ONES = (1 << 8 * sizeof(Word)) - 1;
        auto words = bit_cast<Pack<unsigned, N / WIDTH>>(pack);
        const unsigned old = exchange(words, e / WIDTH, 0u), shift = e % WIDTH * 8 * sizeof(Word);
        exchange(words, e / WIDTH, (old & ~(ONES << shift)) | unsigned(incoming) << shift);
        pack = bit_cast<Pack<Word, N>>(words);
        return old >> shift;
    } else {
        Word old = {};
#pragma unroll
        for (int k = 0; k < N; ++k) {
            old = k == e ? pack.at[k] : old;
            pack.at[k] = k == e ? incoming : pack.at[k];
        }
        return old;
    }
}

template <typename Word, int N, bool SINGLE>
__global__ void fill_diagonal(const Pack<Word, N>* __restrict__ x, const Word* __restrict__ y,
                              Pack<Word, N>* __restrict__ out, Word* __restrict__ replaced,
                              Index packs, Diagonal diagonal) {
    const Word value = bit_cast<Word>(diagonal.value);
    const Index i = thread_index();
    if (i >= packs) return;
    Pack<Word, N> pack = load_or_zeros(x, i, true);
    auto [line, position] = split(i * N, diagonal.line_length);
    if constexpr (SINGLE) {  // without a branch, so that y is read while x is on its way
        const Crossing crossing(diagonal, line);
        const Index e = crossing.position - position;
        const bool crosses = crossing.exists && 0 <= e && e < N;
        const Word old = exchange(pack, crosses ? e : N, y && crosses ? y[crossing.source] : value);
        if (replaced && crosses) replaced[crossing.target] = old;
    } else {
#pragma unroll 1
        for (; position > -N; ++line, position -= diagonal.line_length.value) {
            const Crossing crossing(diagonal, line);
            const Index inner = position - crossing.position;  // of the pack's first element
            const Index end = crossing.exists ? min(diagonal.inners - inner, Index(N)) : 0;
#pragma unroll 1
            for (Index e = max(-inner, Index(0)); e < end; ++e) {
                const Index source = crossing.source + (inner + e) * diagonal.strides.inner;
                const Word old = exchange(pack, e, y ? y[source] : value);
                if (replaced) replaced[crossing.target + (inner + e) * diagonal.steps] = old;
            }
        }
    }
    out[i] = pack;
}
