"""The thread pool, as LLVM IR over pthreads, so that it runs wherever a kernel does.

    void tilewright_parallel(void (*task)(void *, int64_t), void *context, int64_t count)

runs `task(context, i)` for each `i` below `count`, and returns when all have. Task `i` is offered to worker
`i`, whose cache still holds its data from the last call. The caller runs task 0, then takes back any task
that no worker has begun. So a late worker, or one that could not be created, costs time but never blocks.

One caller at a time holds the pool; the others run all their tasks themselves. The pool is held, and its
workers are owned, under a process id. A forked child therefore sees both as someone else's and starts anew.
"""

from enum import IntEnum

from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Function, Module
from .values import I32, I64, PTR, VOID, Index, Pointer, Value, negated

PARALLEL = "tilewright_parallel"

SPINS = 1 << 13
"""How often a thread polls before it gives up its core: about 0.1 to 0.4 ms."""

_ORDER = "seq_cst"
_POOL = "tilewright_pool"
_CORES = 512
"""The bits in a slot's set of cores. On a machine with more, workers are not steered."""


class _State(IntEnum):
    IDLE = 0
    OFFERED = 1
    RUNNING = 2


class _Slot:
    """The words through which one worker is reached. Slot 0 has no worker, and describes the pool."""

    WORDS = 32

    def __init__(self, start: Pointer) -> None:
        self.start = start
        self.state, self.task, self.context, self.index, self.asleep, self.thread = (start + i for i in range(6))
        self.is_steered, self.cores = start + 6, start + 24
        self.holder, self.owner, self.size = (start + i for i in range(3))
        # No supported C library has a mutex or a condition variable of more than 64 bytes.
        self.mutex, self.wake = start + 8, start + 16


def call_on_threads(caller: Function, task: Function, threads: Index) -> None:
    """Run `task` once on each thread, with the caller's first argument as its context."""
    is_shared = threads > 1
    if is_shared is not True:
        with caller.when(negated(is_shared)):
            caller.call(task.raw.name, VOID, caller.arguments[0], 0)
    if is_shared is not False:
        with caller.when(is_shared):
            caller.call(PARALLEL, VOID, caller.address_of(task), caller.arguments[0], threads)


def generate_pool(target: CpuTarget) -> Module:
    module = Module(target)
    slots = module.variable(_POOL, I64, MAX_THREADS * _Slot.WORDS, 2 * CACHE_LINE)
    worker = _worker(module)
    fn = module.function(PARALLEL, [PTR, PTR, I64], exported=True, baseline=True)
    task, context, count = fn.arguments
    polls = fn.local(I64, 1)

    def slot(index: Index) -> _Slot:
        return _Slot(Pointer(fn.value(slots), I64) + index * _Slot.WORDS)

    pool = slot(0)
    process = fn.call("getpid", I32).convert("sext", I64)
    holder = _load(pool.holder)
    with fn.when(holder.equals(process) | ~_replace(pool.holder, holder, process)):
        for index in fn.loop(0, count):
            fn.call_address(task, VOID, context, index)
        fn.ret()

    with fn.when(~pool.owner.load().equals(process)):
        pool.owner.store(process)
        pool.size.store(1)
    for index in fn.loop(pool.size.load(), count):
        _start(fn, worker, slot(index), index)
        pool.size.store(index + 1)

    for index in fn.loop(1, count):
        _offer(fn, slot(index), task, context)
    fn.call_address(task, VOID, context, 0)
    for index in fn.loop(1, count):
        with fn.when(_replace(slot(index).state, _State.OFFERED, _State.IDLE)):
            fn.call_address(task, VOID, context, index)
    polls.store(0)
    for index in fn.loop(1, count):
        with fn.forever() as waiting:
            waiting.leave_if(_load(slot(index).state).equals(_State.IDLE))
            with fn.when(_has_spun_enough(fn, polls)):
                fn.call("sched_yield", I32)
    _store(pool.holder, 0)
    fn.ret()
    return module


def _worker(module: Module) -> Function:
    fn = module.function("tilewright_worker", [PTR], PTR, baseline=True)
    slot, polls = _Slot(Pointer(fn.arguments[0], I64)), fn.local(I64, 1)
    with fn.forever():
        polls.store(0)
        with fn.forever() as waiting:
            waiting.leave_if(_load(slot.state).equals(_State.OFFERED))
            with fn.when(_has_spun_enough(fn, polls)):
                _sleep(fn, slot)
                polls.store(0)
        with fn.when(_replace(slot.state, _State.OFFERED, _State.RUNNING)):
            fn.call_address(slot.task.to(PTR).load(), VOID, slot.context.to(PTR).load(), slot.index.load())
            _store(slot.state, _State.IDLE)
    fn.builder.unreachable()
    return fn


