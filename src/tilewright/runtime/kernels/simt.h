// The prelude that lets one SIMT kernel compile as CUDA and as OpenCL 1.2.
//
// A warp here is 32 consecutive threads of a block, whatever the hardware's width.
// REAL is the element type. STREAMING=1 makes LOAD_ONCE spare the caches.

#ifdef __OPENCL_VERSION__

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define RESTRICT restrict
#define THREAD_ID ((int)get_local_id(0))
#define BLOCK_ID ((int)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define LOAD(pointer) (*(pointer))
#define LOAD_ONCE(pointer) (*(pointer))
#define EXCHANGE_SLOTS(threads) (threads)
#define PIN(pointer)
#define ISSUE_LOADS()

typedef REAL real;

// The sum over `lanes` neighbouring threads (a power of two up to 32), valid in the first of them.
// Every thread of the block must call it. `exchange` has EXCHANGE_SLOTS(threads) elements.
INLINE real lane_sum(real value, int lanes, LOCAL real *exchange) {
    exchange[THREAD_ID] = value;
    BARRIER();
    if ((THREAD_ID & (lanes - 1)) == 0)
        for (int lane = 1; lane < lanes; lane++) value += exchange[THREAD_ID + lane];
    BARRIER();
    return value;
}

#else

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define RESTRICT __restrict__
#define THREAD_ID ((int)(threadIdx.x & 1023))
#define BLOCK_ID ((int)blockIdx.x)
#define BARRIER() __syncthreads()
#define LOAD(pointer) load<false>(pointer)
#define LOAD_ONCE(pointer) load<STREAMING>(pointer)
#define EXCHANGE_SLOTS(threads) 1
// Keeps a pointer in registers, where the compiler would work it out again at each use.
#define PIN(pointer) asm("" : "+l"(pointer))
// Stops the assembler from moving the loads above this line behind the first use of one of them,
// which saves a register and costs a second trip to memory.
#define ISSUE_LOADS() __syncwarp(__activemask())

#ifndef STREAMING
#define STREAMING 0
#endif

typedef REAL real;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

template <int bytes> struct Word { typedef uint4 type; };
template <> struct Word<2> { typedef ushort type; };
template <> struct Word<4> { typedef uint type; };
template <> struct Word<8> { typedef uint2 type; };

// Reads any aligned read-only value with the widest loads that fit it.
template <bool streaming, typename T> INLINE T load(const T *pointer) {
    typedef typename Word<sizeof(T)>::type word;
    union { T value; word words[sizeof(T) / sizeof(word)]; } loaded;
#pragma unroll
    for (int i = 0; i < sizeof(T) / sizeof(word); i++)
        loaded.words[i] = streaming ? __ldcs((const word *)pointer + i) : __ldg((const word *)pointer + i);
    return loaded.value;
}

// Widened by the load itself: a conversion after it would wait for the data at once.
template <bool streaming> INLINE int load(const short *pointer) {
    int value;
    asm("ld.global.nc.s16 %0, [%1];" : "=r"(value) : "l"(pointer));
    return value;
}

INLINE real lane_sum(real value, int lanes, real *) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= lanes) break;
        value += __shfl_xor_sync(~0u, value, distance);
    }
    return value;
}

#endif
