// The codes by which macros and arguments name an element type.

#define FP16 1
#define BF16 2
#define FP32 3
#define INT8 4
#define U8 5
#define INT32 6
#define INT64 7
#define FP64 8
// e4m3, with no infinities.
#define FP8 9
