// The main loop of our matrix products, in half precision, from Ampere on.
//
// Layout: a block steps along the summed dimension 64 at a time, with STAGES steps in shared
// memory. A stage has a panel for each 64 rows of the result's tile, and then one for each 64
// columns. A panel is 64 lines of 8 packs, and pack p of line l lies at p ^ l % 8, so that eight
// lines are read from different banks. The summed dimension runs along the lines, or ACROSS them.
//
// Threads: each copies one pack of every LINES-th line, so any hook can choose where it comes from.
// A group of four warps sums DOWN times 64 rows by all COLUMNS, and each warp 16 of those 64. In
// every 8 columns, lane i holds columns 2 (i % 4) and the next, of rows i / 4 and i / 4 + 8. Hopper
// multiplies straight from shared memory with wgmma, and other cards from registers with mma.sync.

constexpr int PANEL = 64 * 8;

#ifdef __CUDACC__
#if __CUDA_ARCH__ >= 800
#define AMPERE asm volatile
#else
#define AMPERE(...) __trap()
#endif

__device__ inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Of the pack `at` after `from`. Left to itself, the compiler spends five instructions on that sum.
__device__ inline void start_copy_or_zeros(void* to, const void* from, Index at, unsigned wanted) {
    if constexpr (sizeof(Index) == 8) from = static_cast<const char*>(from) + 16 * at;
    else asm("mad.wide.s32 %0, %1, 16, %0;" : "+l"(from) : "r"(int(at)));
    AMPERE("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
           :
           : "r"(shared_address(to)), "l"(from), "r"(wanted));
}

__device__ inline void end_stage() { AMPERE("cp.async.commit_group;"); }

