// Products that read an image's pixels where they lie in shared memory, so that no tap is copied.
//
// Layout: the weights are panels, and their 64 channels are the product's rows. Its columns are
// pixels, in runs of eight neighbouring packs.
//
// Threads: each of a group holds two neighbouring channels, of two neighbouring pixels in each run.

// The output channel whose weights go in a panel's line.
__device__ constexpr int paired_channel(int line) {
    return line / 16 * 16 + line % 8 * 2 + line / 8 % 2;
}

// Adds a panel's kth quarter times two packs of each pixel. The second lies `along` packs after the
// first, and each run `across` packs after the last.
template <typename T, int N>
__device__ inline void start_on_pixels(float (&sums)[N], const Pack<T, 8>* panel, int k,
                                       const Pack<T, 8>* pixels, int offset, int along,
                                       int across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    start_multiply_add<false>(sums, describe(panel) + 2 * k,
                              describe_plain(pixels, along, across) + offset, T());
#else
    const int lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
    unsigned left[4], right[4];
    load_matrices<false>(
        left, panel + 8 * (threadIdx.x / 32 % 4 * 16 + lane % 16) + ((2 * k + high) ^ lane % 8));
#pragma unroll
    for (int run = 0; run < N / 4; run += 2) {
        load_matrices<false>(right,
                             pixels + offset + (run + high) * across + low * along + lane % 8);
        multiply_add(sums + 4 * run, left, right, T());
        multiply_add(sums + 4 * run + 4, left, right + 2, T());
    }
#endif
}
