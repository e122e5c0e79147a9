// Layout: x is [row][pack], the projection is [row][slot][pack] and the padding is [row][pack],
// with the `before` rows that precede a sequence first. Slot j of row r shows row r + start + j.
//
// Threads: one for each pack of x, which finds its own sequence, so the work does not depend on how
// the rows are divided. Offsets on the GPU are unchecked, and are clamped wherever they are read.

struct Rows {
    Index begin, end;
};

// The sequence that holds a row. Whatever the offsets are, 0 <= begin <= row < end <= rows.
__device__ inline Rows sequence_of(Index row, Index rows, const long long* offsets,
                                   Index sequences) {
    while (sequences > 1) {
        const Index skipped = sequences / 2;
        if (offsets[skipped] <= row) offsets += skipped;
        sequences -= skipped;
    }
    return {clamp(offsets[0], 0, row), clamp(offsets[1], row + 1, rows)};
}

template <typename Word, int N>
__global__ void context_projection(const Pack<Word, N>* __restrict__ x,
                                   const Pack<Word, N>* __restrict__ padding,
                                   Pack<Word, N>* __restrict__ out,
                                   const long long* __restrict__ offsets, Index sequences,
                                   Index rows, Divisor packs, Index length, Index start) {
    const auto [row, pack] = split(thread_index(), packs);
    if (row >= rows) return;
    prefetch(x + thread_index());  // for it to come during the search
    const Rows sequence = sequence_of(row, rows, offsets, sequences);
    const Index before = max(-start, Index(0));

#pragma unroll 2
    for (Index slot = 0; slot < length; ++slot) {
        const Index source = row + start + slot;
        const bool inside = sequence.begin <= source && source < sequence.end;
        const Index edge = source < sequence.begin ? sequence.begin : sequence.end;
        const Pack<Word, N>* table = inside ? x : padding;
        const Index table_row = inside ? source : padding ? before + source - edge : 0;
        out[(row * length + slot) * packs.value + pack] =
            load_or_zeros(table, table_row * packs.value + pack, table != nullptr);
    }
}

// Each pack of x gathers from the slots that showed it.
template <typename T, int N>
__global__ void context_projection_grad(const Pack<T, N>* __restrict__ grad,
                                        Pack<T, N>* __restrict__ grad_x,
                                        const long long* __restrict__ offsets, Index sequences,
                                        Index rows, Divisor packs, Index length, Index start) {
    const auto [row, pack] = split(thread_index(), packs);
    if (row >= rows) return;
    const Rows sequence = sequence_of(row, rows, offsets, sequences);

    Pack<Sum<T>, N> sum = {};
#pragma unroll 4
    for (Index slot = 0; slot < length; ++slot) {
        const Index reader = row - start - slot;
        const bool inside = sequence.begin <= reader && reader < sequence.end;
        const Index shown_at = inside ? reader * length + slot : 0;
        accumulate(sum, load_or_zeros(grad, shown_at * packs.value + pack, inside));
    }
    grad_x[row * packs.value + pack] = convert<T>(sum);
}

// Threads: a team of `lanes` in a block for each pack of shares[group][padding row][pack]. The
// groups' lanes take turns at the sequences, and a team adds up its lanes. The caller sums over the
// groups; a single one writes grad_padding itself.
template <typename T, int N>
__global__ void context_projection_padding_grad(const Pack<T, N>* __restrict__ grad,
                                                Pack<Sum<T>, N>* __restrict__ shares,
                                                Pack<T, N>* __restrict__ grad_padding,
                                                const long long* __restrict__ offsets,
                                                Index sequences, Index rows, Divisor packs,
                                                Index length, Index start, Divisor padding_rows,
                                                Index groups, Index log_lanes) {
    const int lanes = 1 << log_lanes, teams = blockDim.x >> log_lanes;
    const int lane = threadIdx.x / teams;  // so that neighbours read neighbouring packs
    const Index team = Index(blockIdx.x) * teams + threadIdx.x % teams;
    const auto [line, pack] = split(team, packs);
    const auto [group, padding_row] = split(line, padding_rows);
    const Index beyond = padding_row - max(-start, Index(0));

    Pack<Sum<T>, N> sum = {};
    for (Index s = group * lanes + lane; group < groups && s < sequences; s += groups * lanes) {
        const Index begin = clamp(offsets[s], 0, rows), end = clamp(offsets[s + 1], begin, rows);
        const Index first_reader = (beyond < 0 ? begin : end) + beyond - start;
        const Index stop = min(length, first_reader - begin + 1);
        for (Index slot = max(first_reader - end + 1, Index(0)); slot < stop; ++slot) {
            accumulate(sum, grad[((first_reader - slot) * length + slot) * packs.value + pack]);
        }
    }

    Sum<T>* const own = reinterpret_cast<Sum<T>*>(shared_memory) + threadIdx.x;  // [e][thread]
    for (int half = lanes / 2; half > 0; half /= 2) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
            if (half <= lane && lane < 2 * half) own[e * blockDim.x] = sum.at[e];
        }
        __syncthreads();
#pragma unroll
        for (int e = 0; e < N; ++e) {
            if (lane < half) sum.at[e] += own[e * blockDim.x + half * teams];
        }
    }
    if (lane > 0 || group >= groups) return;
    if (shares)
        shares[team] = sum;
    else
        grad_padding[team] = convert<T>(sum);
}
