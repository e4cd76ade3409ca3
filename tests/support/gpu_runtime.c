/* Runs a GPU kernel's threads as coroutines, and gives NVVM's intrinsics their meaning in the PTX manual.
 *
 * The order is fixed and unkind: each warp runs as far as it can before the next one starts, and a copy spoils its
 * destination at once but arrives only when it is waited for. So a missing barrier or wait gives a wrong result.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MAX_THREADS = 1024, STACK = 128 << 10, MAX_COPIES = 512 };
typedef enum { READY, AT_WARP, AT_BLOCK, DONE } State;
typedef struct { char *to; const char *from; int size, taken, group; } Copy;
typedef struct {
    ucontext_t context;
    char *stack;
    State state;
    uint64_t *given;
    void *result;
    int groups, pending;
    Copy copies[MAX_COPIES];
} Thread;

_Alignas(16) char shared[256 << 10];
static Thread threads[MAX_THREADS], *self;
static ucontext_t scheduler;
static void (*entry)(void *), (*collective)(Thread *warp);
static void *parameters;
static int block, shared_bytes;
static const char *fault;

static void pause_at(State state) { self->state = state; swapcontext(&self->context, &scheduler); }
static void require(int holds, const char *message) { if (!holds) { fault = message; pause_at(DONE); } }
static void start(void) { entry(parameters); pause_at(DONE); }

static void together(void (*operation)(Thread *), uint64_t *given, void *result) {
    self->given = given, self->result = result, collective = operation;
    pause_at(AT_WARP);
}

static int count(Thread *first, int length, State state) {
    int found = 0;
    for (int i = 0; i < length; i++) found += first[i].state == state;
    return found;
}

static void run_warp(Thread *warp) {
    for (;;) {
        for (self = warp; self < warp + WARP && !fault; self++) swapcontext(&scheduler, &self->context);
        if (fault || !count(warp, WARP, AT_WARP)) return;
        if (count(warp, WARP, AT_WARP) < WARP) { fault = "a warp diverged at a collective instruction"; return; }
        collective(warp);
    }
}

/* It gives the fault, if there was one. */
const char *launch(void (*kernel)(void *), void *given, int blocks, int size, int bytes) {
    entry = kernel, parameters = given, shared_bytes = bytes, fault = NULL;
    for (block = 0; block < blocks && !fault; block++) {
        memset(shared, 0xFF, bytes);
        for (Thread *each = threads; each < threads + size; each++) {
            each->stack = each->stack ? each->stack : malloc(STACK);
            each->state = READY, each->groups = each->pending = 0;
            getcontext(&each->context);
            each->context.uc_stack = (stack_t){.ss_sp = each->stack, .ss_size = STACK};
            makecontext(&each->context, start, 0);
        }
        while (!fault && count(threads, size, DONE) < size) {
            for (int first = 0; first < size; first += WARP) run_warp(threads + first);
            int waiting = count(threads, size, AT_BLOCK);
            if (!fault && waiting && waiting < size) fault = "not every thread reached a barrier";
        }
    }
    return fault;
}

void touch(const char *address, int64_t size, int64_t is_shared) {
    require((uintptr_t)address % size == 0, "misaligned address");
    require(!is_shared || (address >= shared && address + size <= shared + shared_bytes), "outside shared memory");
}

#define INTRINSIC(name) void nvvm_##name(uint64_t *given, void *result)
#define COLLECTIVE(name, operation) INTRINSIC(name) { together(operation, given, result); }

INTRINSIC(read_ptx_sreg_tid_x) { *(int *)result = self - threads; }
INTRINSIC(read_ptx_sreg_ctaid_x) { *(int *)result = block; }
INTRINSIC(barrier_cta_sync_aligned_all) { pause_at(AT_BLOCK); }
INTRINSIC(f2tf32_rna) { *(uint32_t *)result = ((uint32_t)given[0] + 0x1000) & ~0x1FFFu; }

static void begin_copy(uint64_t *given, int size) {
    Copy copy = {(char *)given[0], (const char *)given[1], size, (int)given[2], self->groups};
    touch(copy.to, size, 1), touch(copy.from, size, 0);
    require(self->pending < MAX_COPIES, "too many copies are never waited for");
    memset(copy.to, 0xFF, size);
    self->copies[self->pending++] = copy;
}