template <int NEWEST>
__device__ inline void finish_stages_but() {
    AMPERE("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
}

// Four 8x8 matrices. Each thread names one of their rows, and receives two elements of each.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned* to, const void* row) {
#define LOAD_MATRICES(how)                                                           \
    AMPERE("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
           : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
           : "r"(shared_address(row))                                                \
           : "memory")
    if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
    else LOAD_MATRICES("");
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

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;

// A group's 64xN sums += 64x16 times 16xN, in the background. PTX wants every register named.
#define TEN(d) \
    "%" #d "0,%" #d "1,%" #d "2,%" #d "3,%" #d "4,%" #d "5,%" #d "6,%" #d "7,%" #d "8,%" #d "9,"
#define NAMES_30 TEN() TEN(1) TEN(2)
#define NAMES_60 NAMES_30 TEN(3) TEN(4) TEN(5)
#define NAMES_110 NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define WGMMA(T, name, N, operands, ...)                                                      \
    template <int ACROSS>                                                                     \
    __device__ inline void start_multiply_add(float (&sums)[N / 2], unsigned long long a,     \
                                              unsigned long long b, T) {                      \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." name "." name operands \
                     : __VA_ARGS__                                                            \
                     : "l"(a), "l"(b), "n"(ACROSS));                                          \
    }
#define WGMMAS(T, name)                                                                            \
    WGMMA(T, name, 64, "{" NAMES_30 "%30,%31}, %32, %33, 1, 1, 1, %34, %34;", SUMS_32(0))          \
    WGMMA(T, name, 128, "{" NAMES_60 "%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %66;", SUMS_32(0), \
          SUMS_32(32))                                                                             \
    WGMMA(T, name, 224, "{" NAMES_110 "%110,%111}, %112, %113, 1, 1, 1, %114, %114;", SUMS_32(0),  \
          SUMS_32(32), SUMS_32(64), SUMS_16(96))                                                   \
    WGMMA(T, name, 256,                                                                            \
          "{" NAMES_110 TEN(11)                                                                    \
          "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %130;",            \
          SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96))
WGMMAS(__half, "f16")
WGMMAS(__nv_bfloat16, "bf16")

// The same for 64x32 sums, with the left operand in registers and the right one ACROSS.
#define WGMMA_FROM_REGISTERS(T, name)                                                       \
    __device__ inline void start_multiply_add(float (&sums)[16], const unsigned* a,         \
                                              unsigned long long b, T) {                    \
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." name "." name "{" TEN()  \
                     "%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 1;"        \
                     : SUMS_16(0)                                                           \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                 \
    }
WGMMA_FROM_REGISTERS(__half, "f16")
WGMMA_FROM_REGISTERS(__nv_bfloat16, "bf16")

// How wgmma finds an operand: its address, and in packs the next panel and the next eight lines.
// Without a swizzle, those are the next 8x8 matrix along the sum, and across it.
__device__ inline unsigned long long describe(const void* first, int along = PANEL, int across = 64,
                                              bool swizzled = true) {
    return (shared_address(first) & 0x3ffff) / 16 | 1ull * along << 16 | 1ull * across << 32 |
           1ull * swizzled << 62;
}

// Through a shuffle, the compiler learns that it is the same in a warp.
__device__ inline int own_group() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

__device__ inline void fence_for_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Around a batch of products.
__device__ inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void close_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Adds one step: the product of the group's DOWN panels from `a` on, and of those from `b` on.
template <bool ACROSS, typename T, int DOWN, int N>
__device__ inline void start_products(float (&sums)[DOWN][N], const Pack<T, 8>* a,
                                      const Pack<T, 8>* b) {
    open_products();
#pragma unroll
    for (int i = 0; i < 4 * DOWN; ++i) {
        const int m = i % DOWN, quarter = i / DOWN * (ACROSS ? 16 * 8 : 2);
        start_multiply_add<ACROSS>(sums[m], describe(a) + PANEL * m + quarter,
                                   describe(b) + quarter, T());
    }
    close_products();
}

template <int NEWEST>
__device__ inline void finish_products_but() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory");
}

// Keeps the compiler from moving a use of the sums past this point, in either direction.
template <int DOWN, int N>
__device__ inline void pin(float (&sums)[DOWN][N]) {
#pragma unroll
    for (int i = 0; i < DOWN * N; ++i) asm volatile("" : "+f"(sums[i / N][i % N])::"memory");
}
#else
constexpr bool HAS_WGMMA = false;

__device__ inline int own_group() { return threadIdx.x / 128; }

__device__ inline void fence_for_products() {}

__device__ inline void open_products() {}

__device__ inline void close_products() {}

template <bool ACROSS, typename T, int DOWN, int N>
__device__ inline void start_products(float (&sums)[DOWN][N], const Pack<T, 8>* a,
                                      const Pack<T, 8>* b) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, low = lane / 8 % 2,
              high = lane / 16;
    // This lane's row of the 8x8 matrix that starts at `first`, and at the kth 8 of the sum.
    auto row_of = [&](int first, int k) {
        const int line = (ACROSS ? first / 64 * 64 + 8 * k : first) + lane % 8;
        return 8 * line + ((ACROSS ? first % 64 / 8 : k) ^ lane % 8);
    };
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
        unsigned left[DOWN][4], right[4];
#pragma unroll
        for (int m = 0; m < DOWN; ++m) {
            load_matrices<ACROSS>(left[m], a + row_of(64 * m + 16 * warp + 8 * low, k + high));
        }
#pragma unroll
        for (int n = 0; n < N; n += 8) {
            load_matrices<ACROSS>(right, b + row_of(2 * n + 8 * high, k + low));
#pragma unroll
            for (int i = 0; i < 2 * DOWN; ++i) {
                multiply_add(sums[i / 2] + n + i % 2 * 4, left[i / 2], right + i % 2 * 2, T());
            }
        }
    }
}

template <int NEWEST>
__device__ inline void finish_products_but() {}

template <typename Sums>
__device__ inline void pin(Sums&) {}
#endif

// A barrier, after which the tensor cores see what the block has put in shared memory.
__device__ inline void publish() {
    fence_for_products();
    __syncthreads();
}

