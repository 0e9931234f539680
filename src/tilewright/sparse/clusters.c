// Groups the rows of a CSR matrix so that those of a group share columns. `clusters.py` calls it.
//
// `order` lists the rows part by part, and `firsts` says where each part starts in it.

// For a square matrix. Grows each part breadth first, so that few of its entries refer to other parts. A part starts at
// the free row that was seen first, which keeps the rest in one piece.
// `work` has three zeros for each row.
void grow_parts(int rows, const int *indptr, const int *indices, int parts, int row_weight, int *order, int *firsts,
                int *work) {
    enum { UNSEEN = 0, TAKEN = -1 };
    // Any other mark is the number, from 1, of the last part that queued the row.
    int *marks = work, *queue = work + rows, *seen = work + 2L * rows;
    int taken = 0, seen_count = 0, next_seen = 0, next_row = 0;
    long left = indptr[rows] + (long)row_weight * rows;
    for (int part = 1; part <= parts; part++) {
        const long goal = left - left / (parts - part + 1);
        int head = 0, tail = 0;
        firsts[part - 1] = taken;
        while (left > goal) {
            if (head == tail) {
                while (next_seen < seen_count && marks[seen[next_seen]] == TAKEN) next_seen++;
                while (marks[next_row] == TAKEN) next_row++;
                queue[tail++] = next_seen < seen_count ? seen[next_seen] : next_row;
            }
            const int row = order[taken++] = queue[head++];
            marks[row] = TAKEN, left -= indptr[row + 1] - indptr[row] + row_weight;
            for (int e = indptr[row]; e < indptr[row + 1]; e++) {
                const int other = indices[e];
                if (marks[other] == TAKEN || marks[other] == part) continue;
                if (marks[other] == UNSEEN) seen[seen_count++] = other;
                marks[other] = part, queue[tail++] = other;
            }
        }
    }
    firsts[parts] = rows;
}

// The sum, over runs of `size` entries, of the distinct columns in each. `marks` has a zero for each column.
int count_distinct(int entries, const int *indices, int size, int *marks) {
    int count = 0;
    for (long first = 0, run = 1; first < entries; first += size, run++)
        for (long e = first; e < first + size && e < entries; e++) count += marks[indices[e]] != run, marks[indices[e]] = run;
    return count;
}
