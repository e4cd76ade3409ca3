/* Prints the nanoseconds that a tiny product takes, at best. The difference that an interposer makes is its cost. */
#include <stdio.h>
#include <time.h>

void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int, double, double *, int);

int main(void) {
    enum { ROW_MAJOR = 101, PLAIN = 111, CALLS = 20000 };
    double a[4] = {1, 2, 3, 4}, c[4], best = 1e9;
    for (int round = 0; round < 50; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int call = 0; call < CALLS; call++) cblas_dgemm(ROW_MAJOR, PLAIN, PLAIN, 2, 2, 2, 1, a, 2, a, 2, 0, c, 2);
        clock_gettime(CLOCK_MONOTONIC, &end);
        double each = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / CALLS;
        best = each < best ? each : best;
    }
    printf("%.1f\n", best);
    return 0;
}
