// Just enough of CUDA to run the kernels on a CPU. Blocks run one after another. A block's threads
// are coroutines that take turns, and hand over at each barrier or shuffle.

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)

struct Dimension {
    unsigned x;
};
static Dimension threadIdx, blockIdx, blockDim, gridDim;
static unsigned char* shared_memory;

using __half = _Float16;

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;
    explicit __nv_bfloat16(float value) {
        unsigned wide;
        memcpy(&wide, &value, 4);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    explicit operator float() const {
        const unsigned wide = unsigned(bits) << 16;
        float value;
        memcpy(&value, &wide, 4);
        return value;
    }
};

template <typename T>
T min(T a, T b) {
    return b < a ? b : a;
}

template <typename T>
T max(T a, T b) {
    return a < b ? b : a;
}

struct double2 {
    double x, y;
};

inline float rsqrtf(float value) { return 1 / sqrtf(value); }

inline void __threadfence() {}

template <typename T>
T __ldcg(const T* address) {
    return *address;
}

inline unsigned atomicInc(unsigned* address, unsigned last) {
    return std::exchange(*address, *address >= last ? 0 : *address + 1);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

namespace emulator {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 32768;
static jmp_buf scheduler, paused[MAX_THREADS];
static char stacks[MAX_THREADS][STACK_BYTES];
static bool finished[MAX_THREADS];
static unsigned started;
static void** arguments;

template <typename... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <typename... Parameters>
void call(void (*kernel)(Parameters...)) {
    call(kernel, std::index_sequence_for<Parameters...>());
}

// Writes each parameter's size, and returns how many there are.
template <typename... Parameters>
int parameter_sizes(void (*)(Parameters...), int* sizes) {
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

// Not swapcontext, which makes a system call each time.
inline void hand_over(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

// A thread is started once, and serves every block from then on.
template <auto kernel>
void run_thread() {
    for (;;) {
        hand_over(paused[threadIdx.x], scheduler);
        call(kernel);
        finished[threadIdx.x] = true;
    }
}

template <auto kernel>
void start_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
    context.uc_link = nullptr;
    makecontext(&context, run_thread<kernel>, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

template <auto kernel>
void run_block() {
    for (; started < blockDim.x; ++started) threadIdx.x = started, start_thread<kernel>();
    memset(finished, 0, blockDim.x);
    for (unsigned running = blockDim.x; running > 0;) {
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
            if (finished[threadIdx.x]) continue;
            hand_over(scheduler, paused[threadIdx.x]);
            running -= finished[threadIdx.x];
        }
    }
}

// Returns whether the kernel kept within its shared memory, which starts each cluster as NaNs.
// The blocks of a cluster take turns in the same memory.
template <auto kernel>
bool launch(unsigned blocks, unsigned threads, unsigned shared_bytes, unsigned cluster,
            void** values) {
    constexpr unsigned GUARD = 4096;
    unsigned char* memory = static_cast<unsigned char*>(malloc(shared_bytes + GUARD));
    shared_memory = memory, arguments = values, gridDim.x = blocks, blockDim.x = threads;
    unsigned char guard[GUARD];
    memset(guard, 0xff, GUARD);
    bool intact = true;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        if (blockIdx.x % cluster == 0) memset(memory, 0xff, shared_bytes + GUARD);
        run_block<kernel>();
        intact &= !memcmp(memory + shared_bytes, guard, GUARD);
    }
    free(memory);
    return intact;
}

}  // namespace emulator

inline void __syncthreads() {
    emulator::hand_over(emulator::paused[threadIdx.x], emulator::scheduler);
}

inline bool __syncthreads_or(bool vote) {
    static bool any;
    any = false;
    __syncthreads();
    any |= vote;
    __syncthreads();
    vote = any;
    __syncthreads();
    return vote;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
    static T offered[emulator::MAX_THREADS];
    offered[threadIdx.x] = value;
    __syncthreads();
    value = offered[threadIdx.x / 32 * 32 + lane];
    __syncthreads();
    return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline void arrive_in_cluster() {}

inline void wait_for_cluster() {}

template <typename P>
P* in_block(P* own, int) {
    return own;
}

// The tensor cores' instructions, with the layouts of the PTX manual.

inline void start_copy_or_zeros(void* to, const void* from, long long at, unsigned wanted) {
    wanted ? memcpy(to, static_cast<const char*>(from) + 16 * at, 16) : memset(to, 0, 16);
}

inline void end_stage() {}

template <int NEWEST>
void finish_stages_but() {}

template <bool TRANSPOSED>
void load_matrices(unsigned* to, const void* row) {
    static unsigned short rows[emulator::MAX_THREADS][8];
    memcpy(rows[threadIdx.x], row, 16);
    __syncthreads();
    const unsigned lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) {
        const auto matrix = rows + threadIdx.x - lane + 8 * i;
        auto element = [&](int column) -> unsigned {
            return TRANSPOSED ? matrix[column][lane / 4] : matrix[lane / 4][column];
        };
        to[i] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
    __syncthreads();
}

template <typename T>
void multiply_add(float* sums, const unsigned* a, const unsigned* b, T) {
    static float lefts[32][16][16], rights[32][8][16];
    auto& left = lefts[threadIdx.x / 32];
    auto& right = rights[threadIdx.x / 32];
    const unsigned group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    T as[8], bs[4];
    memcpy(as, a, 16), memcpy(bs, b, 8);
    for (int i = 0; i < 8; ++i) {
        left[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = float(as[i]);
        if (i < 4) right[group][pair + i % 2 + i / 2 * 8] = float(bs[i]);
    }
    __syncthreads();
    for (int i = 0; i < 4; ++i) {
        for (int k = 0; k < 16; ++k) sums[i] += left[group + i / 2 * 8][k] * right[pair + i % 2][k];
    }
    __syncthreads();
}
