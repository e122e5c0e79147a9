// A bottleneck's last 1x1 convolution and the next block's first, for inference:
//   wide = relu([x, side] * weights + bias + skip)
//   next = relu(shift(wide) * next_weights + next_bias)
//
// Layout: NHWC in packs. A block's 128 rows are a few pixels in every frame of their clip, so the
// shift moves a pack by one row. x stays in shared memory. The wide tensor passes through it a
// panel at a time. So do the weights, which the host has laid out as the stages that one bulk copy
// each brings in: a panel's weights, and the next weights for the panel before. If `halved`, only
// every second line and pixel of the wide tensor is written.
//
// Threads: two groups, of 64 rows each. While they finish one panel of the wide tensor, the tensor
// cores multiply the one before.

constexpr int ROWS = 128, LINES = 32, PREFETCHED = 2, BIAS_PACKS = 16;

struct Plan {
    Divisor num_segments, pixels, width;
    alignas(8) Index places, places_a_block, steps, side_steps, panels, halved;
    Strides x, skip, wide, next;  // `skip` is the side, if there is one
    Shift shift;

    __device__ Pixel operator[](int row) const {
        const auto [own, time] = split(row, num_segments);
        const Index place = blockIdx.x * places_a_block + own;
        const auto [clip, pixel] = split(min(place, places - 1), pixels);
        const auto [y, across] = split(pixel, width);
        return {clip * num_segments.value + time, y, across, time,
                own < places_a_block && place < places};
    }
};

// Copies of many packs, two at a time. On Hopper the copy engine makes them, since threads take as
// long to start a stage's copies as the tensor cores take to multiply it.
struct BulkCopies {
    void* barrier;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // for sm_120 the compiler would call the driver for each
    __device__ void prepare() const {
        if (threadIdx.x == 0)
            asm volatile("mbarrier.init.shared.b64 [%0], 2;" ::"r"(shared_address(barrier))
                         : "memory");
        publish();
    }
    __device__ void start(void* to, const void* from, int packs) const {
        if (threadIdx.x) return;
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1], %2, [%3];"
            :
            : "r"(shared_address(to)), "l"(from), "r"(16 * packs), "r"(shared_address(barrier))
            : "memory");
    }
    __device__ void finish(int number) const {
        for (unsigned done = 0; !done;) {
            asm volatile(
                "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
                "selp.u32 %0, 1, 0, p;}"
                : "=r"(done)
                : "r"(shared_address(barrier)), "r"(number % 2)
                : "memory");
        }
    }
#else
    __device__ void prepare() const {}
    __device__ void start(void* to, const void* from, int packs) const {
        for (int i = threadIdx.x; i < packs; i += blockDim.x) {
            start_copy_or_zeros(static_cast<char*>(to) + 16 * i, from, i, true);
        }
        end_stage();
    }
    __device__ void finish(int) const { finish_stages_but<0>(); }
#endif
};

template <typename T>
__device__ inline Pack<T, 8> rectified(Pack<float, 8> values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values.at[e] = max_or_nan(values.at[e], 0);
    return convert<T>(values);
}

