// The one pool of helper threads behind team.h.
//
// A solver calls a kernel between calls to BLAS, which has threads of its own. OpenMP's idle threads
// spin without yielding, and its regions wait for every thread, so the two pools stall each other
// for a scheduler's tick on every call. Here an idle helper yields its core, and the caller takes
// back any member that a helper has not begun.
//
// Between PyTorch's own operations that is not enough, since OpenMP's threads never leave their cores.
// So a caller may have its work done by those instead.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

typedef void work_t(void *argument, int member);

enum { MAX_HELPERS = 1023 };
enum { IDLE, OFFERED, TAKEN };
// A waiting thread keeps its core this long, and an idle helper sleeps after this long.
static const double SPIN_SECONDS = 10e-6, AWAKE_SECONDS = 2e-3;

typedef struct __attribute__((aligned(128))) {
    atomic_int state, asleep;
    work_t *work;
    void *argument;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} helper_t;

static helper_t helpers[MAX_HELPERS];
static int started;
static atomic_int busy;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Whether the helper reached `state` within `patience` seconds.
static int await(helper_t *helper, int state, double patience) {
    for (double since = 0;;) {
        for (int i = 0; i < 16; i++) {
            if (atomic_load_explicit(&helper->state, memory_order_acquire) == state) return 1;
#if defined __x86_64__
            __builtin_ia32_pause();
#elif defined __aarch64__
            __asm__ volatile("yield");
#endif
        }
        const double time = now();
        if (!since) since = time;
        if (time - since > patience) return 0;
        if (time - since > SPIN_SECONDS) sched_yield();
    }
}

static int claim(helper_t *helper, int state) {
    int offered = OFFERED;
    return atomic_compare_exchange_strong(&helper->state, &offered, state);
}

// A thread inherits the cores of the one that starts it, and OpenMP may have pinned that to a single core.
#ifdef __linux__
static cpu_set_t helper_cores;

void set_helper_cores(const int *cores, int count) {
    for (int i = 0; i < count; i++) CPU_SET(cores[i], &helper_cores);
}

static void leave_pinned_core(void) {
    if (CPU_COUNT(&helper_cores)) sched_setaffinity(0, sizeof helper_cores, &helper_cores);
}
#else
void set_helper_cores(const int *cores, int count) {}
static void leave_pinned_core(void) {}
#endif

static void *help(void *own) {
    leave_pinned_core();
    for (helper_t *helper = own;;) {
        if (!await(helper, OFFERED, AWAKE_SECONDS)) {
            pthread_mutex_lock(&helper->lock);
            helper->asleep = 1;
            // One wait, not a loop: woken too late for this call, it stays awake for the next.
            if (helper->state != OFFERED) pthread_cond_wait(&helper->wake, &helper->lock);
            helper->asleep = 0;
            pthread_mutex_unlock(&helper->lock);
        }
        if (claim(helper, TAKEN)) {
            helper->work(helper->argument, helper - helpers + 1);
            atomic_store_explicit(&helper->state, IDLE, memory_order_release);
        }
    }
    return NULL;
}

static int start(helper_t *helper) {
    *helper = (helper_t){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    // Signals are for the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const int running = pthread_create(&thread, NULL, help, helper) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (running) pthread_detach(thread);
    return running;
}

// OpenMP's functions, and the one thread whose calls use them for now.
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread_number)(void), (*thread_count)(void);
    volatile pthread_t borrower;
} openmp;

void *openmp_fields(void) { return &openmp; }

typedef struct {
    int members;
    work_t *work;
    void *argument;
} region_t;

static void in_region(void *argument) {
    const region_t *region = argument;
    for (int member = openmp.thread_number(); member < region->members; member += openmp.thread_count())
        region->work(region->argument, member);
}

// A forked child has no helpers, and starts its own. OpenMP would wait for the parent's.
static void forget(void) { started = 0, busy = 0, openmp.parallel = NULL; }
static __attribute__((constructor)) void watch_forks(void) { pthread_atfork(NULL, NULL, forget); }

void run_team(int members, work_t *work, void *argument) {
    if (members > 1 && openmp.parallel && pthread_equal(openmp.borrower, pthread_self()))
        return openmp.parallel(in_region, &(region_t){members, work, argument}, 0, 0);
    // A second caller works alone: the cores are in use already.
    const int leading = members > 1 && !atomic_exchange(&busy, 1);
    int count = 0;
    if (leading) {
        while (started < members - 1 && started < MAX_HELPERS && start(helpers + started)) started++;
        count = started < members - 1 ? started : members - 1;
    }
    for (helper_t *helper = helpers; helper < helpers + count; helper++) {
        helper->work = work, helper->argument = argument;
        atomic_store_explicit(&helper->state, OFFERED, memory_order_release);
    }
    // Either a helper sees the offer before it sleeps, or this thread sees it asleep.
    atomic_thread_fence(memory_order_seq_cst);
    for (helper_t *helper = helpers; helper < helpers + count; helper++) {
        if (!helper->asleep) continue;
        pthread_mutex_lock(&helper->lock);
        pthread_cond_signal(&helper->wake);
        pthread_mutex_unlock(&helper->lock);
    }
    work(argument, 0);
    for (int member = 1; member < members; member++)
        if (member > count || (helpers[member - 1].state == OFFERED && claim(helpers + member - 1, IDLE)))
            work(argument, member);
    for (int i = 0; i < count; i++) await(helpers + i, IDLE, __builtin_inf());
    if (leading) atomic_store_explicit(&busy, 0, memory_order_release);
}
