"""The interposer that gives a call to a tuned kernel if its table says so, and any other call to the library.

Its code is the same for every table. A call is served only if nothing about it is unusual, so that what libraries do
with empty sizes, a zero alpha, overlapping operands and bad arguments stays theirs to do.
"""

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I8, I32, I64, VOID, Value
from tilewright.ir.update import CALL_BYTES, CALL_OFFSETS
from tilewright.runtime.buffers import HUGE_PAGE
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .binding import BINDING, binding_for, generate_binding, library_threads, refuse
from .counts import COUNTS_VARIABLE, Outcome
from .decoding import CALL, SHAPE, ZERO, count_groups, decode, generate_decoding, scalar_kind, sum_of_sizes
from .entries import ENTRY, begin_handler, forward
from .interfaces import ARRAYS, LEADING, ROUTINE_NAMES, SCALARS, SIZES, STRIDES
from .process import as_outer_call, generate_process, is_inner_call, process_of, this_thread
from .suitability import each_product, generate_suitability, is_suitable
from .table import ANY, ANY_UNALIASED, CHOOSE_TARGET, FILTER_BITS, KERNELS, LOST, ROW, TABLE, TABLE_HEADER
from .threads import generate_threads
from .words import WORD, Fields, address_of, atomically, call_at, function, hash_of, is_set, pointer, widened

_ALIASING_BYTES = 512
"""Rows that lie a multiple of this apart share a few cache sets, so a race at another distance says little of them."""
_HUGE_WORKSPACE = 128 << 10
_MADV_HUGEPAGE = 14


_ROW_COUNTERS = len(ROUTINE_NAMES) * len(Outcome)


def generate_server(target: CpuTarget) -> Module:
    module = Module(target)
    generate_process(module, COUNTS_VARIABLE, CHOOSE_TARGET)
    generate_binding(module)
    generate_decoding(module)
    generate_suitability(module)
    generate_threads(module)
    _generate_find_row(module)
    _generate_reserve(module)
    _generate_run(module)
    _generate_serve(module)

    fn, entry, arguments, caller = begin_handler(module)
    binding = binding_for(fn, entry, caller)

    def serve_or_pass() -> Value:
        outcome = fn.call("serve", I64, entry.address, binding.address, arguments)
        with fn.when(is_set(outcome)):
            with fn.when(binding["original"].equals(0)):
                refuse(fn, entry, ", and no kernel here takes these arguments")
            forward(fn, binding["original"], arguments)
        return outcome

    with fn.when(is_set(process_of(fn)["shared"])), fn.when(is_set((thread := this_thread(fn)).address)):
        with fn.when(is_inner_call(thread, arguments)):
            serve_or_pass()
            fn.ret()
        with as_outer_call(thread, arguments):
            outcome = serve_or_pass()
        _count(fn, entry["routine"] * len(Outcome) + outcome)
        fn.ret()
    serve_or_pass()
    fn.ret()
    return module


def _count(fn: Function, counter: Value) -> None:
    state = process_of(fn)
    with fn.when(counter * WORD < state["shared_bytes"]):
        atomically("add", pointer(state["shared"]) + counter, 1)


def _table(fn: Function) -> Value:
    return address_of(fn.value(fn.module.external(TABLE, I64)))


def _generate_serve(module: Module) -> None:
    """It gives the outcome. A call of several groups is served only if each of them can be."""
    fn = function(module, "serve", 3)
    entry, binding, arguments = ENTRY.at(fn.arguments[0]), BINDING.at(fn.arguments[1]), fn.arguments[2]
    has_library = is_set(binding["original"])
    with fn.when(has_library & entry["is_grouped"].equals(0)):
        sketch = hash_of([entry["code"], sum_of_sizes(fn, entry, arguments)]) >> 64 - FILTER_BITS
        with fn.when((TABLE_HEADER.at(_table(fn)).place("filter").to(I8) + sketch).load().equals(0)):
            fn.ret(Outcome.NO_KERNEL.value)
    groups = count_groups(fn, entry, arguments, binding["is_wide"])
    with fn.when(groups < 1):
        fn.ret(Outcome.UNUSUAL_ARGUMENTS.value)

    # The library is asked for its threads once, so that both passes find the same rows.
    call, found, threads = CALL.local(fn), fn.local(I64, 1), fn.local(I64, 1)
    threads.store(0)

    def find_row() -> Value:
        found.store(fn.call("find_row", I64, entry.address, binding.address, call.address, address_of(threads)))
        return found.load()

    first = [fn.index(0)]
    for group in fn.loop(0, groups, carry=first):
        with fn.when(~decode(fn, entry, arguments, binding["is_wide"], group, first[0], call)):
            fn.ret(Outcome.UNUSUAL_ARGUMENTS.value)
        with fn.when(~has_library & groups.equals(1)), fn.when(_has_empty_result(call)):
            fn.ret(Outcome.SERVED.value)
        with fn.when(find_row() < 0):
            fn.ret(0 - found.load())
        row = ROW.at(found.load())
        only_scales = scalar_kind(fn, entry, call, "alpha").equals(ZERO) & has_library
        with fn.when(only_scales | ~is_suitable(fn, entry, call, row)):
            fn.ret(Outcome.UNUSUAL_ARGUMENTS.value)
        with fn.when(fn.call("reserve", I64, row["workspace_bytes"]).equals(0)):
            fn.ret(Outcome.NO_KERNEL.value)
        first[0] = first[0] + call["batch"]

    first = [fn.index(0)]
    for group in fn.loop(0, groups, carry=first):
        with fn.when(groups > 1):
            decode(fn, entry, arguments, binding["is_wide"], group, first[0], call)
            find_row()
        fn.call("run", VOID, entry.address, binding.address, call.address, found.load())
        first[0] = first[0] + call["batch"]
    fn.ret(Outcome.SERVED.value)


