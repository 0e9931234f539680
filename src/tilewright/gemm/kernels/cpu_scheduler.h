// The tile schedulers. `schedule` cuts a call into tasks, and each member then runs `take_tasks`.
//
// No sum depends on a tile's m or n, so those may be made smaller to suit the sizes of a call.

// A tile's side for so many tiles: whole units, unless that would leave the last tile much shorter.
INLINE long side(long size, long count, const int unit, const int finer) {
    const long even = parts(size, count), whole = rounded_up(even, unit);
    return whole - even > even / 8 ? rounded_up(even, finer) : whole;
}

INLINE void cut_rows(const plan_t *p, window_t *w, long count) {
    w->tile_m = least(side(w->m, count, ROWS, ROW_PAIR), p->tile_m);
    w->tile_rows = parts(w->m, w->tile_m);
}

INLINE void cut_columns(const plan_t *p, window_t *w, long count) {
    w->tile_n = least(side(w->n, count, COLUMNS, DOT ? (WEIGHT_BITS ? COLUMNS : COLUMN_PAIR) : LANES), p->tile_n);
    w->tile_columns = parts(w->n, w->tile_n);
}

// From the caller's pointers and sizes. Its window is all of C, not yet cut.
INLINE product_t product_of(const void *a, const void *b, void *c, long rows, long columns, long k) {
    const long m = SWAP ? columns : rows, n = SWAP ? rows : columns;
    product_t product = {{0, 0, m, n, k},
                         matrix(OF_A, SWAP ? b : a, m, k),
                         matrix(OF_B, SWAP ? a : b, k, n),
                         matrix(OF_C, c, m / ROW_PAIR, n / COLUMN_PAIR)};
#if WEIGHT_BITS
    product.b.size = parts(n, BLOCK_COLUMNS) * parts(k, BLOCK_K) * (WEIGHT_BYTES / sizeof(in_t));
#endif
    return product;
}

#if !GROUPED
// One product. A member begins with a run of tasks of its own, the same on every call so that its cache
// stays warm, and then helps the others.

// With fewer rows than it was made for there are as many tiles, so that no member is left idle.
INLINE void schedule(job_t *job, int count) {
    const plan_t *p = job->plan;
    window_t *w = &job->whole.window;
    w->tile_m = p->tile_m, w->tile_rows = p->tile_rows;
    w->tile_n = p->tile_n, w->tile_columns = p->tile_columns;
    if (w->m < p->m) cut_rows(p, w, p->tile_rows);
    if (w->n < p->n) cut_columns(p, w, p->tile_columns);
    job->tasks = w->tile_rows * w->tile_columns * p->split;
    job->members = least(p->members, job->tasks);
    for (int i = 0; i < job->members; i++) job->runs[i].taken = 0;
}

