/* What the parts of the GPU emulator share. Section numbers in all of them are those of the PTX ISA manual 9.1. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { WARP = 32, MAX_THREADS = 1024, WINDOW = 256 << 10 };

/* Operand i of an instruction is in the low bits of given[i]. The literals of inline assembly come first. */
#define INTRINSIC(name) void nvvm_##name(uint64_t *given, void *result)
#define COLLECTIVE(name, operation) INTRINSIC(name) { together(operation, given, result); }
typedef struct { uint64_t *given; void *result; } Lane;

#pragma GCC visibility push(hidden)

/* gpu_runtime.c */
extern char *window; /* A 32-bit shared address counts from here. */
int thread_index(void);
void require(int holds, const char *message); /* Or else the launch ends with this fault. */
char *in_shared(uint32_t address, uint32_t size);
void together(void (*operation)(Lane *warp), uint64_t *given, void *result);
void await_change(const int *counter, const char *deadlock);
void let_others_run(void);

/* gpu_tma.c and gpu_wgmma.c. An `end_` function forgets a block, and gives the fault that it left, if any. */
void share_mbarriers(int threads);
void require_arrived(uint32_t address);
const char *end_tma(void), *end_wgmma(void);

#pragma GCC visibility pop

/* 5.5.7: the number of a 128-byte line, modulo 2, 4 or 8, is XORed into the numbers of its 16-byte cells. */
static inline uint32_t swizzled(uint32_t address, uint32_t width) {
    return width ? address ^ (address >> 3 & (width - 16)) : address;
}

static inline uint32_t as_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static inline double as_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline double tf32(uint32_t bits) { return as_float(bits & ~0x1FFFu); }
static inline double bf16(uint32_t bits) { return as_float(bits << 16); }
static inline double s8(uint32_t bits) { return (int8_t)bits; }
static inline double f16(uint32_t bits) {
    uint32_t size = (bits & 0x7FFF) << 13 | (bits & 0x8000) << 16;
    return (bits & 0x7C00) == 0x7C00 ? as_float(size | 0x7F800000) : as_float(size) * 0x1p112;
}

/* Adds products to a sum as sm_80's tensor cores are reported to: all are cut to 25 bits below the top of the largest,
 * and their total is cut to an f32. */
static inline float add_truncating(float sum, const double *products, int count) {
    double largest = fabs(sum), total = sum;
    for (int i = 0; i < count; i++) {
        largest = fabs(products[i]) > largest ? fabs(products[i]) : largest;
        total += products[i];
    }
    if (!isfinite(total) || !largest) return total;
    union { double value; uint64_t bits; } top = {largest};
    top.bits &= 0x7FFull << 52;
    double per_unit = 0x1p24 / top.value;
    int32_t units = sum * per_unit;
    for (int i = 0; i < count; i++) units += (int32_t)(products[i] * per_unit);
    total = units * (top.value * 0x1p-24);
    return as_float(as_bits(total) - (fabs((float)total) > fabs(total)));
}
