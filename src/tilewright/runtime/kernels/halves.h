// Between float32 and the 16-bit floats, in CUDA and OpenCL. It follows simt.h and types.h.

typedef union { uint bits; float value; } float_bits_t;

INLINE float float_of(uint bits, int type) {
    const float_bits_t wide = {type == BF16 ? bits << 16 : bits};
    if (type != FP16) return wide.value;
    const ushort code = bits;
#if CAPABILITY
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
#else
    return vload_half(0, (const half *)&code);
#endif
}

// To the nearest FP16 or BF16, ties to even.
INLINE ushort half_of(float value, int type) {
    float_bits_t wide;
    wide.value = value;
    if (type == BF16) return value != value ? 0x7fff : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
    ushort code;
#if CAPABILITY
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
#else
    vstore_half_rte(value, 0, (half *)&code);
#endif
    return code;
}
