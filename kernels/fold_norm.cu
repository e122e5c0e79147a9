// The small matrices by which a 1x1 convolution's BatchNorm folds into its weights in training.
// tsm/ops/resnet/_folded_norm.py has the formulas.
//
// Layout: row-major. W is [outputs, inputs] in float32. The rounded matrices are parts of the rows
// of a GEMM's weights, so they have a pitch.
//
// Threads: a block takes one row, and its threads share that row's columns.

constexpr int BLOCK = 128;

// Every thread gets the sum, which is made in a fixed order.
__device__ inline float block_sum(float value) {
    float* const warps = reinterpret_cast<float*>(shared_memory);
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warps[0] + warps[1] + warps[2] + warps[3];
}

template <typename Term>
__device__ inline float sum_of(Index count, Term term) {
    float sum = 0;
#pragma unroll 4
    for (Index i = threadIdx.x; i < count; i += BLOCK) sum += term(i);
    return block_sum(sum);
}

// `spread` comes as W times the Gram matrix about the pivot, and leaves as W C.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    fold_norm(const float* __restrict__ weights, float* __restrict__ spread,
              const float* __restrict__ sums, const T* __restrict__ pivot, const float* gammas,
              const float* betas, float* __restrict__ means, float* inverse_stds,
              T* __restrict__ folded, float* bias, float* running_mean, float* running_var,
              long long* batches, double momentum, double eps, double rows, Index inputs,
              Index pitch, Index adds_to_bias) {
    const Index j = blockIdx.x;
    const float share = 1 / rows;
    weights += j * inputs, spread += j * inputs, folded += j * pitch;
    auto mean = [&](Index k) { return float(pivot[k]) + sums[k] * share; };

    const float off_pivot = sum_of(inputs, [&](Index k) { return weights[k] * sums[k] * share; });
    const float variance = max_or_nan(0, sum_of(inputs, [&](Index k) {
                                          spread[k] = (spread[k] - off_pivot * sums[k]) * share;
                                          return spread[k] * weights[k];
                                      }));
    const float inverse_std = rsqrtf(variance + float(eps)), scale = gammas[j] * inverse_std;
    const float batch_mean = sum_of(inputs, [&](Index k) { return weights[k] * mean(k); });
    const float folded_mean = sum_of(inputs, [&](Index k) {
        if (j == 0) means[k] = mean(k);
        const T rounded = T(scale * weights[k]);
        folded[k] = rounded;
        return float(rounded) * mean(k);
    });
    if (threadIdx.x) return;
    inverse_stds[j] = inverse_std;
    bias[j] = (adds_to_bias ? bias[j] : 0) + betas[j] - folded_mean;
    running_mean[j] = (1 - momentum) * running_mean[j] + momentum * batch_mean;
    running_var[j] = (1 - momentum) * running_var[j] + momentum * variance * rows / (rows - 1);
    if (j == 0) ++*batches;
}

// `products` comes as g'a. It leaves as U, of which M = U'W.
template <typename S>
__global__ void __launch_bounds__(BLOCK)
    fold_norm_parameter_grads(const S* __restrict__ weights, S* __restrict__ products,
                              const S* __restrict__ totals, const S* __restrict__ spread,
                              const S* __restrict__ means, const S* inverse_stds, const S* gammas,
                              S* __restrict__ grad_weights, S* grad_gammas, S* grad_betas,
                              double rows, Index inputs) {
    const Index j = blockIdx.x, first = j * inputs;
    const S total = totals[j], inverse_std = inverse_stds[j], scale = gammas[j] * inverse_std;
    auto centred = [&](Index k) { return products[first + k] - total * means[k]; };
    const S grad_gamma =
        inverse_std * sum_of(inputs, [&](Index k) { return centred(k) * weights[first + k]; });
    const S slope = grad_gamma * inverse_std;
    for (Index k = threadIdx.x; k < inputs; k += BLOCK) {
        grad_weights[first + k] = scale * (centred(k) - slope * spread[first + k]);
        products[first + k] = -scale * slope / S(rows) * weights[first + k];
    }
    if (threadIdx.x == 0) grad_gammas[j] = grad_gamma, grad_betas[j] = total;
}

// The weights [F' M] and the bias c of the GEMM that gives the input's gradient.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    fold_norm_input_weights(const T* __restrict__ folded, const float* __restrict__ mixing,
                            const float* __restrict__ totals, const float* __restrict__ means,
                            T* __restrict__ joined, float* bias, double rows, Index outputs,
                            Index inputs, Index pitch) {
    const Index k = blockIdx.x;
    joined += k * (outputs + inputs);
    const float of_grad = sum_of(
        outputs, [&](Index j) { return float(joined[j] = folded[j * pitch + k]) * totals[j]; });
    const float of_input = sum_of(inputs, [&](Index i) {
        return float(joined[outputs + i] = T(mixing[k * inputs + i])) * means[i];
    });
    if (threadIdx.x == 0) bias[k] = -of_grad / float(rows) - of_input;
}