INTRINSIC(cp_async_ca_shared_global_4_s) { begin_copy(given, 4); }
INTRINSIC(cp_async_ca_shared_global_8_s) { begin_copy(given, 8); }
INTRINSIC(cp_async_cg_shared_global_16_s) { begin_copy(given, 16); }
INTRINSIC(cp_async_commit_group) { self->groups++; }
INTRINSIC(cp_async_wait_group) {
    int left = 0;
    for (Copy *copy = self->copies; copy < self->copies + self->pending; copy++) {
        if (copy->group >= self->groups - (int)given[0]) self->copies[left++] = *copy;
        else memset(copy->to, 0, copy->size), memcpy(copy->to, copy->from, copy->taken);
    }
    self->pending = left;
}

static void butterfly(Thread *warp) {
    for (int lane = 0; lane < WARP; lane++) *(int *)warp[lane].result = warp[lane ^ (int)warp[lane].given[2]].given[1];
}
COLLECTIVE(shfl_sync_bfly_i32, butterfly)

static void load_matrices(Thread *warp, int is_transposed) {
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 8; i++) {
            int matrix = i / 2, row = lane / 4, column = lane % 4 * 2 + i % 2;
            uint16_t *line = (uint16_t *)warp[8 * matrix + (is_transposed ? column : row)].given[0];
            ((uint16_t *)warp[lane].result)[i] = line[is_transposed ? row : column];
        }
}
static void load_plain(Thread *warp) { load_matrices(warp, 0); }
static void load_transposed(Thread *warp) { load_matrices(warp, 1); }
INTRINSIC(ldmatrix_sync_aligned_m8n8_x4_b16_p3) { touch((char *)given[0], 16, 1), together(load_plain, given, result); }
INTRINSIC(ldmatrix_sync_aligned_m8n8_x4_trans_b16_p3) {
    touch((char *)given[0], 16, 1), together(load_transposed, given, result);
}

static double as_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static double tf32(uint32_t bits) { return as_float(bits & ~0x1FFFu); }
static double bf16(uint32_t bits) { return as_float(bits << 16); }
static double s8(uint32_t bits) { return (int8_t)bits; }
static double f16(uint32_t bits) {
    uint32_t size = (bits & 0x7FFF) << 13 | (bits & 0x8000) << 16;
    return (bits & 0x7C00) == 0x7C00 ? as_float(size | 0x7F800000) : as_float(size) * 0x1p112;
}

/* Adds products to a sum as sm_80's tensor cores are reported to: all are cut to 25 bits below the top of the largest,
 * and their total is cut to an f32. */
static float add_truncating(float sum, const double *products, int count) {
    double largest = fabs(sum), total = sum;
    for (int i = 0; i < count; i++) largest = fmax(largest, fabs(products[i])), total += products[i];
    if (!isfinite(total) || !largest) return total;
    double unit = ldexp(1, ilogb(largest) - 24);
    total = trunc(sum / unit) * unit;
    for (int i = 0; i < count; i++) total += trunc(products[i] / unit) * unit;
    return fabs((float)total) > fabs(total) ? nextafterf(total, 0) : (float)total;
}

/* A lane is given four registers of A, two of B and four of C. A register holds `packed` elements along k. */
static void multiply(Thread *warp, int packed, double (*decode)(uint32_t)) {
    double a[16][32], b[32][8];
    for (int lane = 0; lane < WARP; lane++)
        for (int reg = 0; reg < 6; reg++)
            for (int i = 0; i < packed; i++) {
                double value = decode((uint32_t)warp[lane].given[reg] >> i * 32 / packed);
                if (reg < 4) a[lane / 4 + reg % 2 * 8][(lane % 4 + reg / 2 * 4) * packed + i] = value;
                else b[(lane % 4 + (reg - 4) * 4) * packed + i][lane / 4] = value;
            }
    for (int lane = 0; lane < WARP; lane++)
        for (int reg = 0; reg < 4; reg++) {
            double products[32], exact = 0;
            for (int k = 0; k < 8 * packed; k++)
                exact += products[k] = a[lane / 4 + reg / 2 * 8][k] * b[k][lane % 4 * 2 + reg % 2];
            uint32_t before = warp[lane].given[6 + reg];
            if (decode == s8) {
                ((uint32_t *)warp[lane].result)[reg] = before + (int32_t)exact;
            } else {
                float halfway = add_truncating(as_float(before), products, 4 * packed);
                ((float *)warp[lane].result)[reg] = add_truncating(halfway, products + 4 * packed, 4 * packed);
            }
        }
}
#define MMA(name, packed, decode) \
    static void multiply_##decode(Thread *warp) { multiply(warp, packed, decode); } \
    COLLECTIVE(mma_##name, multiply_##decode)
MMA(m16n8k8_row_col_tf32, 1, tf32)
MMA(m16n8k16_row_col_bf16, 2, bf16)
MMA(m16n8k16_row_col_f32_f32, 2, f16)
MMA(m16n8k32_row_col_s8, 4, s8)