// With the weights of this output channel in each line, a thread's sums in 32 columns are one pack
// of the result. It maps a line's bits one by one.
__device__ constexpr int channel_in(int line) {
    return line / 32 * 32 + line / 2 % 4 * 8 + line / 8 % 4 * 2 + line % 2;
}

// A thread's share of GROUPS * DOWN * 64 rows by COLUMNS.
template <int DOWN, int COLUMNS>
struct Sums {
    float at[DOWN][COLUMNS / 2];

    // The row that is this thread's mth, and its sum in its nth column of that.
    __device__ static int row(int m) {
        const int warp = threadIdx.x / 32;
        return 64 * (warp / 4 * DOWN + m / 2) + warp % 4 * 16 + m % 2 * 8 + threadIdx.x % 32 / 4;
    }
    __device__ float& operator()(int m, int n) { return at[m / 2][n / 2 * 4 + m % 2 * 2 + n % 2]; }

    // Assigning {} would load the zeros from memory.
    __device__ void clear() {
#pragma unroll
        for (int i = 0; i < DOWN * COLUMNS / 2; ++i) at[i % DOWN][i / DOWN] = 0;
    }
    __device__ Pack<float, 8> pack(int m, int n) {
        Pack<float, 8> values;
#pragma unroll
        for (int e = 0; e < 8; ++e) values.at[e] = (*this)(m, 8 * n + e);
        return values;
    }
    __device__ void set_pack(int m, int n, Pack<float, 8> values) {
#pragma unroll
        for (int e = 0; e < 8; ++e) (*this)(m, 8 * n + e) = values.at[e];
    }
};

// The pack that this thread copies first, in the panels from `first` on.
template <typename T>
__device__ inline Pack<T, 8>* own_pack(Pack<T, 8>* first) {
    return first + (threadIdx.x ^ threadIdx.x / 8 % 8);
}

template <typename T, int GROUPS, int DOWN, int COLUMNS, int STAGES, bool ACROSS>
struct Tile {
    static constexpr int ROWS = 64 * GROUPS * DOWN, LINES = 16 * GROUPS;
    // With enough stages, one step's products may still run while the next is waited for.
    static constexpr int RUNNING = STAGES > 3, AHEAD = STAGES - 1 - RUNNING;

    const int line = threadIdx.x / 8, pack = threadIdx.x % 8;  // the first that it copies
    Sums<DOWN, COLUMNS> sums;

    __device__ static Pack<T, 8>* panels(int stage) {
        return reinterpret_cast<Pack<T, 8>*>(shared_memory) + 8 * (ROWS + COLUMNS) * stage;
    }
    __device__ static Pack<T, 8>* own(int stage, int lines) {
        return own_pack(panels(stage)) + 8 * lines;
    }

    // `start(step, stage)` starts a step's copies, and is called for each step in turn.
    template <typename Start>
    __device__ void begin(Index steps, Start start) {
        wait_for_turn();
#pragma unroll 1
        for (int step = 0; step < AHEAD; ++step) {
            if (step < steps) start(step, step);
            end_stage();
        }
    }

    // Adds every step to the sums. `arrived(step, stage)` may read and change the thread's packs.
    template <typename Start, typename Arrived>
    __device__ void finish(Index steps, Start start, Arrived arrived) {
        const int group = own_group();
        Index step = 0;
        int stage = 0;
        pin(sums.at);
#pragma unroll 1
        do {
            finish_stages_but<AHEAD - 1>();
            arrived(step, stage);
            publish();
            start_products<ACROSS>(sums.at, panels(stage) + PANEL * DOWN * group,
                                   panels(stage) + 8 * ROWS);
            if (step + AHEAD < steps)
                start(step + AHEAD, stage + AHEAD - (stage + AHEAD < STAGES ? 0 : STAGES));
            end_stage();
            finish_products_but<RUNNING>();
            stage = stage + 1 < STAGES ? stage + 1 : 0;
        } while (++step < steps);
        finish_products_but<0>();
        pin(sums.at);
    }
};
