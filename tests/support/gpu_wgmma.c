/* Hopper's warpgroup products (9.7.15), with both operands in shared memory.
 *
 * A warp works out its 16 rows when the instruction is issued, but keeps the sums here and gives its threads tokens.
 * Only the wait that covers the product exchanges them for the sums, so any earlier use reads garbage. That wait is
 * as late as can be, and the operands must be unchanged when it ends.
 */
#include "gpu_runtime.h"

enum { K_BYTES = 32, MAX_N = 256, MAX_REGISTERS = 256, MAX_SETS = 16, MAX_PRODUCTS = 1024, WARPS = MAX_THREADS / WARP };
typedef enum { BF16, F16, S8 } Type;
typedef struct { uint32_t lanes[WARP]; } Register;
typedef struct { uint64_t descriptor; int is_mn_major, first, count; } Operand; /* Some rows of A, or columns of B. */
typedef struct { Operand a, b; uint64_t digest; int group; } Product;
typedef struct { int size, group; uint32_t token; Register sums[MAX_N / 2]; } Set; /* It is free if `size` is 0. */
typedef struct {
    uint64_t history; /* A digest of the instructions so far. */
    int groups, issued, product_count, fenced_count;
    Product products[MAX_PRODUCTS];
    Set sets[MAX_SETS];
    Register fenced[MAX_REGISTERS]; /* Those of the last fence that no product has taken yet. */
} Warp;

static Warp warps[WARPS];

static uint64_t mix(uint64_t digest, uint64_t word) { return (digest ^ digest >> 32 ^ word) * 0x9E3779B97F4A7C15u + 1; }

/* `.aligned`: every thread of a warpgroup runs the same instructions, with the same descriptors (9.7.15.5.2). Lanes are
 * compared here, by their first `count` operands, and warps when the block ends. */
static Warp *agree(Lane *lanes, int count) {
    Warp *warp = warps + thread_index() / WARP;
    for (int lane = 1; lane < WARP; lane++)
        require(!memcmp(lanes[lane].given, lanes->given, 8 * count), "a warp's lanes disagree about a wgmma");
    warp->history = mix(warp->history, count);
    for (int i = 0; i < count; i++) warp->history = mix(warp->history, lanes->given[i]);
    return warp;
}

static Register take(Lane *lanes, int operand) {
    Register x;
    for (int lane = 0; lane < WARP; lane++) x.lanes[lane] = lanes[lane].given[operand];
    return x;
}
static void give(Lane *lanes, int number, Register x) {
    for (int lane = 0; lane < WARP; lane++) ((uint32_t *)lanes[lane].result)[number] = x.lanes[lane];
}
static int is_same(Register x, Register y) { return !memcmp(&x, &y, sizeof x); }

/* Tokens are signalling NaNs, which arithmetic changes, and as integers they are near the largest. */
static uint32_t first_token(int serial) { return 0x7FA00000 | serial % 0x4000 << 7; }
static Register token(const Set *set, int number) {
    Register x;
    for (int lane = 0; lane < WARP; lane++) x.lanes[lane] = set->token + number;
    return x;
}

/* 9.7.15.5.1.2.1.3 and 9.7.15.5.1.2.2. In every swizzled layout, a row runs along the major dimension and is as wide as
 * the swizzle. The next eight rows are the stride offset away, and a row goes on at the leading offset. */
static uint32_t locate(uint64_t descriptor, int row, int byte) {
    uint32_t start = (descriptor & 0x3FFF) << 4, mode = descriptor >> 62, width = 256 >> mode;
    uint32_t leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
    require(mode && !(descriptor >> 49 & 7), "a matrix descriptor with no swizzle or a base offset is not emulated");
    require(!(descriptor & 0x3FF1C000C000C000), "a matrix descriptor has bits set outside its fields");
    uint32_t in_first_row = start + row / 8 * stride + byte / width * leading + byte % width;
    require(in_first_row % (8 * width) < width, "misaligned matrix descriptor");
    return swizzled(in_first_row + row % 8 * width, width);
}

/* Copies an operand out as K_BYTES for each of its rows or columns, and gives a digest of it. */
static uint64_t fetch(Operand operand, uint8_t (*lines)[K_BYTES], void (*check)(uint32_t address)) {
    uint64_t digest = 0;
    for (int cell = 0; cell < 2 * operand.count; cell++) {
        /* A cell of 16 bytes is half of one line, or one 16-bit element of each of eight lines. */
        int line = operand.is_mn_major ? cell / 16 * 8 : cell / 2, k = cell % 16;
        uint32_t address = operand.is_mn_major ? locate(operand.descriptor, k, 2 * (operand.first + line))
                                               : locate(operand.descriptor, operand.first + line, cell % 2 * 16);
        uint64_t words[2];
        memcpy(words, in_shared(address, 16), 16);
        if (check) check(address);
        digest = mix(mix(digest, words[0]), words[1]);
        if (!operand.is_mn_major) memcpy(lines[line] + cell % 2 * 16, words, 16);
        else for (int i = 0; i < 8; i++) memcpy(lines[line + i] + 2 * k, (char *)words + 2 * i, 2);
    }
    return digest;
}

static uint8_t operands[16 + MAX_N][K_BYTES]; /* The warp's rows of A, and then the columns of B. */
static uint64_t fetch_both(const Product *product, void (*check)(uint32_t address)) {
    return mix(fetch(product->a, operands, check), fetch(product->b, operands + 16, check));
}

static uint32_t add_integers(uint32_t sum, const uint8_t *a, const uint8_t *b) {
    for (int k = 0; k < K_BYTES; k++) sum += (int8_t)a[k] * (int8_t)b[k];
    return sum;
}

