// Hopper's instructions by name: barriers that count bytes, TMA (the Tensor Memory Accelerator), and clusters.
// Shared memory goes by 32-bit addresses.

struct __align__(64) map_t { char opaque[128]; };

INLINE bool elected() {
    uint chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

INLINE int cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// The same place in another block of the cluster.
INLINE uint in_block(uint address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

INLINE void store_in(uint address, int rank, int value) {
    asm volatile("st.relaxed.cluster.shared::cluster.b32 [%0], %1;" ::"r"(in_block(address, rank)), "r"(value) : "memory");
}

INLINE void start_barrier(uint barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void arrive_expecting(uint barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void arrive(uint barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

INLINE void arrive_in(uint barrier, int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

// `scope` is "cluster" to see what another block's threads stored, and otherwise "cta".
#define AWAIT(barrier, phase, scope)                                                                       \
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire." scope ".shared::cta.b64 p, [%0], %1;" \
                 "@!p bra again; }" ::"r"(barrier), "r"(phase) : "memory")

INLINE void prefetch_map(const map_t &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Points a map of two axes, in shared memory, at another matrix.
INLINE void aim_map(map_t &draft, const void *at, uint length, uint lines, int itemsize) {
    asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
                 "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;"
                 "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 1, %3;"
                 "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %4;"
                 ::"r"((uint)__cvta_generic_to_shared(&draft)), "l"(at), "r"(length), "r"(lines),
                 "l"((ulong)length * itemsize) : "memory");
}

// A whole warp calls it. A thread that would use the map must acquire it first.
INLINE void publish_map(map_t &map, const map_t &draft) {
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                 ::"l"(&map), "r"((uint)__cvta_generic_to_shared(&draft)) : "memory");
}

INLINE void acquire_map(const map_t &map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

// Where a box starts along each of a map's axes. Outside the tensor it loads zeros and stores nothing.
struct corner_t { uint at[5]; };

#define ON_AXES(axes, corner_text, name, before, after, ...)                                                      \
    asm volatile("cp.async.bulk" name ".tensor." #axes "d" before " [%0, {" corner_text "}]" after ";" ::"l"(&map), \
                 "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]),   \
                 __VA_ARGS__ : "memory")
#define ON_BOX(...)                                       \
    if (axes == 2) ON_AXES(2, "%1, %2", __VA_ARGS__);     \
    if (axes == 3) ON_AXES(3, "%1, %2, %3", __VA_ARGS__); \
    if (axes == 5) ON_AXES(5, "%1, %2, %3, %4, %5", __VA_ARGS__)
#define INTO_SHARED ".shared::cluster.global.mbarrier::complete_tx::bytes"

// What is read `once` is the first to leave the L2 cache.
INLINE ulong cache_policy(bool once) {
    ulong policy;
    if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

template <int axes> INLINE void load_box(const map_t &map, corner_t corner, uint to, uint barrier, bool once) {
    if (once) { ON_BOX("", INTO_SHARED ".L2::cache_hint [%6],", ", [%7], %8", "r"(to), "r"(barrier), "l"(cache_policy(true))); }
    else { ON_BOX("", INTO_SHARED " [%6],", ", [%7]", "r"(to), "r"(barrier)); }
}

template <int axes> INLINE void multicast_box(const map_t &map, corner_t corner, uint to, uint barrier, ushort ranks) {
    ON_BOX("", INTO_SHARED ".multicast::cluster [%6],", ", [%7], %8", "r"(to), "r"(barrier), "h"(ranks));
}

template <int axes> INLINE void prefetch_box(const map_t &map, corner_t corner) {
    ON_BOX(".prefetch", ".L2.global", "", "n"(0));
}

INLINE void load_bytes(const void *from, int bytes, uint to, uint barrier, bool once) {
    asm volatile("cp.async.bulk" INTO_SHARED ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(cache_policy(once)) : "memory");
}

INLINE void store_box(const map_t &map, int along, int line, uint from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(along), "r"(line), "r"(from) : "memory");
}

// Until all but this thread's latest few boxes have left shared memory.
template <int latest> INLINE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(latest) : "memory");
}

INLINE void send(const sum_t *four, uint to, uint barrier) {
    const uint *bits = (const uint *)four;
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(to), "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3]), "r"(barrier) : "memory");
}
