// BatchNorm with the residual add, the ReLU and the next block's temporal shift, in two passes
// forward (statistics, apply) and two backward (parameter gradients, input gradient).
//
// Layout: NHWC, that is [row][pack] with a row for each pixel of each frame. The ReLU's mask has a
// byte for each pack of the shifted result, as [tile][row][lane].
//
// Threads: the packs of a row are cut into tiles of `lanes`. A thread keeps to one pack, so that
// its channels' coefficients stay in registers; a team of `lanes` threads takes a row, and a
// block's teams take neighbouring rows. There are just enough blocks to fill the GPU, and they
// sweep the rows together. The sums sweep backwards, so that each pass starts on what the last one
// left in L2.

constexpr int BLOCK = 512;

struct Grid {
    Divisor lanes, tiles;
    alignas(8) Index teams, bands, rows, packs;  // a tile's blocks are its bands
};

struct Thread : Grid {
    Index team, lane, band, tile, pack;

    __device__ Thread(const Grid& grid) : Grid(grid) {
        const Split thread = split(threadIdx.x, lanes), block = split(blockIdx.x, tiles);
        team = thread.quotient, lane = thread.remainder;
        band = block.quotient, tile = block.remainder;
        pack = tile * lanes.value + lane;
    }
    __device__ Index at(Index row) const { return row * packs + pack; }
    __device__ Index mask_at(Index row) const { return (tile * rows + row) * lanes.value + lane; }

    // Loads ROWS rows before it uses the first, to keep the memory busy.
    template <int ROWS, bool BACKWARDS, typename Load, typename Use>
    __device__ void sweep(Load load, Use use) const {
        auto row = [&](Index i) { return BACKWARDS ? rows - 1 - i : i; };
#pragma unroll 1
        for (Index i = band * ROWS * teams + team; i < rows; i += bands * ROWS * teams) {
            if (i + (ROWS - 1) * teams >= rows) {
#pragma unroll 1
                for (; i < rows; i += teams) use(row(i), load(row(i)));
                return;
            }
            decltype(load(i)) loaded[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) loaded[r] = load(row(i + r * teams));
#pragma unroll
            for (int r = 0; r < ROWS; ++r) use(row(i + r * teams), loaded[r]);
        }
    }
};

// Where a row of the result goes, for the branch and the skip connection of the next block. The
// shift's groups end at whole packs. The skip may want only every second line and column.
struct Fork {
    Divisor width, height, num_segments;
    alignas(8) Index first_end, second_end, first_step, second_step;
    alignas(8) Index halved, skip_width, skip_height, copied_packs, copy_row_pitch, copy_pack_pitch;

    struct Route {
        Index row, branch_row, skip_row;
        bool in_clip, in_skip;  // a row that leaves its clip stands for the zeros at the other end
    };

    // Of a row of the result, or of the one that ends up in this row OF_BRANCH.
    template <bool OF_BRANCH>
    __device__ Route route(Index row, Index pack) const {
        const auto [line, x] = split(row, width);
        const auto [frame, y] = split(line, height);
        const Index step = (pack < first_end ? first_step : pack < second_end ? second_step : 0) *
                           (OF_BRANCH ? 1 : -1);
        const Index time = split(frame, num_segments).remainder + step;
        const bool in_clip = 0 <= time && time < num_segments.value;
        const Index frames = in_clip ? step : step * (1 - num_segments.value);
        const Index other = row + frames * height.value * width.value;
        const Index skip_line = (frame + OF_BRANCH * frames) * skip_height + (y >> halved);
        return {OF_BRANCH ? other : row, OF_BRANCH ? row : other,
                skip_line * skip_width + (x >> halved), in_clip, !((x | y) & halved)};
    }
};