def _has_empty_result(call: Fields) -> Value:
    """With k at 0 the result is not empty, since it is still scaled by beta."""
    is_empty = call["m"].equals(0) | call["n"].equals(0) | call["batch"].equals(0)
    for name in SIZES:
        is_empty = is_empty & (call[name] >= 0)
    return is_empty


def _generate_find_row(module: Module) -> None:
    """The address of the first row for this call under these conditions, or minus the reason for having none."""
    fn = function(module, "find_row", 4)
    entry, binding, call = ENTRY.at(fn.arguments[0]), BINDING.at(fn.arguments[1]), CALL.at(fn.arguments[2])
    threads, table = pointer(fn.arguments[3]), _table(fn)
    offset, reason = fn.local(I64, 1), fn.local(I64, 1)
    bucket = hash_of([call[name] for name in SHAPE]) >> TABLE_HEADER.at(table)["hash_shift"]
    offset.store((pointer(table + TABLE_HEADER.nbytes) + bucket).load())
    reason.store(Outcome.NO_KERNEL.value)
    with fn.forever() as chain:
        chain.leave_if(offset.load().equals(0))
        row = ROW.at(table + offset.load())
        has_shape = row["target"].equals(process_of(fn)["target"])
        for name in SHAPE:
            has_shape = has_shape & row[name].equals(call[name])
        with fn.when(has_shape):
            reason.store(Outcome.NOT_RACED.value)
            with fn.when(row["library"].equals(binding["library"])):
                with fn.when(threads.load().equals(0)):
                    threads.store(library_threads(fn, binding))
                with fn.when(_has_conditions(fn, entry, call, row, threads.load())):
                    fn.ret(row["kernel"].equals(LOST).select(-Outcome.LIBRARY_WON, row.address))
        offset.store(row["next"])
    fn.ret(0 - reason.load())


def _has_conditions(fn: Function, entry: Fields, call: Fields, row: Fields, threads: Value) -> Value:
    def allows(name: str, value: Value) -> Value:
        return row[name].equals(ANY) | row[name].equals(value)

    matches = allows("threads", threads) & allows("beta", scalar_kind(fn, entry, call, "beta"))
    for number, name in enumerate(LEADING):
        is_dense = call[name].equals((row.place("columns") + number).load())
        is_unaliased = is_dense | is_set(call[name] * entry["number_bytes"] & _ALIASING_BYTES - 1)
        matches = matches & (allows(name, call[name]) | row[name].equals(ANY_UNALIASED) & is_unaliased)
    return matches


def _generate_reserve(module: Module) -> None:
    """Make this thread's workspace large enough, and say whether that worked. It lasts until the thread ends."""
    fn = function(module, "reserve", 1)
    nbytes, thread = fn.arguments[0], this_thread(fn)
    with fn.when(thread.address.equals(0)):
        fn.ret(0)
    with fn.when(nbytes > thread["workspace_bytes"]):
        is_huge = nbytes >= _HUGE_WORKSPACE  # As when the kernel was tuned.
        alignment = is_huge.select(fn.index(HUGE_PAGE), CACHE_LINE)
        rounded = nbytes + alignment - 1 & 0 - alignment
        with fn.when((memory := fn.call("aligned_alloc", I64, alignment, rounded)).equals(0)):
            fn.ret(0)
        with fn.when(is_huge):
            fn.call("madvise", I32, memory, rounded, _MADV_HUGEPAGE)
        fn.call("free", VOID, thread["workspace"])
        thread["workspace"], thread["workspace_bytes"] = memory, rounded
    fn.ret(1)


def _generate_run(module: Module) -> None:
    fn = function(module, "run", 4, VOID)
    entry, call, row = ENTRY.at(fn.arguments[0]), CALL.at(fn.arguments[2]), ROW.at(fn.arguments[3])
    thread, record = this_thread(fn), fn.local(I64, CALL_BYTES // WORD)
    thread["binding"] = fn.arguments[1]
    for field, names in (("leading", LEADING), ("batch_strides", STRIDES)):
        for number, name in enumerate(names):
            (record + CALL_OFFSETS[field] // WORD + number).store(call[name])
    for name in SCALARS:
        scalar = record + CALL_OFFSETS[name] // WORD
        scalar.store(0)
        (scalar + 1).store(0)
        with fn.when(is_set(call[name])):
            fn.call("memcpy", I64, address_of(scalar), call[name], entry["part_bytes"] * entry[f"{name}_parts"])

    kernel = (pointer(address_of(fn.value(module.external(KERNELS, I64)))) + row["kernel"]).load()
    operands, has_b = fn.local(I64, 5), widened((row.place("rows") + ARRAYS.index("b")).load() > 0)
    for a, b, c in each_product(fn, call):
        operands.store(a)
        (operands + 1).store(b)
        for place, word in enumerate((address_of(record), c, thread["workspace"]), 1):
            (operands + has_b + place).store(word)
        call_at(fn, kernel, VOID, address_of(operands))
    _count(fn, row["number"] + _ROW_COUNTERS)
    fn.ret()