template <typename T, int COLUMNS>
__global__ void __launch_bounds__(256, COLUMNS > 128 || !HAS_WGMMA ? 1 : 2)
    gemm_chain(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ skip,
               const Pack<T, 8>* __restrict__ stages, const Pack<float, 4>* __restrict__ bias,
               const Pack<float, 4>* __restrict__ next_bias, Pack<T, 8>* __restrict__ wide,
               Pack<T, 8>* __restrict__ next, Plan plan) {
    const int line = threadIdx.x / 8, pack = threadIdx.x % 8, quarter = pack % 4;
    const int group = own_group(), steps = plan.steps + plan.side_steps;
    const int stage_packs = PANEL * steps + 8 * COLUMNS;
    // After x come two of each: a wide panel, a stage, and a panel's bias.
    Pack<T, 8>* const inputs = reinterpret_cast<Pack<T, 8>*>(shared_memory);
    auto wide_in = [&](int panel) { return inputs + 8 * ROWS * (steps + panel % 2); };
    auto stage_in = [&](int stage) { return wide_in(0) + 16 * ROWS + stage % 2 * stage_packs; };
    auto bias_in = [&](int panel) {
        return reinterpret_cast<Pack<float, 4>*>(stage_in(1) + stage_packs) +
               panel % 2 * BIAS_PACKS;
    };
    const BulkCopies copies{bias_in(1) + BIAS_PACKS};
    auto start_stage = [&](int stage) {
        copies.start(stage_in(stage), stages + stage * stage_packs, stage_packs);
        copies.start(bias_in(stage), bias + min(Index(stage), plan.panels - 1) * BIAS_PACKS,
                     BIAS_PACKS);
    };

    Sums<1, 64> sums;
    Sums<1, COLUMNS> next_sums;
    const Pixel pixels[] = {plan[sums.row(0)], plan[sums.row(1)]};
    const bool has_skip = !plan.side_steps;
    auto prefetch_skip = [&](int panel) {  // a quad covers its two rows' 128 bytes
        const Pixel p = quarter / 2 ? pixels[1] : pixels[0];
        if (has_skip && panel < plan.panels)
            prefetch(skip + (plan.skip.at(p) + 8 * panel + quarter % 2 * 4));
    };
    Pack<T, 8> held[2][2];  // a panel's skip, and then its result
    auto load_skip = [&](int panel) {
        prefetch_skip(panel + PREFETCHED);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Index at = plan.skip.at(pixels[i / 2]) + 8 * panel + i % 2 * 4 + quarter;
            held[i / 2][i % 2] = load_or_zeros(skip, at, has_skip);
        }
    };
    auto store_wide = [&](int panel) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Pixel p = pixels[i / 2];
            const Index at = plan.wide.at(p.frame, p.y >> plan.halved, p.x >> plan.halved);
            if (p.exists && !((p.y | p.x) & plan.halved))
                wide[at + 8 * panel + i % 2 * 4 + quarter] = held[i / 2][i % 2];
        }
    };

    auto start_panel = [&](int panel) {
#pragma unroll
        for (int i = 0; i < 32; ++i)
            sums(i / 16, i % 16) =
                bias_in(panel)[i / 8 % 2 * 8 + 2 * quarter + i / 4 % 2].at[i % 4];
        pin(sums.at);
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
            start_products<false>(sums.at, inputs + PANEL * (2 * step + group),
                                  stage_in(panel) + PANEL * step);
        }
    };
    auto start_next = [&](int panel) {
        start_products<false>(next_sums.at, wide_in(panel) + PANEL * group,
                              stage_in(panel + 1) + PANEL * steps);
    };
    // A pack that leaves its clip stands for the zeros at the other end.
    auto finish_panel = [&](int panel) {
        pin(sums.at);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int m = i / 2, n = i % 2, own = 4 * n + quarter;
            Pack<float, 8> values = sums.pack(m, n);
            accumulate(values, held[m][n]);
            held[m][n] = rectified<T>(values);
            const Index step = plan.shift.step(8 * panel + own), length = plan.num_segments.value;
            const bool in_clip = is_below(pixels[m].time - step, length);
            const int row = sums.row(m) + step * (in_clip ? -1 : length - 1);
            if (pixels[m].exists)
                wide_in(panel)[8 * row + (own ^ row & 7)] = load_or_zeros(&held[m][n], 0, in_clip);
        }
    };
    auto enter = [&](int stage) {
        copies.finish(stage);
        publish();
        if (stage < plan.panels) start_stage(stage + 1);
    };

    copies.prepare();
    wait_for_turn();
    start_stage(0);
#pragma unroll
    for (int i = 0; i < ROWS; i += LINES) {
        const Pixel p = plan[line + i];
        for (int step = 0; step < steps; ++step) {
            const bool is_side = step >= plan.steps;
            const Index at =
                is_side ? plan.skip.at(p) + 8 * (step - plan.steps) : plan.x.at(p) + 8 * step;
            start_copy_or_zeros(own_pack(inputs) + 8 * (ROWS * step + i), is_side ? skip : x,
                                at + pack, p.exists);
        }
    }
    end_stage();
    for (int panel = 0; panel < PREFETCHED; ++panel) prefetch_skip(panel);
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) {
        const int own = i / 2 * 4 + quarter;
        const Pack<float, 4> halves[] = {next_bias[2 * own], next_bias[2 * own + 1]};
        next_sums.set_pack(i % 2, i / 2, bit_cast<Pack<float, 8>>(halves));
    }
    finish_stages_but<0>();

    enter(0);
    load_skip(0);
    start_panel(0);
    finish_products_but<0>();
    finish_panel(0);
    pin(next_sums.at);
#pragma unroll 1
    for (int panel = 1; panel < plan.panels; ++panel) {
        enter(panel);
        store_wide(panel - 1);  // only now, as publishing would have waited for it
        load_skip(panel);
        start_panel(panel);
        start_next(panel - 1);
        finish_products_but<1>();
        finish_panel(panel);
        finish_products_but<0>();
    }
    enter(plan.panels);
    start_next(plan.panels - 1);
    store_wide(plan.panels - 1);
    finish_products_but<0>();
    pin(next_sums.at);

#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) {
        const int m = i % 2, own = i / 2 * 4 + quarter;
        if (pixels[m].exists)
            next[plan.next.at(pixels[m]) + own] = rectified<T>(next_sums.pack(m, i / 2));
    }
}
