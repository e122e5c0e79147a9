// A classifier on the mean of each clip's frames, in float32.
//
// Layout: the features are [clip][frame][pack], the weights [class][pack], and the logits
// [clip][class].
//
// Threads: a block takes CLASSES classes of one clip, and its threads share the packs.

template <int CLASSES>
__global__ void clip_logits(const Pack<float, 4>* __restrict__ features,
                            const Pack<float, 4>* __restrict__ weights,
                            const float* __restrict__ bias, float* __restrict__ logits,
                            Divisor blocks_a_clip, Index frames, Index packs, Index classes) {
    const Split place = split(blockIdx.x, blocks_a_clip);
    const Index clip = place.quotient, first = place.remainder * CLASSES;
    auto row = [&](int i) { return min(first + i, classes - 1); };
    for (Index pack = threadIdx.x; pack < packs; pack += blockDim.x) {
#pragma unroll
        for (int i = 0; i < CLASSES; ++i) prefetch(weights + row(i) * packs + pack);
    }
    wait_for_turn();

    const float own_bias = bias[row(threadIdx.x % CLASSES)];
    float sums[CLASSES] = {};
    for (Index pack = threadIdx.x; pack < packs; pack += blockDim.x) {
        Pack<float, 4> own[CLASSES], total = {};
#pragma unroll
        for (int i = 0; i < CLASSES; ++i) own[i] = weights[row(i) * packs + pack];
#pragma unroll 8
        for (Index frame = 0; frame < frames; ++frame)
            accumulate(total, features[(clip * frames + frame) * packs + pack]);
#pragma unroll
        for (int i = 0; i < 4 * CLASSES; ++i) sums[i / 4] += own[i / 4].at[i % 4] * total.at[i % 4];
    }

    float* const of_warps = reinterpret_cast<float*>(shared_memory);
#pragma unroll
    for (int i = 0; i < CLASSES; ++i) {
#pragma unroll
        for (int apart = 1; apart < 32; apart *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], apart);
        if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32 * CLASSES + i] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x >= CLASSES || first + threadIdx.x >= classes) return;
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
        sum += of_warps[warp * CLASSES + threadIdx.x];
    logits[clip * classes + first + threadIdx.x] = sum / frames + own_bias;
}