static uint32_t add_floats(uint32_t sum, const double *a, const double *b) {
    double products[16];
    for (int k = 0; k < 16; k++) products[k] = a[k] * b[k];
    return as_bits(add_truncating(add_truncating(as_float(sum), products, 8), products + 8, 8));
}

/* 9.7.15.5.1.1: each four registers are a 16 x 8 tile, spread over the lanes as mma's sums are. */
static void accumulate(Set *set, Type type) {
    static double values[16 + MAX_N][16];
    for (int line = 0; type != S8 && line < 16 + 2 * set->size; line++)
        for (int k = 0; k < 16; k++) {
            uint32_t bits = operands[line][2 * k] | operands[line][2 * k + 1] << 8;
            values[line][k] = type == F16 ? f16(bits) : bf16(bits);
        }
    for (int i = 0; i < set->size; i++)
        for (int lane = 0; lane < WARP; lane++) {
            int a = lane / 4 + i / 2 % 2 * 8, b = 16 + i / 4 * 8 + lane % 4 * 2 + i % 2;
            uint32_t *sum = set->sums[i].lanes + lane;
            *sum = type == S8 ? add_integers(*sum, operands[a], operands[b]) : add_floats(*sum, values[a], values[b]);
        }
}

/* 9.7.15.7.1: accumulators come through a fence, or straight from a product of the same shape. */
static Set *set_of(Warp *warp, Lane *lanes, int first, int size) {
    Set *unused = NULL;
    for (Set *set = warp->sets; set < warp->sets + MAX_SETS; set++) {
        int same = 0;
        while (same < set->size && same < size && is_same(take(lanes, first + same), token(set, same))) same++;
        if (same == size && set->size == size) return set;
        require(!same, "accumulators in flight were changed or regrouped");
        if (!set->size && !unused) unused = set;
    }
    require(unused != NULL, "too many wgmma accumulators are never waited for");
    for (int i = 0; i < size; i++) {
        int at = warp->fenced_count - 1;
        unused->sums[i] = take(lanes, first + i);
        while (at >= 0 && !is_same(warp->fenced[at], unused->sums[i])) at--;
        require(at >= 0, "no wgmma.fence between an access to accumulators and wgmma.mma_async");
        warp->fenced[at] = warp->fenced[--warp->fenced_count];
    }
    unused->size = size;
    return unused;
}

/* Its operands are the number of accumulators, and those. */
static void fence(Lane *lanes) {
    Warp *warp = agree(lanes, 1);
    require(lanes->given[0] <= MAX_REGISTERS, "more accumulators than a thread has registers");
    warp->fenced_count = lanes->given[0];
    for (int i = 0; i < warp->fenced_count; i++) give(lanes, i, warp->fenced[i] = take(lanes, 1 + i));
}
COLLECTIVE(wgmma_fence, fence)

/* 9.7.15.5.2. Its operands are the type, N, the two transpositions, the two descriptors and the accumulators. */
static void issue(Lane *lanes) {
    Warp *warp = agree(lanes, 6);
    const uint64_t *given = lanes->given;
    require(warp->product_count < MAX_PRODUCTS, "too many wgmmas are never waited for");
    Product *product = warp->products + warp->product_count++;
    product->a = (Operand){given[4], given[2], thread_index() / WARP % 4 * 16, 16};
    product->b = (Operand){given[5], given[3], 0, given[1]};
    product->digest = fetch_both(product, require_arrived);
    Set *set = set_of(warp, lanes, 6, given[1] / 2);
    accumulate(set, given[0]);
    set->token = first_token(warp->issued++), set->group = product->group = warp->groups;
    for (int i = 0; i < set->size; i++) give(lanes, i, token(set, i));
}
COLLECTIVE(wgmma_mma_async, issue)

/* 9.7.15.7.2: even an empty group counts. */
static void commit(Lane *lanes) { agree(lanes, 0)->groups++; }
COLLECTIVE(wgmma_commit_group, commit)

/* 9.7.15.7.3: all but the newest N committed groups end. Its operands are N, the number of accumulators, and those. */
static void retire(Lane *lanes) {
    Warp *warp = agree(lanes, 2);
    int ended = warp->groups - (int)lanes->given[0], count = lanes->given[1], left = 0;
    for (Product *product = warp->products; product < warp->products + warp->product_count; product++) {
        if (product->group >= ended) warp->products[left++] = *product;
        else require(fetch_both(product, NULL) == product->digest, "shared memory changed under a wgmma in flight");
    }
    warp->product_count = left;
    for (int i = 0; i < count; i++) {
        Register x = take(lanes, 2 + i);
        for (Set *set = warp->sets; set < warp->sets + MAX_SETS; set++) {
            uint32_t number = x.lanes[0] - set->token;
            if (number < (uint32_t)set->size && set->group < ended && is_same(x, token(set, number))) {
                x = set->sums[number];
                break;
            }
        }
        give(lanes, i, x);
    }
    for (Set *set = warp->sets; set < warp->sets + MAX_SETS; set++)
        if (set->group < ended) set->size = 0;
}
INTRINSIC(wgmma_wait_group) {
    if (thread_index() % WARP == 0) let_others_run();
    together(retire, given, result);
}

const char *end_wgmma(void) {
    const char *fault = NULL;
    for (int i = 0; i < WARPS; i++) {
        if (warps[i].history != warps[i - i % 4].history) fault = "a warpgroup's warps disagree about their wgmmas";
        else if (warps[i].product_count && !fault) fault = "a block ended with a wgmma in flight";
    }
    for (Warp *warp = warps; warp < warps + WARPS; warp++) {
        for (int i = 0; warp->issued && i < MAX_SETS; i++) warp->sets[i].size = 0;
        warp->history = warp->groups = warp->issued = warp->product_count = warp->fenced_count = 0;
    }
    return fault;
}
