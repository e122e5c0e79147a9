// A ResNet's stem in training. The convolution's result is four times the pool's, and is never
// stored: the backward pass computes it again. The threads are those of stem_band.cuh.
//
// Layout: the pool's pixels are NHWC. A pixel's place is 4 * (line % 4) + column % 4, which tells
// those of a window apart. The chosen places are [frame][strip][line][thread], with a nibble for
// each of a thread's two channels in each of its 16 windows.

using Places = Pack<unsigned, 4>;

__device__ inline unsigned place_of(Index line, Index column) {
    return line % 4u * 4 + column % 4u;
}

__device__ inline Index places_at(const Band& band, Index line) {
    return ((band.frame * band.plan.strips.value + band.strip) * band.pooled_lines + line) * 128;
}

// Picks each window's value that the BatchNorm will make the largest, and leaves each block's sums
// of the values and of their squares in `totals`. It compares distances from a pivot, so that a
// large mean costs no digits, with the place in their last four bits.
template <typename T>
__global__ void __launch_bounds__(128, 2)
    stem_before_norm(const T* __restrict__ frames, const Pack<T, 8>* __restrict__ weights,
                     const float* __restrict__ gammas, Pack<T, 2>* __restrict__ picked,
                     Places* __restrict__ places, Pack<double, 2>* __restrict__ totals, Plan plan) {
    const Band band(plan);
    const int channel = threadIdx.x / 4 * 2;
    const float NONE = bit_cast<float>(0xff800000);
    const float signs[] = {gammas[channel] < 0 ? -1.f : 1.f, gammas[channel + 1] < 0 ? -1.f : 1.f};
    Total own[2] = {};
    float latest[2][WINDOWS], largest[2][WINDOWS];  // in each window, of this line and so far
    Sums<1, COLUMNS> sums;

    auto pool_line = [&](Index y, bool is_own) {
        convolve<T>(sums, 2 * y);
        float before[2], distances[2] = {}, squares[2] = {};
#pragma unroll
        for (int m = 0; m < 2; ++m) {
            const float first = __shfl_sync(~0u, signs[m] * sums(m, 0), band.lane / 4 * 4);
            if (y == band.first_under(band.first - 1)) own[m].pivot = first;
            before[m] = NONE;
        }
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
#pragma unroll
            for (int m = 0; m < 2; ++m) {
                float keys[2];
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const float distance = signs[m] * sums(m, 2 * w + i) - own[m].pivot;
                    const float counted = band.owns_sum(2 * w + i) ? distance : 0;
                    distances[m] += counted, squares[m] += counted * counted;
                    const unsigned place = place_of(y, band.column(i));
                    keys[i] = bit_cast<float>((bit_cast<unsigned>(distance) & ~15u) | place);
                }
                const float odd = band.has_sum(2 * w + 1) ? keys[1] : NONE;
                latest[m][w] =
                    max_or_nan(max_or_nan(band.from_the_left(odd, before[m]), keys[0]), odd);
                largest[m][w] = max_or_nan(largest[m][w], latest[m][w]);
                before[m] = odd;
            }
        }
#pragma unroll
        for (int m = 0; m < 2; ++m) {
            if (is_own) own[m].distances += distances[m], own[m].squares += squares[m];
        }
    };

    auto pool = [&](Index line) {
#pragma unroll 1
        for (Index y = band.first_under(line); y < band.end_under(line); ++y)
            pool_line(y, line >= band.first);
    };
    auto store = [&](Index line) {
        Places chosen = {};
        Pack<T, 2>* const to = picked + (32 * (band.pooled(line) + band.quarter) + threadIdx.x / 4);
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
            Pack<float, 2> values;
#pragma unroll
            for (int m = 0; m < 2; ++m) {
                const unsigned key = bit_cast<unsigned>(largest[m][w]);
                chosen.at[w / 4] |= key % 16 << (w % 4 * 8 + 4 * m);
                values.at[m] = signs[m] * (bit_cast<float>(key & ~15u) + own[m].pivot);
                largest[m][w] = latest[m][w];  // an odd line is in the next window too
            }
            const Pack<T, 2> pair = convert<T>(values);
            if (band.owns_sum(2 * w)) to[32 * 4 * w] = pair;
        }
        places[places_at(band, line) + threadIdx.x] = chosen;
    };
#pragma unroll
    for (int i = 0; i < 2 * WINDOWS; ++i) largest[i / WINDOWS][i % WINDOWS] = NONE;
    band.sweep(frames, weights, pool, store);

    const Index own_columns = min(band.columns - band.left, Index(COLUMNS)) - (band.left ? 2 : 0);
    const double count = (min(2 * band.end, band.lines) - 2 * band.first) * own_columns;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
#pragma unroll
        for (int apart = 1; apart < 4; apart *= 2) {
            own[m].distances += __shfl_xor_sync(~0u, own[m].distances, apart);
            own[m].squares += __shfl_xor_sync(~0u, own[m].squares, apart);
        }
        Pack<double, 2> total = own[m].of(count);
        total.at[0] *= signs[m];
        if (band.quarter == 0) totals[blockIdx.x * CHANNELS + channel + m] = total;
    }
}

// grads[tap line] += a line's gradient, as pairs in the layout of its sums, times its windows.
template <typename T>
__device__ inline void add_windows(float (&grads)[7][16], const unsigned (&pairs)[COLUMNS / 4],
                                   int top) {
    pin(grads);
    open_products();
#pragma unroll
    for (int i = 0; i < 7 * COLUMNS / 16; ++i) {
        const int y = i % 7, k = i / 7;
        const Pack<T, 8>* const windows = ring_line<T>(top + y);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        start_multiply_add(grads[y], pairs + 4 * k, describe(windows, 8, 1, false) + 16 * k, T());
#else
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int n = 0; n < 4; n += 2) {
            unsigned right[4];
            load_matrices<true>(right, windows + 16 * k + lane % 16 + n + lane / 16);
            multiply_add(grads[y] + 4 * n, pairs + 4 * k, right, T());
            multiply_add(grads[y] + 4 * n + 4, pairs + 4 * k, right + 2, T());
        }
#endif
    }
    close_products();
    finish_products_but<0>();
    pin(grads);
}