INLINE void take_tasks(const job_t *job, member_t *member) {
    const long members = job->members, tasks = job->tasks;
    if (tasks == members) return multiply_task(job, member, &job->whole, member->number);
    for (long turn = 0; turn < members; turn++) {
        const long owner = (member->number + turn) % members;
        const long begin = tasks * owner / members, end = tasks * (owner + 1) / members;
        long *taken = &job->runs[owner].taken;
        // Looking first leaves a finished run's line shared.
        for (long task; begin + __atomic_load_n(taken, __ATOMIC_RELAXED) < end;)
            if ((task = begin + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end)
                multiply_task(job, member, &job->whole, task);
    }
}

#else
// Groups. Their tasks are uneven, so all members take them from one run, and towards its end they get
// smaller.

// The work that is worth waking a member for, and the side that a tile is not cut below for balance.
enum { MEMBER_CYCLES = 8000, SHORT_SIDE = 64 };

#if SCHEDULER == SLICED
// The rows of no group come last, as a product with no k.
INLINE long list_groups(const job_t *job, int count) {
    const long groups = job->plan->groups;
    long listed = 0;
    for (long group = 0, begin = 0; group <= groups && begin < count; group++) {
        const long given = group == groups              ? count
                           : (job->codes & 15) == INT64 ? ((const long *)job->table)[group]
                                                        : ((const int *)job->table)[group];
        if (given <= begin) continue;
        window_t w = job->whole.window;
        const long end = least(given, count);
        if (SWAP) w.j = begin, w.n = end - begin;
        else w.i = begin, w.m = end - begin;
        if (group == groups) w.k = 0;
        job->entries[listed++] = (entry_t){w, least(group, groups - 1)};
        begin = end;
    }
    return listed;
}

INLINE product_t product_in(const job_t *job, long group) {
    product_t product = job->whole;
    matrix_t *own = SWAP ? &product.a : &product.b;
    own->at = (const in_t *)own->at + group * own->size, product.group = group;
    return product;
}
#elif SCHEDULER == BATCHED
INLINE long list_groups(const job_t *job, int count) {
    for (long group = 0; group < job->plan->groups; group++) job->entries[group] = (entry_t){job->whole.window, group};
    return job->plan->groups;
}

INLINE product_t product_in(const job_t *job, long group) {
    product_t product = job->whole;
    product.a.at = (const in_t *)product.a.at + group * product.a.size;
    product.b.at = (const in_t *)product.b.at + group * product.b.size;
    product.c.at = (const out_t *)product.c.at + group * product.c.size, product.group = group;
    return product;
}
#else
INLINE product_t product_in(const job_t *job, long group) {
    const long *row = (const long *)job->table + 6 * group;
    const product_t *from = &job->whole;
    // As integers, since the pointers may be null.
    const long a = (long)(SWAP ? from->b : from->a).at, b = (long)(SWAP ? from->a : from->b).at;
    return product_of((void *)(a + row[0]), (void *)(b + row[1]), (void *)((long)from->c.at + row[2]), row[3],
                      row[4], row[5]);
}

INLINE long list_groups(const job_t *job, int count) {
    long listed = 0;
    for (long group = 0; group < count; group++) {
        const window_t w = product_in(job, group).window;
        if (w.m && w.n) job->entries[listed++] = (entry_t){w, group};
    }
    return listed;
}
#endif

// Roughly. Bringing an element from memory, or taking it there, costs about 16 uses of it.
INLINE float cycles_of(long m, long n, long k) {
    return (m + 16.0f) * (n + 16.0f) * (k / DEPTH + 16.0f) / (2 * LANES);
}

INLINE void cut_window(const plan_t *p, window_t *w, float most_cycles) {
    long m = least(w->m, p->tile_m), n = least(w->n, p->tile_n);
    while ((m > SHORT_SIDE || n > SHORT_SIDE) && cycles_of(m, n, w->k) > most_cycles)
        if (m > n) m = parts(m, 2);
        else n = parts(n, 2);
    cut_rows(p, w, parts(w->m, m));
    cut_columns(p, w, parts(w->n, n));
}

INLINE void schedule(job_t *job, int count) {
    entry_t *const entries = job->entries, *const stop = entries + list_groups(job, count);
    double total = 0;
    for (entry_t *e = entries; e < stop; e++) total += cycles_of(e->window.m, e->window.n, e->window.k);
    const long members = least(job->plan->members, 1 + total / MEMBER_CYCLES);
    double left = total;
    for (entry_t *e = entries; e < stop; e++) {
        window_t *w = &e->window;
        cut_window(job->plan, w, members == 1 ? total : (left / 3 + total / 16) / members);
        e->end = job->tasks += w->tile_rows * w->tile_columns;
        left -= cycles_of(w->m, w->n, w->k);
    }
    job->members = least(members, job->tasks);
    job->runs->taken = 0;
}

INLINE void take_tasks(const job_t *job, member_t *member) {
    const entry_t *entry = job->entries;
    product_t product;
    for (long task, begin = 0, end = 0;
         (task = __atomic_fetch_add(&job->runs->taken, 1, __ATOMIC_RELAXED)) < job->tasks;) {
        if (task >= end) {
            while (task >= entry->end) begin = entry++->end;
            end = entry->end;
            product = product_in(job, entry->group);
            product.window = entry->window;
            member->a_held = member->b_held = -1;
        }
        multiply_task(job, member, &product, task - begin);
    }
}
#endif
