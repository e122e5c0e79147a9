// relu(shift(x) * weights + bias + skip): a 1x1 convolution on the tensor cores, from Ampere on.
//
// Layout: NHWC, a row of packs for each pixel. The shift only chooses the frame that a pack is read
// from. The rows of `side`, taken at a stride, continue those of x.
//
// Threads: a block computes ROWS pixels by COLUMNS channels, and each of its four warps a quarter.
// It steps through the input's channels 8 packs at a time, with STAGES steps in shared memory.
// There pack p of line l lies at p ^ l % 8, so that eight lines are read from different banks.

constexpr int STAGES = 3, LINES_AT_ONCE = 16;

struct Plan {
    Divisor column_tiles, pixels, width, num_segments;
    alignas(8) Index rows, packs, first_end, second_end, first_step, second_step;
    alignas(8) Index side_packs, side_height, side_width, side_stride;
};

#ifdef __CUDACC__
#if __CUDA_ARCH__ >= 800
#define AMPERE asm volatile
#else
#define AMPERE(...) __trap()
#endif

__device__ inline void start_copy_or_zeros(void* to, const void* from, bool wanted) {
    AMPERE("cp.async.cg.shared.global [%0], [%1], 16, %2;"
           :
           : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "r"(wanted ? 16 : 0));
}

__device__ inline void end_stage() { AMPERE("cp.async.commit_group;"); }

