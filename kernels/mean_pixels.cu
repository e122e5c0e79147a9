// The mean of each frame's pixels, from NHWC to float32 [frame][channel].
//
// Threads: a warp takes four neighbouring packs, and eight of its threads share each one's pixels.

template <typename T>
__global__ void mean_pixels(const Pack<T, 8>* __restrict__ x, Pack<float, 8>* __restrict__ means,
                            Index count, Divisor packs, Index pixels) {
    const Index own = thread_index() / 32 * 4 + threadIdx.x % 4, first = threadIdx.x % 32 / 4;
    const auto [frame, pack] = split(min(own, count - 1), packs);
    Pack<float, 8> sums = {};
    wait_for_turn();
#pragma unroll 8
    for (Index pixel = first; pixel < pixels; pixel += 8)
        accumulate(sums, x[(frame * pixels + pixel) * packs.value + pack]);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
#pragma unroll
        for (int apart = 4; apart < 32; apart *= 2)
            sums.at[e] += __shfl_xor_sync(~0u, sums.at[e], apart);
        sums.at[e] /= pixels;
    }
    if (own < count && first == 0) means[own] = sums;
}
