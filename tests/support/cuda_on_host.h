// What a generated CUDA kernel needs so as to run on the host.

#define __global__
#define __device__ static
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } blockIdx, threadIdx;
static void (*__syncthreads)();

static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
static unsigned short bits_of(_Float16 x) { return __builtin_bit_cast(unsigned short, x); }

// Where a float does not fit an integer, a GPU's conversion gives another result than the host's.
static bool has_overflowed;
extern "C" void __ubsan_handle_float_cast_overflow(void*, void*) { has_overflowed = true; }

// The kernel goes here.

static const Arguments* arguments;
static void run_thread() { KERNEL(*arguments); }

extern "C" int struct_bytes() { return sizeof(Arguments); }

// Without barriers, the threads may run one after another. No kernel may rely on their order, nor
// on that of the blocks, so both run backwards.
extern "C" int launch(unsigned blocks, unsigned threads, const Arguments* given,
                      int (*run_together)(void (*)(), unsigned, unsigned*), void (*barrier)()) {
    arguments = given;
    __syncthreads = barrier;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        if (!run_together) {
            for (threadIdx.x = threads; threadIdx.x--;) run_thread();
        } else if (!run_together(run_thread, threads, &threadIdx.x)) {
            return 0;
        }
    }
    return !has_overflowed;
}