def _start(fn: Function, worker: Function, slot: _Slot, index: Index) -> None:
    null = fn.value(PTR(None))
    slot.index.store(index)
    slot.state.store(_State.IDLE.value)
    slot.asleep.store(0)
    slot.is_steered.store(0)
    fn.call("pthread_mutex_init", I32, slot.mutex, null)
    fn.call("pthread_cond_init", I32, slot.wake, null)
    fn.call("pthread_create", I32, slot.thread, null, fn.address_of(worker), slot.start)


def _offer(fn: Function, slot: _Slot, task: Value, context: Value) -> None:
    slot.task.to(PTR).store(task)
    slot.context.to(PTR).store(context)
    _store(slot.state, _State.OFFERED)
    with fn.when(_load(slot.asleep).equals(1)):
        fn.call("pthread_mutex_lock", I32, slot.mutex)
        if _can_steer(fn):
            with fn.when(slot.asleep.load().equals(1) & slot.is_steered.load().equals(0)):
                _steer_away(fn, slot)
        fn.call("pthread_mutex_unlock", I32, slot.mutex)
        fn.call("pthread_cond_signal", I32, slot.wake)


def _can_steer(fn: Function) -> bool:
    return "linux" in fn.module.target.triple


def _steer_away(fn: Function, slot: _Slot) -> None:
    """Keep a sleeping worker off the caller's core until it wakes. It then takes back the cores that it had.

    In a virtual machine, Linux often takes an idle core for a busy one, and wakes the worker beside the caller. The two
    would then share one core for ten milliseconds or more.
    """
    thread, core = slot.thread.load(), fn.call("sched_getcpu", I32).convert("zext", I64)
    failure = fn.call("pthread_getaffinity_np", I32, thread, _CORES // 8, slot.cores)
    with fn.when(failure.equals(0) & (core < _CORES)):
        word = slot.cores + core // 64
        allowed = word.load()
        word.store(allowed & ~(fn.index(1) << core % 64))
        slot.is_steered.store(1)
        fn.call("pthread_setaffinity_np", I32, thread, _CORES // 8, slot.cores)  # It fails if no other core is left.
        word.store(allowed)


def _sleep(fn: Function, slot: _Slot) -> None:
    """The worker writes `asleep` and then reads `state`; `_offer` does the reverse. One sees the other."""
    fn.call("pthread_mutex_lock", I32, slot.mutex)
    _store(slot.asleep, 1)
    with fn.when(~_load(slot.state).equals(_State.OFFERED)):
        fn.call("pthread_cond_wait", I32, slot.wake, slot.mutex)
    if _can_steer(fn):
        with fn.when(slot.is_steered.load().equals(1)):
            fn.call("pthread_setaffinity_np", I32, slot.thread.load(), _CORES // 8, slot.cores)
            slot.is_steered.store(0)
    _store(slot.asleep, 0)
    fn.call("pthread_mutex_unlock", I32, slot.mutex)


def _has_spun_enough(fn: Function, polls: Pointer) -> Value:
    if hint := fn.module.target.architecture.spin_hint:
        fn.call(hint[0], VOID, *(fn.value(I32(argument)) for argument in hint[1]))
    polls.store(polls.load() + 1)
    return polls.load() > SPINS


def _word(word: Pointer, value: Index) -> object:
    return value.raw if isinstance(value, Value) else word.element(int(value))


def _load(word: Pointer) -> Value:
    builder = word.base.builder
    return Value(builder, builder.load_atomic(word.address.raw, _ORDER, 8, typ=I64))


def _store(word: Pointer, value: int) -> None:
    word.base.builder.atomic_rmw("xchg", word.address.raw, _word(word, value), _ORDER)


def _replace(word: Pointer, expected: Index, new: Index) -> Value:
    """Compare and swap. It gives whether the swap happened."""
    builder = word.base.builder
    outcome = builder.cmpxchg(word.address.raw, _word(word, expected), _word(word, new), _ORDER)
    return Value(builder, builder.extract_value(outcome, 1))
