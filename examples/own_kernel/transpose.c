// Transposes an n x n matrix, a tile of ROWS x COLUMNS at a time. With THREADED, rows of tiles share the cores.

void transpose(float *restrict out, const float *restrict matrix, int n) {
#pragma omp parallel for if (THREADED)
    for (int top = 0; top < n; top += ROWS)
        for (int left = 0; left < n; left += COLUMNS)
            for (int j = left; j < left + COLUMNS; j++)
                for (int i = top; i < top + ROWS; i++) out[(long)j * n + i] = matrix[(long)i * n + j];
}