// Sums two values a channel over the whole grid, in a fixed order, and calls finish(channel, first,
// second). The tile's last block to arrive adds up what the others left in `partials`. All threads
// add: each takes one part of a channel's terms.
template <int N, typename Finish>
__device__ inline void sum_channels(const Thread& me, Pack<double, N> first, Pack<double, N> second,
                                    double2* partials, unsigned* arrivals, Finish finish) {
    const int lanes = me.lanes.value, channels = lanes * N, parts = me.teams / N;
    const int part = me.team / N, element = me.team % N, slot = element * lanes + me.lane;
    auto part_of = [&](const Pack<double, N>& values) {
        double* const table = reinterpret_cast<double*>(shared_memory);
#pragma unroll
        for (int e = 0; e < N; ++e) table[e * blockDim.x + threadIdx.x] = values.at[e];
        __syncthreads();
        double sum = 0;
#pragma unroll 8
        for (int team = part; team < me.teams; team += parts)
            sum += table[element * blockDim.x + team * lanes + me.lane];
        __syncthreads();
        return sum;
    };
    auto whole_of = [&](double2 own) {  // for the threads of the first part
        double2* const table = reinterpret_cast<double2*>(shared_memory);
        table[threadIdx.x] = own;
        __syncthreads();
#pragma unroll 8
        for (int other = 1; other < (part ? 0 : parts); ++other)
            own.x += table[other * channels + slot].x, own.y += table[other * channels + slot].y;
        return own;
    };

    double2 sums = whole_of({part_of(first), part_of(second)});
    if (me.bands > 1) {
        partials += me.tile * me.bands * channels + slot;
        if (!part) partials[me.band * channels] = sums;
        __syncthreads();
        bool is_last = false;
        if (threadIdx.x == 0) {
            __threadfence();
            // The count wraps to zero, ready for the next launch.
            is_last = atomicInc(arrivals + me.tile, me.bands - 1) == me.bands - 1;
            if (is_last) __threadfence();
        }
        if (!__syncthreads_or(is_last)) return;
        constexpr int AT_ONCE = 9;
        sums = {};
#pragma unroll 1
        for (Index band = part; band < me.bands; band += AT_ONCE * parts) {
            double2 loaded[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i)
                loaded[i] = __ldcg(partials + min(band + i * parts, me.bands - 1) * channels);
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                if (band + i * parts < me.bands) sums.x += loaded[i].x, sums.y += loaded[i].y;
            }
        }
        sums = whole_of(sums);
    }
    if (!part) finish(me.pack * N + element, sums.x, sums.y);
}

// Notes a channel's statistics, from the sums of its values and of their squares.
struct Statistics {
    float *means, *variances, *running_mean, *running_var;
    long long* batches;
    double momentum, count;

    __device__ void operator()(Index c, double sum, double squares) const {
        const double mean = sum / count;
        const double spread = squares - sum * mean < 0 ? 0 : squares - sum * mean;
        means[c] = mean, variances[c] = spread / count;
        running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean;
        running_var[c] = (1 - momentum) * running_var[c] + momentum * spread / (count - 1);
        if (c == 0) ++*batches;
    }
};

template <typename T, int N>
__global__ void __launch_bounds__(BLOCK, 1)
    batch_norm_statistics(const Pack<T, N>* __restrict__ x, float* means, float* variances,
                          float* running_mean, float* running_var, long long* batches,
                          double momentum, double values, double2* partials, unsigned* arrivals,
                          Grid grid) {
    constexpr int ROWS = 8;
    const Thread me(grid);
    const Index first_row = max(me.rows - 1 - (me.band * ROWS * me.teams + me.team), Index(0));
    const Pack<float, N> pivots = convert<float>(x[me.at(first_row)]);
    Total totals[N];
#pragma unroll
    for (int e = 0; e < N; ++e) totals[e].pivot = pivots.at[e];
    Index count = 0;
    me.sweep<ROWS, true>([&](Index row) { return x[me.at(row)]; }, [&](Index, Pack<T, N> loaded) {
        const Pack<float, N> value = convert<float>(loaded);
        ++count;
#pragma unroll
        for (int e = 0; e < N; ++e) totals[e].add(value.at[e]);
    });

    Pack<double, N> sum, sum_of_squares;
#pragma unroll
    for (int e = 0; e < N; ++e) {
        const Pack<double, 2> both = totals[e].of(count);
        sum.at[e] = both.at[0], sum_of_squares.at[e] = both.at[1];
    }
    sum_channels(
        me, sum, sum_of_squares, partials, arrivals,
        Statistics{means, variances, running_mean, running_var, batches, momentum, values});
}

