// Products that read an image's pixels where they lie in shared memory, so that no tap is copied.
//
// Layout: the weights are panels, and their 64 channels are the product's rows. Its columns are
// pixels, in runs of eight.
//
// Threads: each of a group holds two neighbouring channels, of two neighbouring pixels in each run.

// The output channel whose weights go in a panel's line.
__device__ constexpr int paired_channel(int line) {
    return line / 16 * 16 + line % 8 * 2 + line / 8 % 2;
}

// Adds a panel's kth quarter times two neighbouring packs of each pixel, from `offset` on. A run
// starts `across` packs after the last. Its pixels lie one pack apart, or if SWIZZLED, they are
// lines as in a panel. wgmma takes the swizzle from the address, so a run may start at any line.
template <bool SWIZZLED, typename T, int N>
__device__ inline void start_on_pixels(float (&sums)[N], const Pack<T, 8>* panel, int k,
                                       const Pack<T, 8>* pixels, int offset, int across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    start_multiply_add<false>(sums, describe(panel) + 2 * k,
                              describe(pixels, 1, across, SWIZZLED) + offset, T());
#else
    const int lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
    unsigned left[4], right[4];
    load_matrices<false>(
        left, panel + 8 * (threadIdx.x / 32 % 4 * 16 + lane % 16) + ((2 * k + high) ^ lane % 8));
#pragma unroll
    for (int run = 0; run < N / 4; run += 2) {
        const int at = offset + (run + high) * across + low + lane % 8 * (SWIZZLED ? 8 : 1);
        load_matrices<false>(right, pixels + (SWIZZLED ? at ^ at / 8 % 8 : at));
        multiply_add(sums + 4 * run, left, right, T());
        multiply_add(sums + 4 * run + 4, left, right + 2, T());
    }
#endif
}
