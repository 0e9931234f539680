// Mailboxes, through which the blocks of a persistent kernel hand each other numbers with no barrier and no fence.
//
// A LETTER is 64 bits, which are written and read whole: 32 of data, and a tag that counts the products so far. The
// reader polls until it sees the tag that it expects. No box is written again before all have read it, because a sum
// over all blocks always lies between.
//
// Each block has boxes for so many `sums`, and then for its exports. A cluster keeps them in its blocks' shared
// memory. A grid keeps them in global memory, where the boxes of one sum lie together.

#define SUM_LETTERS ((int)sizeof(real) / 4)
#define ELEMENT_LETTERS ((int)sizeof(STORED) * PARTS / 4)

typedef struct {
    ulong *boxes;
    int sums, max_exports;
} mail_t;

#if CLUSTER

#define SYNC_CLUSTER() asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory")

INLINE ulong *in_block(ulong *box, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(box) : "r"(block));
    return box;
}
INLINE ulong *sum_box(mail_t mail, int block, int sum) { return in_block(mail.boxes + sum * SUM_LETTERS, block); }
INLINE ulong *element_box(mail_t mail, int block, int index) {
    return in_block(mail.boxes + mail.sums * SUM_LETTERS + index * ELEMENT_LETTERS, block);
}

#else

INLINE ulong *sum_box(mail_t mail, int block, int sum) { return mail.boxes + (sum * BLOCKS + block) * SUM_LETTERS; }
INLINE ulong *element_box(mail_t mail, int block, int index) {
    return mail.boxes + mail.sums * BLOCKS * SUM_LETTERS + (block * mail.max_exports + index) * ELEMENT_LETTERS;
}

#endif

INLINE void post(ulong *box, const uint *words, int count, uint tag) {
    const ulong stamp = (ulong)tag << 32;
    if (count == 1) asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(box), "l"(stamp | words[0]));
    UNROLLED for (int k = 0; k + 1 < count; k += 2)
        asm volatile("st.relaxed.gpu.v2.u64 [%0], {%1, %2};" ::"l"(box + k), "l"(stamp | words[k]), "l"(stamp | words[k + 1]));
}

// Waits for `count` words from each of `many` boxes, all of which it polls at once. It skips a box that is null.
template <int many, int count> INLINE void receive(ulong *const (&boxes)[many], uint (&words)[many][count], uint tag) {
    ulong letters[many][count];
    UNROLLED for (int b = 0; b < many; b++) UNROLLED for (int k = 0; k < count; k++) letters[b][k] = (ulong)tag << 32;
    for (bool has_all = false; !has_all;) {
        UNROLLED for (int b = 0; b < many; b++) {
            if (count == 1 && boxes[b]) asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(letters[b][0]) : "l"(boxes[b]));
            UNROLLED for (int k = 0; k + 1 < count; k += 2)
                if (boxes[b])
                    asm volatile("ld.relaxed.gpu.v2.u64 {%0, %1}, [%2];"
                                 : "=l"(letters[b][k]), "=l"(letters[b][k + 1])
                                 : "l"(boxes[b] + k));
        }
        has_all = true;
        UNROLLED for (int b = 0; b < many; b++)
            UNROLLED for (int k = 0; k < count; k++) has_all &= letters[b][k] >> 32 == tag, words[b][k] = letters[b][k];
    }
}
