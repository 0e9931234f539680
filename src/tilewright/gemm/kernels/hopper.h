// Hopper's instructions by name: barriers that count bytes, the copy engine (TMA), and clusters.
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

// A box starts at element `along` of line `line`. Outside the matrix it loads zeros and stores nothing.
INLINE void load_box(const map_t &map, int along, int line, uint to, uint barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(along), "r"(line), "r"(barrier) : "memory");
}

INLINE void multicast_box(const map_t &map, int along, int line, uint to, uint barrier, ushort ranks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(along), "r"(line), "r"(barrier), "h"(ranks) : "memory");
}

INLINE void prefetch_box(const map_t &map, int along, int line) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                 ::"l"(&map), "r"(along), "r"(line) : "memory");
}

INLINE void store_box(const map_t &map, int along, int line, uint from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(along), "r"(line), "r"(from) : "memory");
}

// Until all but this thread's latest few boxes have left shared memory.
template <int latest> INLINE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(latest) : "memory");
}

INLINE void send(const float *four, uint to, uint barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier) : "memory");
}
