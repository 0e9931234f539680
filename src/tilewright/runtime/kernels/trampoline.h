// Appended to every CPU kernel. Python packs the arguments as one struct, which crosses ctypes
// in a fraction of the time that a dozen separate arguments take.
//
// TW_ENTRY is the kernel, TW_FIELDS declares its arguments, and TW_ARGUMENTS lists them.

#ifdef __cplusplus
extern "C" __attribute__((visibility("default")))
#endif
void tw_call(const void *packed) {
    struct { TW_FIELDS } a;
    __builtin_memcpy(&a, packed, sizeof a);
    TW_ENTRY(TW_ARGUMENTS);
}
