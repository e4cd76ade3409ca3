/* Runs a GPU kernel's threads as coroutines, and gives NVVM's intrinsics their meaning in the PTX manual.
 *
 * The order is fixed and unkind: each warp runs as far as it can before the next one starts, and a copy spoils its
 * destination at once but arrives only when it is waited for. So a missing barrier or wait gives a wrong result.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "gpu_runtime.h"

/* A block's shared memory starts as far short of a 1024-byte boundary as its alignment of 16 allows. */
enum { SHARED_START = 1024 + 16, STACK = 128 << 10, MAX_COPIES = 512 };
typedef enum { READY, AT_WARP, AT_BLOCK, AWAITING, GIVING_WAY, DONE } State;
typedef struct { char *to; const char *from; int size, taken, group; } Copy;
typedef struct {
    ucontext_t context;
    char *stack;
    void (*operation)(Lane *warp);
    const int *counter;
    const char *deadlock;
    int last_count, groups, pending;
    Copy copies[MAX_COPIES];
} Thread;

char *window;
static Thread threads[MAX_THREADS], *self;
static State states[MAX_THREADS];
static Lane lanes[MAX_THREADS];
static ucontext_t scheduler;
static void (*entry)(void *);
static void *parameters;
static int block, block_count, shared_bytes;
static const char *fault;

int thread_index(void) { return self - threads; }
static void pause_at(State state) { states[thread_index()] = state; swapcontext(&self->context, &scheduler); }
void require(int holds, const char *message) { if (!holds) { fault = message; pause_at(DONE); } }
static void start(void) { entry(parameters); pause_at(DONE); }

/* Once the whole warp is here, its first lane does the operation for all. */
void together(void (*operation)(Lane *), uint64_t *given, void *result) {
    lanes[thread_index()] = (Lane){given, result}, self->operation = operation;
    pause_at(AT_WARP);
    if (thread_index() % WARP) return;
    for (int lane = 1; lane < WARP; lane++)
        require(self[lane].operation == operation, "a warp diverged at a collective instruction");
    operation(lanes + thread_index());
}

/* Sleeps until the counter changes. If no thread is left to change it, `deadlock` is the fault. */
void await_change(const int *counter, const char *deadlock) {
    self->counter = counter, self->last_count = *counter, self->deadlock = deadlock;
    pause_at(AWAITING);
}

/* Sleeps until nothing else can run. Such threads go on one at a time, so that warps drift as far apart as they can. */
void let_others_run(void) { pause_at(GIVING_WAY); }

static int count(int first, int length, State state) {
    int found = 0;
    for (int i = first; i < first + length; i++) found += states[i] == state;
    return found;
}

static int first_at(State state) { int i = 0; while (states[i] != state) i++; return i; }
static void release(int first, int length) { for (int i = first; i < first + length; i++) states[i] = READY; }

/* It says whether any lane ran. */
static int run_warp(int first) {
    for (int has_run = 0;; release(first, WARP)) {
        for (self = threads + first; self < threads + first + WARP && !fault; self++) {
            State state = states[thread_index()];
            if (state == READY || (state == AWAITING && *self->counter != self->last_count))
                has_run = 1, swapcontext(&scheduler, &self->context);
        }
        int gathered = count(first, WARP, AT_WARP);
        if (fault || !gathered || count(first, WARP, AWAITING) || count(first, WARP, GIVING_WAY)) return has_run;
        if (gathered < WARP) { fault = "a warp diverged at a collective instruction"; return has_run; }
    }
}

static void run_block(int size) {
    while (!fault && count(0, size, DONE) < size) {
        int has_run = 0;
        for (int first = 0; first < size; first += WARP) has_run |= run_warp(first);
        if (count(0, size, AT_BLOCK) == size) share_mbarriers(size), release(0, size);
        else if (has_run) continue;
        else if (count(0, size, GIVING_WAY)) release(first_at(GIVING_WAY), 1);
        else if (count(0, size, AWAITING)) fault = threads[first_at(AWAITING)].deadlock;
        else fault = "not every thread reached a barrier";
    }
    const char *of_tma = end_tma(), *of_wgmma = end_wgmma();
    fault = fault ? fault : of_wgmma ? of_wgmma : of_tma;
}