// The same from the totals that a convolution has left, with a pack for each channel.
template <typename T, int N>
__global__ void __launch_bounds__(BLOCK, 1)
    batch_norm_from_totals(const Pack<T, N>* __restrict__ totals, float* means, float* variances,
                           float* running_mean, float* running_var, long long* batches,
                           double momentum, double values, double2* partials, unsigned* arrivals,
                           Grid grid) {
    const Thread me(grid);
    Pack<T, N> both = {};
    me.sweep<8, true>([&](Index row) { return totals[me.at(row)]; },
                      [&](Index, Pack<T, N> loaded) { accumulate(both, loaded); });
    sum_channels<1>(
        me, {both.at[0]}, {both.at[1]}, partials, arrivals,
        Statistics{means, variances, running_mean, running_var, batches, momentum, values});
}

enum Skip { NO_SKIP, IDENTITY, NORMALISED };

// Writes the result to `branch`, shifted, and its first packs to `copy`, unshifted. The skip
// connection is read in the same form: its first packs from `front`, the rest from `skip`.
//
// Memory is slow to write half of a 32-byte sector, and a group of the shift may be one pack. So
// threads gather the branch's rows, and a copy of only the first packs is [pack][row].
template <typename T, int N, Skip SKIP>
__global__ void __launch_bounds__(BLOCK, 1)
    batch_norm_apply(const Pack<T, N>* __restrict__ x, Pack<T, N>* __restrict__ branch,
                     Pack<T, N>* __restrict__ copy, unsigned char* __restrict__ mask,
                     const Pack<T, N>* __restrict__ skip, const Pack<T, N>* __restrict__ front,
                     Index front_packs, const float* means, const float* variances,
                     const float* weights, const float* biases, double eps, const float* skip_means,
                     const float* skip_variances, const float* skip_weights,
                     const float* skip_biases, double skip_eps, Grid grid, Fork fork) {
    const Thread me(grid);
    float mean[N], scale[N], bias[N], skip_mean[N], skip_scale[N];
#pragma unroll
    for (int e = 0; e < N; ++e) {
        const Index c = me.pack * N + e;
        mean[e] = means[c], scale[e] = weights[c] * rsqrtf(variances[c] + float(eps));
        bias[e] = biases[c];
        if constexpr (SKIP == NORMALISED) {
            skip_mean[e] = skip_means[c], bias[e] += skip_biases[c];
            skip_scale[e] = skip_weights[c] * rsqrtf(skip_variances[c] + float(skip_eps));
        }
    }
    const bool in_front = me.pack < front_packs;
    const Pack<T, N>* __restrict__ const source = in_front ? front : skip;
    const Index first = me.pack * (in_front ? me.rows : 1), pitch = in_front ? 1 : me.packs;

    struct Loaded {
        Pack<T, N> x, skip;
        Fork::Route route;
    };
    auto load = [&](Index branch_row) {
        const Fork::Route route = fork.route<true>(branch_row, me.pack);
        return Loaded{x[me.at(route.row)],
                      load_or_zeros(source, first + route.row * pitch, SKIP != NO_SKIP), route};
    };
    me.sweep<SKIP == NO_SKIP ? 8 : 4, false>(load, [&](Index row, Loaded loaded) {
        Pack<float, N> y = convert<float>(loaded.x);
        const Pack<float, N> added = convert<float>(loaded.skip);
        unsigned passed = 0;
#pragma unroll
        for (int e = 0; e < N; ++e) {
            y.at[e] = (y.at[e] - mean[e]) * scale[e] + bias[e];
            if constexpr (SKIP == IDENTITY) y.at[e] += added.at[e];
            if constexpr (SKIP == NORMALISED)
                y.at[e] += (added.at[e] - skip_mean[e]) * skip_scale[e];
            if (y.at[e] <= 0) y.at[e] = 0;
            else passed |= 1 << e;
        }
        const Pack<T, N> result = convert<T>(y);
        const Fork::Route route = loaded.route;
        branch[me.at(row)] = load_or_zeros(&result, 0, route.in_clip);
        if (route.in_skip && me.pack < fork.copied_packs) {
            copy[route.skip_row * fork.copy_row_pitch + me.pack * fork.copy_pack_pitch] = result;
        }
        if (mask) mask[me.mask_at(row)] = passed;
    });
}

