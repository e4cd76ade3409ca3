/* Hopper's mbarriers (9.7.13.15), and the tensor loads that complete on them (9.7.9.25.5.2).
 *
 * A load spoils its destination at once, and lands only when a thread waits for its phase. Each thread's knowledge of
 * an mbarrier is kept, so that relying on another thread's init, fence or wait is a fault whichever ran first. Only a
 * block barrier passes that knowledge on.
 */
#include "gpu_runtime.h"

enum { CELL = 16, RANKS = 5, MAX_BARRIERS = 256, MAX_LOADS = 1024, COUNT_LIMIT = 1 << 20 };
enum { MAP_MARK = 0x50414D54, BARRIER_MARK = 0x5241424D };

/* As encode_map packs it. Unused dimensions have a size and a box of 1. */
typedef struct {
    const char *address;
    int64_t sizes[RANKS], strides[RANKS];
    int32_t box[RANKS], rank, swizzle, mark;
} TensorMap;

typedef struct { char is_made, is_fenced; int phases; } Knowledge;
typedef struct {
    int phase, expected, pending, expected_bytes; /* 9.7.13.15.2 */
    int loading_bytes, phases_seen, changes;
    Knowledge known[MAX_THREADS];
} Barrier;
typedef struct { uint32_t mark, number; } Handle; /* The eight bytes in shared memory. */
typedef struct { const TensorMap *map; int32_t corner[RANKS]; uint32_t to; Barrier *barrier; } Load;
typedef struct { Barrier *barrier; int phase; } Origin;

static Barrier barriers[MAX_BARRIERS];
static Load loads[MAX_LOADS];
static Origin origins[WINDOW / CELL]; /* Of the last load into each cell. */
static int barrier_count, load_count;

static Handle *handle_at(uint32_t address) {
    require(address % 8 == 0, "misaligned mbarrier"); /* 9.7.13.15.1 */
    return (Handle *)in_shared(address, 8);
}

static Barrier *barrier_at(uint32_t address) {
    Handle *handle = handle_at(address);
    require(handle->mark == BARRIER_MARK && handle->number < (uint32_t)barrier_count,
            "an mbarrier is not initialised, or was overwritten");
    Barrier *barrier = barriers + handle->number;
    require(barrier->known[thread_index()].is_made, "no block barrier between mbarrier.init and another thread's use");
    return barrier;
}

/* 9.7.13.15.9 */
INTRINSIC(mbarrier_init) {
    Handle *handle = handle_at(given[0]);
    int count = given[1];
    require(handle->mark != BARRIER_MARK, "an mbarrier is initialised twice");
    require(count > 0 && count < COUNT_LIMIT, "an mbarrier's count is out of range");
    require(barrier_count < MAX_BARRIERS, "too many mbarriers");
    barriers[barrier_count] = (Barrier){.expected = count, .pending = count};
    barriers[barrier_count].known[thread_index()].is_made = 1;
    *handle = (Handle){BARRIER_MARK, barrier_count++};
}

/* 9.7.9.25.2: loads run in the async proxy. Read strictly, they see an init only through this fence. */
INTRINSIC(fence_proxy_async) {
    for (int i = 0; i < barrier_count; i++) {
        Knowledge *known = barriers[i].known + thread_index();
        known->is_fenced = known->is_made;
    }
}

void share_mbarriers(int threads) {
    for (Barrier *barrier = barriers; barrier < barriers + barrier_count; barrier++) {
        Knowledge all = {.is_made = 1, .phases = barrier->phases_seen};
        for (int i = 0; i < threads; i++) all.is_fenced |= barrier->known[i].is_fenced;
        for (int i = 0; i < threads; i++) barrier->known[i] = all;
    }
}

/* 9.7.13.15.6: a phase completes when neither arrivals nor bytes are outstanding. */
static void update(Barrier *barrier) {
    barrier->changes++;
    if (barrier->pending) return;
    require(barrier->loading_bytes <= barrier->expected_bytes, "an mbarrier expects fewer bytes than are loaded");
    if (!barrier->expected_bytes) barrier->phase++, barrier->pending = barrier->expected;
}

/* 9.7.13.15.13: the bytes are expected before the arrival counts. */
static void arrive(Barrier *barrier, uint32_t bytes) {
    require(barrier->phases_seen == barrier->phase, /* 9.7.13.15.4 */
            "an arrival at an mbarrier whose last phase nobody waited for");
    require(barrier->pending, "more arrivals than an mbarrier's phase takes");
    require((int64_t)barrier->expected_bytes + bytes < COUNT_LIMIT, "an mbarrier's tx-count is out of range");
    barrier->expected_bytes += bytes, barrier->pending--;
    update(barrier);
}
INTRINSIC(mbarrier_arrive) { arrive(barrier_at(given[0]), 0); }
INTRINSIC(mbarrier_arrive_expect_tx) { arrive(barrier_at(given[0]), given[1]); }

