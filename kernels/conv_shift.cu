// Layout: x and out are [row][pack], y is [row][tap].
//
// Threads: a team of `lanes` neighbours in a warp owns one segment of a row, and each thread owns K
// packs of it, `lanes` apart, so that accesses coalesce. Short rows get small teams. A thread
// slides a window of two packs along the row, round its end, and applies the N taps that the window
// covers. TAPS, unless it is 0, is their number, and lets the compiler unroll the slide.
//
// With BACKWARD, x is the output's gradient and the taps are reversed, which gives the input's
// gradient. The same window times forward_x gives the taps' gradient, so both take one pass. Each
// team leaves its share of that in all_shares[row][segment][tap], to be summed without atomics; a
// team that has a whole row writes grad_y itself.

// Gives lane t of a team the sum of everyone's values[t]. The team has COUNT lanes or more.
// Partners swap halves of what they hold, which takes far fewer shuffles than a sum for each value.
template <typename S, int COUNT>
__device__ inline S team_sum(S (&values)[COUNT], int lane, int lanes) {
#pragma unroll
    for (int distance = 1; distance < COUNT; distance *= 2) {
#pragma unroll
        for (int t = 0; t < COUNT; t += 2 * distance) {
            const S even = values[t], odd = values[t + distance];
            const bool is_odd = lane & distance;
            values[t] = (is_odd ? odd : even) + __shfl_xor_sync(~0u, is_odd ? even : odd, distance);
        }
    }
#pragma unroll 1
    for (int distance = COUNT; distance < lanes; distance *= 2) {
        values[0] += __shfl_xor_sync(~0u, values[0], distance);
    }
    return values[0];
}

// With TAPS, the bounds let the compiler spend registers on starting every read at once.
template <typename T, int N, int K, int TAPS, bool BACKWARD>
__global__ void __launch_bounds__(256, TAPS > 0)
    conv_shift(const Pack<T, N>* __restrict__ x, const T* __restrict__ y,
               Pack<T, N>* __restrict__ out, const Pack<T, N>* __restrict__ forward_x,
               Sum<T>* __restrict__ all_shares, T* __restrict__ grad_y, Index rows, Index packs,
               Index any_taps, Divisor segments, Index log_lanes) {
    using Sums = Pack<Sum<T>, N>;
    const Index taps = TAPS ? TAPS : any_taps;
    const int lanes = 1 << log_lanes;
    const int lane = threadIdx.x & (lanes - 1);
    const Index team = thread_index() >> log_lanes;
    const auto [row, segment] = split(team, segments);
    const bool has_row = row < rows;  // spare threads stay, because they take part in shuffles
    const Index first = segment * K * lanes + lane;
    const Index half = taps / 2;
    const Index reach = (half + N - 1) / N;
    const Index begin = row * packs, end = begin + packs;
    y += row * taps + half;

    bool owned[K];
    Index cursor[K];
    Sums low[K], high[K], centre[K], sums[K] = {};
#pragma unroll
    for (int k = 0; k < K; ++k) {
        const Index pack = first + k * lanes;
        owned[k] = has_row && pack < packs;
        cursor[k] = (pack < reach ? end : begin) + pack - reach;
        high[k] = convert<Sum<T>>(load_or_zeros(x, cursor[k], owned[k]));
        if (BACKWARD) centre[k] = convert<Sum<T>>(load_or_zeros(forward_x, begin + pack, owned[k]));
    }

    // The shares of one slide's taps, or of all TAPS, which are then summed over the team at once.
    constexpr int COUNT = TAPS > 4 ? 8 : TAPS > 0 ? 4 : N;
    Sum<T> shares[COUNT] = {};
    auto write_shares = [&](Index offset) {
        auto write = [&](Index tap, Sum<T> share) {
            if (!has_row || tap < -half || tap > half) return;
            const Index at = team * taps + half - tap;
            if (all_shares)
                all_shares[at] = share;
            else
                grad_y[at] = T(share);
        };
        if constexpr (K > 1) {  // which takes rows of 32 packs, and so at least 8 lanes
            const Sum<T> share = team_sum(shares, lane, lanes);
            if (lane < COUNT) write(offset + lane, share);
        } else {
            constexpr int USED = TAPS ? TAPS : COUNT;
#pragma unroll 1
            for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
                for (int t = 0; t < USED; ++t) {
                    shares[t] += __shfl_xor_sync(~0u, shares[t], distance);
                }
            }
#pragma unroll
            for (int t = 0; t < USED; ++t) {
                if (lane == 0) write(offset + t, shares[t]);
            }
        }
    };

    // Taps beyond the ends are skipped, since a zero weight would turn an infinity into NaN.
    auto slide = [&](Index offset, bool at_an_end) {
        auto exists = [&](int t) {
            return !at_an_end || (-half <= offset + t && offset + t <= half);
        };
        Sum<T> weights[N];
#pragma unroll
        for (int t = 0; t < N; ++t) {
            const Index tap = BACKWARD ? -offset - t : offset + t;
            weights[t] = has_row && exists(t) ? Sum<T>(y[tap]) : 0;
        }
#pragma unroll
        for (int k = 0; k < K; ++k) {
            cursor[k] = cursor[k] + 1 == end ? begin : cursor[k] + 1;
            low[k] = high[k];
            high[k] = convert<Sum<T>>(load_or_zeros(x, cursor[k], owned[k]));
        }
#pragma unroll
        for (int t = 0; t < N; ++t) {
            if (!exists(t)) continue;
            Sum<T> share = 0;
#pragma unroll
            for (int k = 0; k < K; ++k) {
#pragma unroll
                for (int e = 0; e < N; ++e) {
                    const Sum<T> value = (t + e < N ? low[k] : high[k]).at[(t + e) % N];
                    sums[k].at[e] += value * weights[t];
                    if (BACKWARD) share += value * centre[k].at[e];
                }
            }
            shares[TAPS ? half + offset + t : t] = share;
        }
        if (BACKWARD && !TAPS) write_shares(offset);
    };
    if (reach > 0) slide(-reach * N, true);
    const Index last = half / N * N;
#pragma unroll 2
    for (Index offset = min(N - reach * N, Index(0)); offset < last; offset += N)
        slide(offset, false);
    slide(last, true);

#pragma unroll
    for (int k = 0; k < K; ++k) {
        if (owned[k]) out[begin + first + k * lanes] = convert<T>(sums[k]);
    }
    if (BACKWARD && TAPS) write_shares(-half);
}

// Layout: shares are [row][segment][tap]. Threads: one for each element of grad_y[row][tap].
template <typename T>
__global__ void conv_shift_sum(const Sum<T>* __restrict__ shares, T* __restrict__ grad_y,
                               Index count, Divisor taps, Index segments) {
    const Index i = thread_index();
    if (i >= count) return;
    const auto [row, tap] = split(i, taps);
    Sum<T> sum = 0;
#pragma unroll 8
    for (Index segment = 0; segment < segments; ++segment) {
        sum += shares[(row * segments + segment) * taps.value + tap];
    }
    grad_y[i] = T(sum);
}
