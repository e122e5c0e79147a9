// Layout: x and `out` are NHWC, [pixel][pack], and the caches are [pixel][moving pack].
//
// Threads: one for each pack of x. A moving pack goes to the next cache, and the last cache's takes
// its place. Without a last cache zeros do.

template <typename Word, int N>
__global__ void exchange_channels(const Pack<Word, N>* __restrict__ x,
                                  const Pack<Word, N>* __restrict__ cache,
                                  Pack<Word, N>* __restrict__ out,
                                  Pack<Word, N>* __restrict__ next_cache, Index count,
                                  Divisor packs, Index moving_packs) {
    const Index i = thread_index();
    if (i >= count) return;
    const auto [pixel, pack] = split(i, packs);
    Pack<Word, N> value = x[i];
    if (pack < moving_packs) {
        next_cache[pixel * moving_packs + pack] = value;
        value = load_or_zeros(cache, pixel * moving_packs + pack, cache != nullptr);
    }
    out[i] = value;
}