static int row_bytes(const TensorMap *map) { return map->box[0] * map->strides[0]; }
static int64_t row_count(const TensorMap *map) { return 1ll * map->box[1] * map->box[2] * map->box[3] * map->box[4]; }

INTRINSIC(cp_async_bulk_tensor) {
    int rank = given[0];
    Load load = {.to = given[1], .map = (const TensorMap *)given[2], .barrier = barrier_at(given[3 + rank])};
    const TensorMap *map = load.map;
    for (int i = 0; i < rank; i++) load.corner[i] = given[3 + i];
    require(given[2] % 64 == 0 && map->mark == MAP_MARK, "not a tensor map");
    require(map->rank == rank, "a tensor load's rank is not its map's");
    require(load.barrier->known[thread_index()].is_fenced, "no proxy fence between mbarrier.init and a tensor load");
    require(load.corner[0] * map->strides[0] % 16 == 0, "misaligned box in global memory"); /* 5.5.3.1 */
    /* 5.5.7: a pattern repeats after eight rows. The manual does not say how narrower rows are laid out in one. */
    require(load.to % (map->swizzle ? 8 * map->swizzle : 128) == 0, "misaligned destination of a tensor load");
    require(!map->swizzle || row_bytes(map) == map->swizzle, "a box narrower than its swizzle is not emulated");
    require(load_count < MAX_LOADS, "too many tensor loads are never waited for");

    int64_t bytes = row_count(map) * row_bytes(map);
    memset(in_shared(load.to, bytes < WINDOW ? bytes : WINDOW), 0xFF, bytes);
    for (Origin *cell = origins + load.to / CELL; cell < origins + (load.to + bytes) / CELL; cell++) {
        require(!cell->barrier || cell->barrier->phase > cell->phase, "two tensor loads write one place at once");
        *cell = (Origin){load.barrier, load.barrier->phase};
    }
    loads[load_count++] = load, load.barrier->loading_bytes += bytes;
    update(load.barrier);
}

/* 5.5.3: the box is packed with its first dimension innermost, and what lies outside the tensor is zero. */
static void land(const Load *load) {
    const TensorMap *map = load->map;
    int width = row_bytes(map);
    for (int row = 0; row < row_count(map); row++) {
        int64_t offset = 0, length = map->sizes[0] * map->strides[0];
        for (int i = 1, rest = row; i < RANKS; rest /= map->box[i++]) {
            int64_t at = (int64_t)load->corner[i] + rest % map->box[i];
            if (at < 0 || at >= map->sizes[i]) length = 0;
            else offset += at * map->strides[i];
        }
        for (int column = 0; column < width; column += CELL) {
            char *to = window + swizzled(load->to + row * width + column, map->swizzle);
            int64_t at = load->corner[0] * map->strides[0] + column;
            memset(to, 0, CELL);
            if (at >= 0 && at < length) memcpy(to, map->address + offset + at, length - at < CELL ? length - at : CELL);
        }
    }
}

/* 9.7.13.15.5.2: a load completes its whole box's bytes, the zeros included. */
static void complete_loads(Barrier *barrier) {
    int left = 0;
    for (Load *load = loads; load < loads + load_count; load++) {
        if (load->barrier == barrier) land(load);
        else loads[left++] = *load;
    }
    load_count = left, barrier->expected_bytes = barrier->loading_bytes = 0;
    update(barrier);
}

/* 9.7.13.15.16: false for the current phase's parity, and true for the other. A wait that sleeps still ends in false,
 * as one that times out does, so the kernel has to ask again. */
INTRINSIC(mbarrier_try_wait_parity) {
    Barrier *barrier = barrier_at(given[0]);
    int parity = given[1];
    require(parity == 0 || parity == 1, "a parity is neither 0 nor 1");
    if (parity == barrier->phase % 2 && !barrier->pending && barrier->loading_bytes == barrier->expected_bytes)
        complete_loads(barrier);
    *(char *)result = parity != barrier->phase % 2;
    if (*(char *)result) barrier->known[thread_index()].phases = barrier->phases_seen = barrier->phase;
    else if (barrier->pending) await_change(&barrier->changes, "deadlock: an mbarrier's arrivals never come");
    else await_change(&barrier->changes, "deadlock: an mbarrier expects more bytes than are loaded");
}

/* 9.7.13.15.16: a load is visible only to the threads that waited for its phase. The first lane asks for its warp. */
void require_arrived(uint32_t address) {
    Origin origin = origins[address / CELL];
    if (!origin.barrier) return;
    const Knowledge *known = origin.barrier->known + thread_index();
    int lanes = 0;
    for (int lane = 0; lane < WARP; lane++) lanes += known[lane].phases > origin.phase;
    require(lanes == WARP, "wgmma reads a tensor load that its warp has not waited for");
}

const char *end_tma(void) {
    const char *fault = load_count ? "a block ended with a tensor load in flight" : NULL;
    if (barrier_count) memset(origins, 0, sizeof origins);
    barrier_count = load_count = 0;
    return fault;
}
