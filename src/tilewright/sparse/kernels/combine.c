// The second pass on the CPU: each output is the sum of some partial sums, in a fixed order.
//
// A unit of work is EACH_THREAD outputs. An output of no partial sums only scales y by beta.

static void OWN(step)(call_t call, int first, int end, char *local, PARAMETERS) {
    for (long index = (long)first * EACH_THREAD; index < (long)end * EACH_THREAD && index < output_count; index++) {
        item_t sum = no_item();
        for (int p = 0; p < READ(outputs, count, index); p++)
            sum = plus(sum, *PARTIAL(call, READ(outputs, first, index) + (size_t)p * stride));
        deliver(call, MODE, PARTIALS, READ(outputs, target, index), 0, sum);
    }
}