/* Call it once. The window starts at a multiple of 2^32, so a pointer into it, cut to 32 bits, is a shared address. */
char *allocate_shared(void) {
    char *reserved = mmap(NULL, (1ull << 32) + WINDOW, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return NULL;
    window = reserved + (uint32_t)-(uintptr_t)reserved;
    return mprotect(window, WINDOW, PROT_READ | PROT_WRITE) ? NULL : window + SHARED_START;
}

/* It gives the fault, if there was one. */
const char *launch(void (*kernel)(void *), void *given, int blocks, int size, int bytes) {
    if (size > MAX_THREADS || bytes > WINDOW - SHARED_START) return "the block is too large";
    entry = kernel, parameters = given, block_count = blocks, shared_bytes = bytes, fault = NULL;
    for (block = 0; block < blocks && !fault; block++) {
        memset(window + SHARED_START, 0xFF, bytes);
        for (Thread *each = threads; each < threads + size; each++) {
            each->stack = each->stack ? each->stack : malloc(STACK);
            each->groups = each->pending = 0;
            getcontext(&each->context);
            each->context.uc_stack = (stack_t){.ss_sp = each->stack, .ss_size = STACK};
            makecontext(&each->context, start, 0);
        }
        for (int i = 0; i < MAX_THREADS; i++) states[i] = i < size ? READY : DONE;
        run_block(size);
    }
    return fault;
}

static void require_shared(const char *address, int64_t size) {
    const char *shared = window + SHARED_START;
    require(address >= shared && address + size <= shared + shared_bytes, "outside shared memory");
}

char *in_shared(uint32_t address, uint32_t size) { require_shared(window + address, size); return window + address; }

void touch(const char *address, int64_t size, int64_t is_shared) {
    require((uintptr_t)address % size == 0, "misaligned address");
    if (is_shared) require_shared(address, size);
}

INTRINSIC(read_ptx_sreg_tid_x) { *(int *)result = thread_index(); }
INTRINSIC(read_ptx_sreg_ctaid_x) { *(int *)result = block; }
INTRINSIC(read_ptx_sreg_nctaid_x) { *(int *)result = block_count; }
INTRINSIC(barrier_cta_sync_aligned_all) { pause_at(AT_BLOCK); }
INTRINSIC(f2tf32_rna) { *(uint32_t *)result = ((uint32_t)given[0] + 0x1000) & ~0x1FFFu; }
INTRINSIC(ex2_approx_ftz_f32) {
    float power = exp2f(as_float(given[0]));
    *(float *)result = power < 0x1p-126f ? 0 : power;
}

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

static void butterfly(Lane *warp) {
    for (int lane = 0; lane < WARP; lane++) *(int *)warp[lane].result = warp[lane ^ (int)warp[lane].given[2]].given[1];
}
COLLECTIVE(shfl_sync_bfly_i32, butterfly)

static void load_matrices(Lane *warp, int is_transposed) {
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 8; i++) {
            int matrix = i / 2, row = lane / 4, column = lane % 4 * 2 + i % 2;
            uint16_t *line = (uint16_t *)warp[8 * matrix + (is_transposed ? column : row)].given[0];
            ((uint16_t *)warp[lane].result)[i] = line[is_transposed ? row : column];
        }
}
static void load_plain(Lane *warp) { load_matrices(warp, 0); }
static void load_transposed(Lane *warp) { load_matrices(warp, 1); }
INTRINSIC(ldmatrix_sync_aligned_m8n8_x4_b16_p3) { touch((char *)given[0], 16, 1), together(load_plain, given, result); }
INTRINSIC(ldmatrix_sync_aligned_m8n8_x4_trans_b16_p3) {
    touch((char *)given[0], 16, 1), together(load_transposed, given, result);
}

/* A lane is given four registers of A, two of B and four of C. A register holds `packed` elements along k. */
static void multiply(Lane *warp, int packed, double (*decode)(uint32_t)) {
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
    static void multiply_##decode(Lane *warp) { multiply(warp, packed, decode); } \
    COLLECTIVE(mma_##name, multiply_##decode)
MMA(m16n8k8_row_col_tf32, 1, tf32)
MMA(m16n8k16_row_col_bf16, 2, bf16)
MMA(m16n8k16_row_col_f32_f32, 2, f16)
MMA(m16n8k32_row_col_s8, 4, s8)

/* PTX ISA 9.7.9.21: a is converted into the upper half of the result, and b into the lower. */
static uint32_t nearest_bf16(uint32_t bits) {
    return isnan(as_float(bits)) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
static uint32_t nearest_f16(uint32_t bits) {
    double size = fabs(as_float(bits));
    if (!(size < 65520)) return isnan(size) ? 0x7FFF : (bits >> 16 & 0x8000) | 0x7C00;
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    return (bits >> 16 & 0x8000) | (((exponent + 14) << 10) + (int)nearbyint(ldexp(size, 10 - exponent)));
}
INTRINSIC(cvt_rn_bf16x2_f32) { *(uint32_t *)result = nearest_bf16(given[0]) << 16 | nearest_bf16(given[1]); }
INTRINSIC(cvt_rn_f16x2_f32) { *(uint32_t *)result = nearest_f16(given[0]) << 16 | nearest_f16(given[1]); }
