/* C: a tiled Cholesky factorisation, as task-based solvers do it, on the system's BLAS. It prints a log-determinant. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TILE = 96, TILES = 16, ORDER = TILE * TILES };
#define AT(row, column) (tiles + ((size_t)(column) * TILES + (row)) * TILE * TILE)

typedef const char *Option;
typedef const int *Size;
typedef const double *Input;
void dgemm_(Option, Option, Size, Size, Size, Input, Input, Size, Input, Size, Input, double *, Size);
void dsyrk_(Option, Option, Size, Size, Input, Input, Size, Input, double *, Size);
void dtrsm_(Option, Option, Option, Option, Size, Size, Input, Input, Size, double *, Size);

static const int tile = TILE;
static const double one = 1, minus_one = -1;

static void factor_tile(double *restrict a) {
    for (int k = 0; k < TILE; k++) {
        double pivot = sqrt(a[k + k * TILE]);
        for (int i = k; i < TILE; i++) a[i + k * TILE] /= pivot;
        for (int j = k + 1; j < TILE; j++)
            for (int i = j; i < TILE; i++) a[i + j * TILE] -= a[i + k * TILE] * a[j + k * TILE];
    }
}

static void factor(double *tiles) {
    for (int k = 0; k < TILES; k++) {
        factor_tile(AT(k, k));
        for (int i = k + 1; i < TILES; i++)
            dtrsm_("R", "L", "T", "N", &tile, &tile, &one, AT(k, k), &tile, AT(i, k), &tile);
        for (int j = k + 1; j < TILES; j++) {
            dsyrk_("L", "N", &tile, &tile, &minus_one, AT(j, k), &tile, &one, AT(j, j), &tile);
            for (int i = j + 1; i < TILES; i++)
                dgemm_("N", "T", &tile, &tile, &tile, &minus_one, AT(i, k), &tile, AT(j, k), &tile, &one,
                       AT(i, j), &tile);
        }
    }
}

int main(int count, char **words) {
    int repeats = count > 1 ? atoi(words[1]) : 200;
    double *tiles = malloc(sizeof(double) * ORDER * ORDER), covariance[ORDER], sum = 0;
    for (int repeat = 0; repeat < repeats; repeat++) {
        for (int lag = 0; lag < ORDER; lag++) covariance[lag] = 1 / (1 + lag / (10.0 + repeat));
        for (int j = 0; j < ORDER; j++)
            for (int i = j; i < ORDER; i++) AT(i / TILE, j / TILE)[i % TILE + j % TILE * TILE] = covariance[i - j];
        factor(tiles);
        for (int i = 0; i < ORDER; i++) sum += 2 * log(AT(i / TILE, i / TILE)[i % TILE * (TILE + 1)]);
    }
    printf("%.15g\n", sum);
    return 0;
}