__device__ inline void finish_oldest_stage() {
    AMPERE("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
}

// Four 8x8 matrices. Each thread names one of their rows, and receives two elements of each.
__device__ inline void load_matrices(unsigned* to, const void* row) {
    AMPERE("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
           : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
           : "r"(unsigned(__cvta_generic_to_shared(row))));
}

// A warp's 16x8 sums += 16x16 times 16x8.
#define MULTIPLY_ADD(T, name)                                                                   \
    __device__ inline void multiply_add(float* sums, const unsigned* a, const unsigned* b, T) { \
        AMPERE("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                   \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));             \
    }
MULTIPLY_ADD(__half, "f16")
MULTIPLY_ADD(__nv_bfloat16, "bf16")
#endif

// Where the row of `side` that belongs to a row of x starts.
__device__ inline Index side_start(Index row, const Plan& plan) {
    const auto [frame, pixel] = split(row, plan.pixels);
    const auto [down, across] = split(pixel, plan.width);
    const Index line = frame * plan.side_height + down * plan.side_stride;
    return (line * plan.side_width + across * plan.side_stride) * plan.side_packs;
}

template <typename T, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(128)
    pointwise_conv(const Pack<T, 8>* __restrict__ x, const Pack<T, 8>* __restrict__ side,
                   const Pack<T, 8>* __restrict__ weights, const Pack<T, 8>* __restrict__ bias,
                   const Pack<T, 8>* __restrict__ skip, Pack<T, 8>* __restrict__ out, Plan plan) {
    auto line_in = [](int stage, int line) {
        return reinterpret_cast<Pack<T, 8>*>(shared_memory) + 8 * (stage * (ROWS + COLUMNS) + line);
    };
    const Split tile = split(blockIdx.x, plan.column_tiles);
    const Index top = tile.quotient * ROWS, left = tile.remainder * COLUMNS;
    const Index all_packs = plan.packs + plan.side_packs, steps = all_packs / 8;

    // A thread copies the same pack of every 16th line. Rows past the end repeat the last.
    const int line = threadIdx.x / 8, pack = threadIdx.x % 8;
    auto row_of = [&](int i) { return min(top + line + i * LINES_AT_ONCE, plan.rows - 1); };
    Index starts[ROWS / LINES_AT_ONCE];
    unsigned has_past = 0, has_future = 0;
#pragma unroll
    for (int i = 0; i < ROWS / LINES_AT_ONCE; ++i) {
        const Index frame = split(row_of(i), plan.pixels).quotient;
        const Index time = split(frame, plan.num_segments).remainder;
        starts[i] = row_of(i) * plan.packs;
        has_past |= (time > 0) << i, has_future |= (time + 1 < plan.num_segments.value) << i;
    }
    weights += (left + line) * all_packs + pack;

    auto start_step = [&](Index step, int stage) {
        if (8 * step == plan.packs) {
            x = side;
#pragma unroll
            for (int i = 0; i < ROWS / LINES_AT_ONCE; ++i) {
                starts[i] = side_start(row_of(i), plan) - plan.packs;
            }
        }
        const Index at = 8 * step + pack;
        const Index move = at < plan.first_end    ? plan.first_step
                           : at < plan.second_end ? plan.second_step
                                                  : 0;
        const unsigned in_clip = move < 0 ? has_past : move > 0 ? has_future : ~0u;
        const Index from = at + move * plan.pixels.value * plan.packs;
        auto to = [&](int i) { return line_in(stage, line + i) + (pack ^ line % 8); };
#pragma unroll
        for (int i = 0; i < ROWS / LINES_AT_ONCE; ++i) {
            start_copy_or_zeros(to(i * LINES_AT_ONCE), x + (from + starts[i]), in_clip >> i & 1);
        }
#pragma unroll
        for (int i = 0; i < COLUMNS; i += LINES_AT_ONCE) {
            start_copy_or_zeros(to(ROWS + i), weights + (i * all_packs + 8 * step), true);
        }
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) {
        if (step < steps) start_step(step, step);
        end_stage();
    }

    // A thread sums two channels of two rows in each 16x8 piece. The host has ordered the weights
    // so that its channels in four pieces side by side are one pack of the output.
    constexpr int DOWN = ROWS / 2 / 16, ACROSS = COLUMNS / 2 / 8;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first_row = warp / 2 * (ROWS / 2), first_column = warp % 2 * (COLUMNS / 2);
    float sums[DOWN][ACROSS][4];
    auto sum = [&](int m, int n, int e) -> float& {
        return sums[m / 2][n + e / 2][m % 2 * 2 + e % 2];
    };
    const Index row = top + first_row + lane / 4, column = (left + first_column) / 8 + lane % 4;
    const Index row_packs = plan.column_tiles.value * (COLUMNS / 8);
#pragma unroll
    for (int m = 0; m < 2 * DOWN; ++m) {
#pragma unroll
        for (int n = 0; n < ACROSS; n += 4) {
            const Index i = (row + 8 * m) * row_packs + column + n;
            const bool has_skip = skip && row + 8 * m < plan.rows;
            Pack<float, 8> start = convert<float>(load_or_zeros(skip, i, has_skip));
            accumulate(start, bias[column + n]);
#pragma unroll
            for (int e = 0; e < 8; ++e) sum(m, n, e) = start.at[e];
        }
    }

    int stage = 0;
#pragma unroll 1
    for (Index step = 0; step < steps; ++step, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        finish_oldest_stage();
        __syncthreads();
        // Each quarter of the step is loaded while the one before is multiplied.
        unsigned a[2][DOWN][4], b[2][2 * ACROSS];
        auto load = [&](int k) {
#pragma unroll
            for (int m = 0; m < DOWN; ++m) {
                const int l = first_row + 16 * m + lane % 16, p = 2 * k + lane / 16;
                load_matrices(a[k % 2][m], line_in(stage, l) + (p ^ lane % 8));
            }
#pragma unroll
            for (int n = 0; n < ACROSS; n += 2) {
                const int l = first_column + 8 * (n + lane / 16) + lane % 8;
                const int p = 2 * k + lane / 8 % 2;
                load_matrices(b[k % 2] + 2 * n, line_in(stage, ROWS + l) + (p ^ lane % 8));
            }
        };
        load(0);
        if (step + STAGES - 1 < steps) start_step(step + STAGES - 1, (stage ? stage : STAGES) - 1);
        end_stage();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            if (k < 3) load(k + 1);
#pragma unroll
            for (int piece = 0; piece < DOWN * ACROSS; ++piece) {
                const int m = piece / ACROSS, n = piece % ACROSS;
                multiply_add(sums[m][n], a[k % 2][m], b[k % 2] + 2 * n, T());
            }
        }
    }

#pragma unroll
    for (int m = 0; m < 2 * DOWN; ++m) {
        if (row + 8 * m >= plan.rows) return;
#pragma unroll
        for (int n = 0; n < ACROSS; n += 4) {
            Pack<float, 8> result;
#pragma unroll
            for (int e = 0; e < 8; ++e) result.at[e] = sum(m, n, e) < 0 ? 0 : sum(m, n, e);
            out[(row + 8 * m) * row_packs + column + n] = convert<T>(result);
        }
    }
}
