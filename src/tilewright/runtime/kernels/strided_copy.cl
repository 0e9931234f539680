// Copies between two arrays of one shape and any strides, which PyOpenCL cannot. A work-item moves one element.
//
// Offsets and strides are in bytes. Axes that an array does not have come last, with an extent of 1.

kernel void strided_copy(global char *target, long target_offset, long8 target_strides, global const char *source,
                         long source_offset, long8 source_strides, long8 shape, long itemsize) {
    long extents[8], to[8], from[8], rest = get_global_id(0);
    vstore8(shape, 0, extents);
    vstore8(target_strides, 0, to);
    vstore8(source_strides, 0, from);
    for (int axis = 7; axis >= 0; axis--) {
        const long index = rest % extents[axis];
        rest /= extents[axis];
        target_offset += index * to[axis];
        source_offset += index * from[axis];
    }
    for (long i = 0; i < itemsize; i++) target[target_offset + i] = source[source_offset + i];
}
