// Puts an array out of every core's caches. It starts on a cache line.

void evict(char *array, long long nbytes) {
    for (long long i = 0; i < nbytes; i += 64) {
#if defined(__CLFLUSHOPT__)
        __builtin_ia32_clflushopt(array + i);
#elif defined(__x86_64__)
        __builtin_ia32_clflush(array + i);
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" ::"r"(array + i) : "memory");
#else
#error a cold cache needs an x86-64 or 64-bit Arm processor
#endif
    }
#if defined(__x86_64__)
    __builtin_ia32_mfence();
#elif defined(__aarch64__)
    __asm__ volatile("dsb sy" ::: "memory");
#endif
}
