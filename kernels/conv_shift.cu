// Layout: x and out are [row][pack], y is [row][tap].
//
// Threads: a team of `lanes` neighbours in a warp owns one segment of a row, and each thread owns K
// packs of it, `lanes` apart, so that accesses coalesce. Short rows get small teams. A thread slides
// a window of two packs along the row, round its end, and applies the N taps that the window covers.
//
// With BACKWARD, x is the output's gradient and the taps are reversed, which gives the input's
// gradient. The same window times forward_x gives the taps' gradient, so both take one pass. Each
// team leaves its share of that in grad_y[row][segment][tap], to be summed without atomics.

template <typename T, int N, int K, bool BACKWARD>
__global__ void conv_shift(const Pack<T, N>* __restrict__ x, const T* __restrict__ y,
                           Pack<T, N>* __restrict__ out, const Pack<T, N>* __restrict__ forward_x,
                           Sum<T>* __restrict__ grad_y, Index rows, Index packs, Index taps,
                           Divisor segments, Index log_lanes) {
    const int lanes = 1 << log_lanes;
    const int lane = threadIdx.x & (lanes - 1);
    const Index team = thread_index() >> log_lanes;
    const auto [row, segment] = split(team, segments);
    const bool has_row = row < rows;  // spare threads stay, because they take part in shuffles
    const Index first = segment * K * lanes + lane;
    const Index half = taps / 2;
    const Index reach = (half + N - 1) / N;
    x += row * packs;
    y += row * taps + half;

    bool owned[K];
    Index cursor[K];
    Pack<T, N> low[K] = {}, high[K] = {}, centre[K] = {};
    Pack<Sum<T>, N> sums[K] = {};
#pragma unroll
    for (int k = 0; k < K; ++k) {
        const Index pack = first + k * lanes;
        owned[k] = has_row && pack < packs;
        cursor[k] = pack < reach ? pack - reach + packs : pack - reach;
        if (owned[k]) low[k] = x[cursor[k]];
        if (BACKWARD && owned[k]) centre[k] = forward_x[row * packs + pack];
    }

    for (Index offset = -reach * N; offset <= half; offset += N) {
        const int begin = clamp(-half - offset, 0, N), end = clamp(half + 1 - offset, 0, N);
        T weights[N] = {};
#pragma unroll
        for (int t = 0; t < N; ++t) {
            if (has_row && begin <= t && t < end) weights[t] = y[BACKWARD ? -offset - t : offset + t];
        }
        Sum<T> window[K][2 * N];
#pragma unroll
        for (int k = 0; k < K; ++k) {
            cursor[k] = cursor[k] + 1 == packs ? 0 : cursor[k] + 1;
            if (owned[k]) high[k] = x[cursor[k]];
        }
#pragma unroll
        for (int k = 0; k < K; ++k) {
#pragma unroll
            for (int e = 0; e < N; ++e) {
                window[k][e] = Sum<T>(low[k].at[e]);
                window[k][N + e] = Sum<T>(high[k].at[e]);
            }
            low[k] = high[k];
        }

        Sum<T> shares[N] = {};
#pragma unroll
        for (int t = 0; t < N; ++t) {
            if (t < begin || t >= end) continue;  // a zero weight would turn an infinity into NaN
#pragma unroll
            for (int k = 0; k < K; ++k) {
#pragma unroll
                for (int e = 0; e < N; ++e) {
                    sums[k].at[e] += window[k][t + e] * Sum<T>(weights[t]);
                    if (BACKWARD) shares[t] += window[k][t + e] * Sum<T>(centre[k].at[e]);
                }
            }
        }
        if (BACKWARD) {
            for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
                for (int t = 0; t < N; ++t) shares[t] += __shfl_xor_sync(~0u, shares[t], distance);
            }
#pragma unroll
            for (int t = 0; t < N; ++t) {
                if (has_row && lane == 0 && begin <= t && t < end) {
                    grad_y[team * taps + half - offset - t] = shares[t];
                }
            }
        }
    }

#pragma unroll
    for (int k = 0; k < K; ++k) {
        if (owned[k]) out[row * packs + first + k * lanes] = convert<T>(sums[k]);
    }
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
