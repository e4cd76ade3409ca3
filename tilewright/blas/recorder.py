"""The interposer that times every call and adds it to a ledger: a hash table in a file that all processes share."""

import time

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I32, I64, VOID, Value
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .binding import BINDING, PATH_BYTES, binding_for, generate_binding, library_threads, refuse
from .decoding import CALL, SHAPE, ZERO, count_groups, decode, generate_decoding, scalar_kind
from .entries import ENTRY, begin_handler, forward
from .interfaces import ARRAYS, LEADING, STRIDES
from .process import as_outer_call, generate_process, is_inner_call, process_of, this_thread
from .words import WORD, Fields, Layout, address_of, atomically, function, hash_of, is_set, replace_if, widened

LEDGER_VARIABLE = "TILEWRIGHT_BLAS_LEDGER"

MAX_LIBRARIES = 63
SLOT_BITS = 17
_MOST_PROBES = 64

_KEY = ("entry", "library", "threads", "is_alpha_zero", "beta", *SHAPE, *LEADING, *STRIDES)

HEADER = Layout("busy_nanoseconds", "busy_until", "unlisted_calls", "unlisted_nanoseconds")
LIBRARY = Layout("fingerprint", path=PATH_BYTES // WORD)
SLOT = Layout("hash", "is_written", *_KEY, "calls", "nanoseconds", low_address_bits=len(ARRAYS))
"""Calls with the same hash are taken to be the same, since it has 63 bits."""

LIBRARIES_OFFSET = HEADER.nbytes
SLOTS_OFFSET = LIBRARIES_OFFSET + MAX_LIBRARIES * LIBRARY.nbytes
LEDGER_BYTES = SLOTS_OFFSET + (SLOT.nbytes << SLOT_BITS)


def generate_recorder(target: CpuTarget) -> Module:
    module = Module(target)
    generate_process(module, LEDGER_VARIABLE)
    generate_binding(module)
    generate_decoding(module)
    _generate_note(module)

    fn, entry, arguments, caller = begin_handler(module)
    binding, thread, state = binding_for(fn, entry, caller), this_thread(fn), process_of(fn)
    with fn.when(binding["original"].equals(0)):
        refuse(fn, entry, "")
    is_counted = [state["shared_bytes"].equals(LEDGER_BYTES) & is_set(thread.address)]
    with fn.when(is_counted[0], is_counted):
        is_counted[0] = ~is_inner_call(thread, arguments)
    with fn.when(~is_counted[0]):
        forward(fn, binding["original"], arguments)
        fn.ret()

    with as_outer_call(thread, arguments):
        start = _nanoseconds(fn)
        forward(fn, binding["original"], arguments)
        end = _nanoseconds(fn)
    _add_busy_time(fn, HEADER.at(state["shared"]), start, end)
    groups, call, first = count_groups(fn, entry, arguments, binding["is_wide"]), CALL.local(fn), [fn.index(0)]
    for group in fn.loop(0, groups, carry=first):
        is_decoded = decode(fn, entry, arguments, binding["is_wide"], group, first[0], call)
        with fn.when(~is_decoded | (call["batch"] < 0)):
            fn.ret()
        fn.call("note", VOID, entry.address, binding.address, call.address, (end - start).binary(groups, "udiv"))
        first[0] = first[0] + call["batch"]
    fn.ret()
    return module


def _nanoseconds(fn: Function) -> Value:
    moment = fn.local(I64, 2)
    fn.call("clock_gettime", I32, time.CLOCK_MONOTONIC, moment)
    return moment.load() * 10**9 + (moment + 1).load()


def _add_busy_time(fn: Function, header: Fields, start: Value, end: Value) -> None:
    """Count the part of a call that comes after every call that ended before it, so that no moment counts twice."""
    covered = atomically("max", header.place("busy_until"), end)
    with fn.when(end > covered):
        atomically("add", header.place("busy_nanoseconds"), end - (start > covered).select(start, covered))


def _generate_note(module: Module) -> None:
    fn = function(module, "note", 4, VOID)
    entry, binding, call = ENTRY.at(fn.arguments[0]), BINDING.at(fn.arguments[1]), CALL.at(fn.arguments[2])
    nanoseconds, ledger = fn.arguments[3], process_of(fn)["shared"]
    key = {
        "entry": entry["number"],
        "library": binding["library"],
        "threads": library_threads(fn, binding),
        "is_alpha_zero": widened(scalar_kind(fn, entry, call, "alpha").equals(ZERO)),
        "beta": scalar_kind(fn, entry, call, "beta"),
        **{name: call[name] for name in (*SHAPE, *LEADING, *STRIDES)},
    }
    hashed = hash_of(list(key.values())) | 1
    for probe in fn.loop(0, _MOST_PROBES):
        slot = SLOT.at(ledger + SLOTS_OFFSET, (hashed >> 64 - SLOT_BITS) + probe & (1 << SLOT_BITS) - 1)
        owner = replace_if(slot.place("hash"), fn.index(0), hashed)
        with fn.when(owner.equals(0)):
            for name, value in key.items():
                slot[name] = value
            _note_library(fn, ledger, binding)
            atomically("or", slot.place("is_written"), 1)
        with fn.when(owner.equals(0) | owner.equals(hashed)):
            atomically("add", slot.place("calls"), 1)
            atomically("add", slot.place("nanoseconds"), nanoseconds)
            for number, name in enumerate(ARRAYS):
                atomically("or", slot.place("low_address_bits") + number, call[name] & CACHE_LINE - 1)
            fn.ret()
    atomically("add", HEADER.at(ledger).place("unlisted_calls"), 1)
    atomically("add", HEADER.at(ledger).place("unlisted_nanoseconds"), nanoseconds)
    fn.ret()


def _note_library(fn: Function, ledger: Value, binding: Fields) -> None:
    is_noted = [binding["path"].equals(0)]
    for number in fn.loop(0, MAX_LIBRARIES, carry=is_noted):
        with fn.when(~is_noted[0], is_noted):
            library = LIBRARY.at(ledger + LIBRARIES_OFFSET, number)
            owner = replace_if(library.place("fingerprint"), fn.index(0), binding["library"])
            with fn.when(owner.equals(0)):
                fn.call("strncpy", I64, address_of(library.place("path")), binding["path"], PATH_BYTES - 1)
            is_noted[0] = owner.equals(0) | owner.equals(binding["library"])
