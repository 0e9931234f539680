// The prelude that lets one SIMT kernel compile as CUDA and as OpenCL 1.2.
//
// A warp here is 32 consecutive threads of a block, whatever the hardware's width.
// REAL is the element type, of REAL_BYTES. CAPABILITY is an NVIDIA GPU's compute capability, such as 90,
// which opens its own instructions to both languages; at 0 the code is portable, and there is no `shuffle`.
//
// OVERLAP=1 is for a launch that may start before the one ahead of it has ended. Its threads may read
// constant data at once, and call AWAIT_PREVIOUS() before they touch anything else.

#ifdef __OPENCL_VERSION__

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
// PoCL's work-items share what is left on the stack by a function that is inlined late, and then compute wrongly.
#if CAPABILITY || defined(POCL_DEVICE_ADDRESS_BITS)
#define INLINE static inline __attribute__((always_inline))
#else
// Oclgrind cannot run what Clang makes of a struct that an inlined function returns.
#define INLINE static inline
#endif
#define GLOBAL __global
#define LOCAL __local
#define DECLARE_SHARED(name, bytes) __local char name[bytes] __attribute__((aligned(16)))
#define RESTRICT restrict
#define THREAD_ID ((int)get_local_id(0))
#define BLOCK_ID ((int)get_group_id(0))
#define BLOCK_COUNT ((int)get_num_groups(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)

#else

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
// Its size comes with the launch.
#define DECLARE_SHARED(name, bytes) extern __shared__ __align__(16) char name[]
#define RESTRICT __restrict__
#define THREAD_ID ((int)(threadIdx.x & 1023))
#define BLOCK_ID ((int)blockIdx.x)
#define BLOCK_COUNT ((int)gridDim.x)
#define BARRIER() __syncthreads()

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long ulong;

#endif

#define UNROLLED _Pragma("unroll")

#if REAL_BYTES == 8
#define REAL_WORD ulong
#else
#define REAL_WORD uint
#endif

typedef REAL real;
typedef union { real value; uint words[sizeof(real) / 4]; } real_bits_t;

#if OVERLAP
#define ADMIT_NEXT() asm volatile("griddepcontrol.launch_dependents;")
#define AWAIT_PREVIOUS() asm volatile("griddepcontrol.wait;" ::: "memory")
#else
#define ADMIT_NEXT()
#define AWAIT_PREVIOUS()
#endif

#if CAPABILITY

// Keeps a pointer in registers, where the compiler would work it out again at each use.
#ifdef __OPENCL_VERSION__
#define PIN(pointer) asm("" : "+l"(pointer))
#else
#define PIN(pointer) asm("" : "+l"(pointer)); __builtin_assume(__isGlobal(pointer))
#endif
// Stops the assembler from moving the loads above this line behind the first use of one of them,
// which saves a register and costs a second trip to memory.
#define ISSUE_LOADS() asm volatile("{ .reg .b32 m; activemask.b32 m; bar.warp.sync m; }" ::: "memory")

// The value of another thread of the warp, all of whose threads must call it.
INLINE real shuffle(real value, int lane) {
    real_bits_t bits = {value};
    UNROLLED for (int i = 0; i < sizeof(real) / 4; i++)
        asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(bits.words[i]) : "r"(lane));
    return bits.value;
}

#else

#define PIN(pointer)
#define ISSUE_LOADS()

#endif

// How `load_once` uses the L2 cache: it keeps this share of what is read, and lets the rest pass.
typedef ulong policy_t;

INLINE policy_t keeping(float share) {
    policy_t policy = 0;
#if CAPABILITY >= 80
    asm("createpolicy.fractional.L2::evict_normal.L2::evict_first.b64 %0, %1;" : "=l"(policy) : "f"(share));
#endif
    return policy;
}

// Reads constant data: 0, 1, 2, 4, 8 or a multiple of 16 bytes, aligned to as many.
// With `again`, the rest of its cache line will be wanted soon. Not as `ld.global.nc`, which the
// assembler would move past ISSUE_LOADS.
INLINE void load_once(uint *words, GLOBAL const char *from, int bytes, policy_t policy, int again) {
#if CAPABILITY >= 80
#define LOAD_AS(shape, ...)                                                                                      \
    if (again) asm volatile("ld.global.L2::cache_hint." shape : __VA_ARGS__ : "l"(from), "l"(policy));        \
    else asm volatile("ld.global.L1::no_allocate.L2::cache_hint." shape : __VA_ARGS__ : "l"(from), "l"(policy))
    if (bytes == 1) { LOAD_AS("u8 %0, [%1], %2;", "=r"(words[0])); }
    if (bytes == 2) { LOAD_AS("u16 %0, [%1], %2;", "=r"(words[0])); }
    if (bytes == 4) { LOAD_AS("u32 %0, [%1], %2;", "=r"(words[0])); }
    if (bytes == 8) { LOAD_AS("v2.u32 {%0, %1}, [%2], %3;", "=r"(words[0]), "=r"(words[1])); }
    UNROLLED for (int i = 0; i < bytes / 16; i++, words += 4, from += 16) {
        LOAD_AS("v4.u32 {%0, %1, %2, %3}, [%4], %5;", "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]));
    }
#else
    if (bytes == 1) words[0] = *(GLOBAL const uchar *)from;
    if (bytes == 2) words[0] = *(GLOBAL const ushort *)from;
    if (bytes == 4) words[0] = *(GLOBAL const uint *)from;
    if (bytes == 8) {
        const uint2 pair = *(GLOBAL const uint2 *)from;
        words[0] = pair.x, words[1] = pair.y;
    }
    UNROLLED for (int i = 0; i < bytes / 16; i++, words += 4) {
        const uint4 four = ((GLOBAL const uint4 *)from)[i];
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
#endif
}

#ifdef __OPENCL_VERSION__

#if REAL_BYTES == 8
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define EXCHANGE_IF atom_cmpxchg
#else
#define EXCHANGE_IF atomic_cmpxchg
#endif

// OpenCL 1.2 has no atomic addition of floating-point numbers. The first exchange guesses at zero.
#define ADD_ATOMICALLY(space, to, amount)                                                  \
    do {                                                                                   \
        union { real value; REAL_WORD word; } seen = {0}, sum;                             \
        for (REAL_WORD expected = 1; expected != seen.word;) {                             \
            expected = seen.word, sum.value = seen.value + (amount);                       \
            seen.word = EXCHANGE_IF((volatile space REAL_WORD *)(to), expected, sum.word); \
        }                                                                                  \
    } while (0)

#else

#define ADD_ATOMICALLY(space, to, amount) atomicAdd(to, amount)

#endif