// The gradient before the ReLU is the branch's, shifted back, plus the skip connection's, under the
// mask. It is written to `joined` if that is given. Without a mask, everything passes.
template <typename T, int N>
__global__ void __launch_bounds__(BLOCK, 1)
    batch_norm_parameter_grads(const Pack<T, N>* __restrict__ x,
                               const Pack<T, N>* __restrict__ grad_branch,
                               const Pack<T, N>* __restrict__ grad_skip,
                               const unsigned char* __restrict__ mask,
                               Pack<T, N>* __restrict__ joined, const float* means,
                               const float* variances, double eps, float* grad_weights,
                               float* grad_biases, double2* partials, unsigned* arrivals, Grid grid,
                               Fork fork) {
    const Thread me(grid);
    Pack<float, N> mean, products = {}, grads = {};
#pragma unroll
    for (int e = 0; e < N; ++e) mean.at[e] = means[me.pack * N + e];

    struct Loaded {
        Pack<T, N> x, branch, skip;
        unsigned passed;
    };
    auto load = [&](Index row) {
        const Fork::Route route = fork.route<false>(row, me.pack);
        return Loaded{x[me.at(row)],
                      load_or_zeros(grad_branch, me.at(route.branch_row), route.in_clip),
                      load_or_zeros(grad_skip, me.at(route.skip_row), grad_skip && route.in_skip),
                      mask ? mask[me.mask_at(route.branch_row)] : ~0u};
    };
    me.sweep<4, true>(load, [&](Index row, Loaded loaded) {
        Pack<float, N> grad = convert<float>(loaded.branch);
        accumulate(grad, loaded.skip);
        grad = keep(grad, loaded.passed);
        if (joined) joined[me.at(row)] = convert<T>(grad);
        const Pack<float, N> value = convert<float>(loaded.x);
#pragma unroll
        for (int e = 0; e < N; ++e) products.at[e] += grad.at[e] * (value.at[e] - mean.at[e]);
        accumulate(grads, grad);
    });
    sum_channels(me, convert<double>(products), convert<double>(grads), partials, arrivals,
                 [&](Index c, double product, double grad) {
                     grad_weights[c] = product / sqrt(variances[c] + eps), grad_biases[c] = grad;
                 });
}

// `share` is one over the number of values behind the statistics, or zero if they are frozen.
template <typename T, int N>
struct InputGrad {
    float mean[N], scale[N], offset[N], slope[N];

    __device__ InputGrad(Index pack, const float* means, const float* variances,
                         const float* weights, float eps, const float* grad_weights,
                         const float* grad_biases, float share) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
            const Index c = pack * N + e;
            const float inverse_std = rsqrtf(variances[c] + eps);
            mean[e] = means[c], scale[e] = weights[c] * inverse_std;
            offset[e] = share * grad_biases[c], slope[e] = share * grad_weights[c] * inverse_std;
        }
    }
    __device__ Pack<T, N> operator()(Pack<T, N> x, Pack<float, N> grad) const {
        const Pack<float, N> value = convert<float>(x);
#pragma unroll
        for (int e = 0; e < N; ++e) {
            grad.at[e] = (grad.at[e] - offset[e] - (value.at[e] - mean[e]) * slope[e]) * scale[e];
        }
        return convert<T>(grad);
    }
};

