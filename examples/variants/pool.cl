// Pooling over windows of a row. One combination of its macros is broken, on purpose, for `tilewright check` to find.
#ifdef SUPPORT_FP16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

#ifndef WINDOW
#define WINDOW 2
#endif

kernel void pool(global const FLOAT *in, global FLOAT *out, global int *indices) {
    const int place = get_global_id(0);
    FLOAT result = in[place * WINDOW];
#if defined(RETURN_INDEX) && WINDOW <= 2
    int index = 0;
#endif
    for (int i = 1; i < WINDOW; i++) {
        const FLOAT value = in[place * WINDOW + i];
#ifdef AVERAGE
        result += value;
#else
#ifdef RETURN_INDEX
        if (value > result) index = i;
#endif
        result = fmax(result, value);
#endif
    }
#ifdef AVERAGE
    result /= WINDOW;
#elif defined(RETURN_INDEX)
    indices[place] = index;
#endif
    out[place] = result;
}