// Each block's share of the weights' gradient, as [channel][colour][7][7]. `grad` is that of the
// picked values after their BatchNorm. `share` is as in batch_norm.cu.
//
// After the weights come three of the pool's lines, each with its places and then its gradient, in
// which pack p of window w lies at p ^ 2 (w % 4).
template <typename T>
__global__ void __launch_bounds__(128, 2)
    stem_weight_grad(const T* __restrict__ frames, const Pack<T, 8>* __restrict__ weights,
                     const Pack<T, 8>* __restrict__ grad, const Places* __restrict__ places,
                     float* __restrict__ partials, const float* means, const float* variances,
                     const float* gammas, double eps, const float* grad_gammas,
                     const float* grad_betas, double share, Plan plan) {
    const Band band(plan);
    const int channel = threadIdx.x / 4 * 2;
    auto pooled_in = [&](Index line) {
        return reinterpret_cast<Places*>(weight_panels<T>() + 4 * PANEL) +
               line % 3u * (128 + PANEL);
    };
    auto fetch = [&](Index line) {
        const bool exists = line < band.pooled_lines;
        start_copy_or_zeros(pooled_in(line) + threadIdx.x, places,
                            exists * (places_at(band, line) + threadIdx.x), exists);
#pragma unroll
        for (int i = threadIdx.x; i < PANEL; i += 128) {
            const bool wanted = exists && band.owns(band.left + i / 8 * 2);
            start_copy_or_zeros(pooled_in(line) + 128 + (i ^ i / 8 % 4 * 2), grad,
                                wanted * (8 * band.pooled(line) + i), wanted);
        }
        end_stage();
    };
    Sums<1, COLUMNS> sums;
    // An odd column lies in the window to its right too, which the quad's next thread picked from.
    auto add_picked = [&](Index line, Index y) {
        const Places* const chosen = pooled_in(line);
        const Places own = chosen[threadIdx.x];
        Places next = chosen[threadIdx.x - band.quarter + (band.quarter + 1) % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (band.quarter == 3)
                next.at[i] = next.at[i] >> 8 | (i < 3 ? next.at[i + 1] << 24 : 0);
        }
        auto given = [&](int window) {
            const int at = window % 64 * 32 + (threadIdx.x / 4 ^ window % 4 * 8);
            return convert<float>(reinterpret_cast<const Pack<T, 2>*>(chosen + 128)[at]);
        };
        const unsigned even = 0x11111111 * place_of(y, band.column(0)), odd = even + 0x11111111;
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
            const auto here = given(4 * w + band.quarter), right = given(4 * w + band.quarter + 1);
#pragma unroll
            for (int m = 0; m < 2; ++m) {
                const unsigned nibble = 15u << (w % 4 * 8 + 4 * m);
                if (!((own.at[w / 4] ^ even) & nibble)) sums(m, 2 * w) += here.at[m];
                if (!((own.at[w / 4] ^ odd) & nibble)) sums(m, 2 * w + 1) += here.at[m];
                if (!((next.at[w / 4] ^ odd) & nibble)) sums(m, 2 * w + 1) += right.at[m];
            }
        }
    };

    float inverse_stds[2], slopes[2], offsets[2], grads[7][16] = {};
#pragma unroll
    for (int m = 0; m < 2; ++m) {
        inverse_stds[m] = rsqrtf(variances[channel + m] + float(eps));
        slopes[m] = float(share) * grad_gammas[channel + m] * inverse_stds[m];
        offsets[m] = slopes[m] * means[channel + m] - float(share) * grad_betas[channel + m];
    }
    auto add_line = [&](Index line) {
        if (line + 2 >= band.first && line + 2 <= band.end) fetch(line + 2);
        if (line < band.first) return;
#pragma unroll 1
        for (Index y = 2 * line; y < band.end_under(line); ++y) {
            convolve<T>(sums, 2 * y);
#pragma unroll
            for (int i = 0; i < COLUMNS / 2; ++i) {
                float& value = sums(i % 2, i / 2);
                value = band.owns_sum(i / 2) ? offsets[i % 2] - slopes[i % 2] * value : 0;
            }
#pragma unroll 1
            for (Index covering = line; covering <= (y + 1) / 2; ++covering)
                add_picked(covering, y);
            unsigned pairs[COLUMNS / 4];
#pragma unroll
            for (int i = 0; i < COLUMNS / 4; ++i) {
                const Pack<float, 2> pair = {sums.at[0][2 * i], sums.at[0][2 * i + 1]};
                pairs[i] = bit_cast<unsigned>(convert<T>(pair));
            }
            add_windows<T>(grads, pairs, 2 * y);
        }
    };
    band.sweep(frames, weights, add_line, [](Index) {});

#pragma unroll
    for (int i = 0; i < 7 * 16; ++i) {
        const int y = i / 16, m = i / 2 % 2, tap = i % 16 / 4 * 8 + 2 * band.quarter + i % 2;
        const Index at = ((Index(blockIdx.x) * CHANNELS + channel + m) * 3 + tap % 4) * 7 + y;
        if (tap % 4 < 3 && tap / 4 < 7)
            partials[7 * at + tap / 4] = grads[y][i % 16] * gammas[channel + m] * inverse_stds[m];
    }
}
