// The order in which output tiles are visited. It is C, CUDA and OpenCL alike; INLINE is the includer's.
//
// Direction 0 takes `band` rows of tiles at a time and goes down each column of the band, the columns
// from left to right in even bands and back in odd ones. Direction 1 swaps rows and columns.

INLINE void swizzled(int index, int rows, int columns, int band, int direction, int *row, int *column) {
    const int across = direction ? columns : rows, along = direction ? rows : columns;
    const int full = band < across ? band : across;
    const int which = index / (full * along), within = index - which * full * along;
    const int first = which * full, width = across - first < full ? across - first : full;
    const int step = within / width;
    const int inner = first + within - step * width, outer = which & 1 ? along - 1 - step : step;
    *row = direction ? outer : inner, *column = direction ? inner : outer;
}