template <typename T, int N>
__global__ void __launch_bounds__(BLOCK, 1)
    batch_norm_input_grad(const Pack<T, N>* __restrict__ x, const Pack<T, N>* __restrict__ grad,
                          const unsigned char* __restrict__ mask, Pack<T, N>* __restrict__ grad_x,
                          const float* means, const float* variances, const float* weights,
                          double eps, const float* grad_weights, const float* grad_biases,
                          double share, Grid grid) {
    const Thread me(grid);
    const InputGrad<T, N> input_grad(me.pack, means, variances, weights, eps, grad_weights,
                                     grad_biases, share);
    struct Loaded {
        Pack<T, N> x, grad;
        unsigned passed;
    };
    auto load = [&](Index row) {
        return Loaded{x[me.at(row)], grad[me.at(row)], mask ? mask[me.mask_at(row)] : ~0u};
    };
    me.sweep<4, false>(load, [&](Index row, Loaded loaded) {
        grad_x[me.at(row)] = input_grad(loaded.x, keep(convert<float>(loaded.grad), loaded.passed));
    });
}

// The same through the stem's max-pool, whose windows chose the `taps`. The rows are the pool's.
// Each stands for two by two pixels of x, which lie in its window and the next ones down and
// across.
template <typename T, int N>
__global__ void __launch_bounds__(BLOCK, 1)
    batch_norm_pooled_grad(const Pack<T, N>* __restrict__ x, const Pack<T, N>* __restrict__ grad,
                           const Pack<unsigned char, N>* __restrict__ taps,
                           Pack<T, N>* __restrict__ grad_x, const float* means,
                           const float* variances, const float* weights, double eps,
                           const float* grad_weights, const float* grad_biases, double share,
                           Grid grid, Axis down, Axis across) {
    const Thread me(grid);
    const InputGrad<T, N> input_grad(me.pack, means, variances, weights, eps, grad_weights,
                                     grad_biases, share);
    me.sweep<1, false>([](Index) { return 0; }, [&](Index row, int) {
        const auto [line, column] = split(row, across.windows);
        const auto [frame, top] = split(line, down.windows);
        const Index corner =
            (frame * down.pixels.value + 2 * top) * across.pixels.value + 2 * column;
        Pack<T, N> pixels[4], grads[4];
        Pack<unsigned char, N> chosen[4];
        Index at[4];
        bool exists[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            exists[k] = down.holds(2 * top + k / 2) && across.holds(2 * column + k % 2);
            at[k] = me.at(corner + k / 2 * across.pixels.value + k % 2);
            pixels[k] = load_or_zeros(x, at[k], exists[k]);
            const Index window = me.at(row + k / 2 * across.windows.value + k % 2);
            const bool inside =
                top + k / 2 < down.windows.value && column + k % 2 < across.windows.value;
            grads[k] = load_or_zeros(grad, window, inside);
            chosen[k] = load_or_zeros(taps, window, inside);
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            Pack<float, N> sum = {};
#pragma unroll
            for (int w = 0; w < 4; ++w) {
                const int tap_row = k / 2 + 1 - w / 2 * 2, tap_column = k % 2 + 1 - w % 2 * 2;
                if (tap_row < 0 || tap_column < 0) continue;
                const Pack<float, N> given = convert<float>(grads[w]);
#pragma unroll
                for (int e = 0; e < N; ++e) {
                    if (chosen[w].at[e] == tap_row * 3 + tap_column) sum.at[e] += given.at[e];
                }
            }
            if (exists[k]) grad_x[at[k]] = input_grad(pixels[k], sum);
        }
    });
}
