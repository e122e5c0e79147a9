// A long sum over a small result, cut into parts so that it keeps more processors busy. The blocks
// of a cluster, which Hopper starts together, take a part each.
//
// Layout: the last block's shared memory receives the others' sums, as [part][pack][thread].
//
// Threads: each hands its sums to its namesake in the last block, which adds them in order.

#ifdef __CUDACC__
#if __CUDA_ARCH__ >= 900
#define HOPPER asm volatile
#else
#define HOPPER(...) __trap()
#endif

// The halves of a barrier for the whole cluster. Only the second waits.
__device__ inline void arrive_in_cluster() { HOPPER("barrier.cluster.arrive;" :: : "memory"); }

__device__ inline void wait_for_cluster() { HOPPER("barrier.cluster.wait;" :: : "memory"); }

// The same place in the shared memory of another of the cluster's blocks.
template <typename P>
__device__ inline P* in_block(P* own, [[maybe_unused]] int block) {
    HOPPER("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}
#endif

struct Part {
    const int own, last;

    // A block may write to another only once that has begun.
    __device__ Part(int own, int parts) : own(own), last(parts - 1) {
        if (last) arrive_in_cluster();
    }
    __device__ bool is_last() const { return own == last; }

    // Leaves the whole sums in the last block.
    template <int N>
    __device__ void join(float (&sums)[N], void* room) const {
        if (!last) return;
        Pack<float, 4>* const box = static_cast<Pack<float, 4>*>(room) + threadIdx.x;
        wait_for_cluster();
        if (!is_last()) {
            Pack<float, 4>* const to = in_block(box, last) + own * N / 4 * blockDim.x;
#pragma unroll
            for (int i = 0; i < N; i += 4)
                to[i / 4 * blockDim.x] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        }
        arrive_in_cluster();
        wait_for_cluster();
        if (!is_last()) return;
#pragma unroll 1
        for (int part = 0; part < last; ++part) {
#pragma unroll
            for (int i = 0; i < N; i += 4) {
                const Pack<float, 4> other = box[(part * N + i) / 4 * blockDim.x];
#pragma unroll
                for (int e = 0; e < 4; ++e) sums[i + e] += other.at[e];
            }
        }
    }
};
