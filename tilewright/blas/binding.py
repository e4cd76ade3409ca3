"""Finding the function that a caller would have reached without us, and what must be known of its library.

The search follows the loader's: first the libraries that everyone sees, then those that the caller's own object needs.
Python loads each extension with its BLAS out of everyone else's sight, so two callers of one name may mean two
libraries. Where the caller's object has none, as after a tail call, any loaded object's will do.
"""

import os

import numpy as np

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I32, I64, VOID, Value

from .entries import ENTRY
from .interfaces import ENTRIES
from .words import (
    WORD,
    Fields,
    Layout,
    acquire,
    address_of,
    call_at,
    constant,
    function,
    hash_of,
    is_set,
    pointer,
    replace_if,
    text,
    variable,
    widened,
)

PREFER = "tilewright_blas_prefer"
"""`void prefer(handle)` puts one library before all others, for a race. It also marks an interposer as one of ours."""

FINGERPRINT_BYTES = 1024
"""A library is known by a hash of its first bytes, which hold the sizes of its segments and its build's id."""

PATH_BYTES = 4096

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_in_parallel")

BINDING = Layout(
    *("next", "callers_start", "callers_end", "original", "is_wide", "library", "path"),
    *("get_threads", "fixed_threads", "gotoblas_pthread", *_OPENMP),
)
"""For one entry point and a range of return addresses. `library` is the fingerprint. All that is unknown is 0."""

_THREAD_QUERIES = (
    *(f"{prefix}openblas_get_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")),
    *("MKL_Get_Max_Threads", "flexiblas_get_num_threads", "bli_thread_get_num_threads"),
)
_DL_INFO = Layout("file", "base", "symbol", "address")
_NTH_NAME = Layout("remaining", name=PATH_BYTES // WORD)
_RTLD_NEXT = -1
_PAGE_MASK = 4095


def generate_binding(module: Module) -> None:
    fn = function(module, PREFER, 1, VOID, exported=True)
    pointer(variable(fn, "preferred", 1)).store(fn.arguments[0])
    fn.ret()
    _generate_look_in(module)
    _generate_search(module)
    _generate_bind(module)


def binding_for(fn: Function, entry: Fields, caller: Value) -> Fields:
    """Each entry point has a list of bindings, which only grows. Only a new caller takes the slow way."""
    head = pointer(variable(fn, "bindings", len(ENTRIES))) + entry["number"]
    found = fn.local(I64, 1)
    found.store(acquire(head))
    with fn.forever() as walk:
        with fn.when(found.load().equals(0)):
            found.store(fn.call("bind", I64, entry.address, caller, address_of(head)))
        binding = BINDING.at(found.load())
        walk.leave_if((binding["callers_start"] <= caller) & (caller <= binding["callers_end"]))
        found.store(binding["next"])
    return BINDING.at(found.load())


def library_threads(fn: Function, binding: Fields) -> Value:
    """How many threads the library would use for a call from this thread, now."""
    threads = [binding["fixed_threads"]]
    with fn.when(is_set(binding["get_threads"]), threads):
        threads[0] = widened(call_at(fn, binding["get_threads"], I32))
    with fn.when((threads[0] > 1) & is_set(binding["omp_in_parallel"]), threads):
        threads[0] = is_set(call_at(fn, binding["omp_in_parallel"], I32)).select(1, threads[0])
    return (threads[0] > 1).select(threads[0], 1)


def refuse(fn: Function, entry: Fields, problem: str) -> None:
    """End the program over a call that nobody can take, since going on would give it a wrong result."""
    remedy = "; load a BLAS after this library, as by linking with -Wl,--no-as-needed -lblas\n"
    symbol = address_of(entry.place("symbol"))
    for piece in (text(fn, "tilewright: no other BLAS in this program defines "), symbol, text(fn, problem + remedy)):
        fn.call("write", I64, 2, piece, fn.call("strlen", I64, piece))
    fn.call("exit", VOID, 2)


def _open_loaded(fn: Function, name: Value) -> Value:
    """A handle for an object that is loaded already, or 0. While the handle is open, the object stays."""
    return fn.call("dlopen", I64, name, os.RTLD_LAZY | os.RTLD_NOLOAD)


def _generate_look_in(module: Module) -> None:
    """A symbol of an object or of those that it needs. An interposer's would lead back here, so it does not count."""
    fn = function(module, "look_in", 2)
    name, symbol = fn.arguments
    handle = _open_loaded(fn, name)
    with fn.when(handle.equals(0)):
        fn.ret(0)
    is_ours = is_set(fn.call("dlsym", I64, handle, text(fn, PREFER)))
    found = is_ours.select(0, fn.call("dlsym", I64, handle, symbol))
    fn.call("dlclose", I32, handle)
    fn.ret(found)


def _generate_search(module: Module) -> None:
    """A symbol of any loaded object. The loader is locked while it lists them, so each name is fetched on its own."""
    visit = function(module, "copy_nth_name", 3, I32)
    wanted = _NTH_NAME.at(visit.arguments[2])
    wanted["remaining"] = wanted["remaining"] - 1
    with visit.when(wanted["remaining"] >= 0):
        visit.ret(0)
    object_name = (pointer(visit.arguments[0]) + 1).load()
    visit.call("strncpy", I64, address_of(wanted.place("name")), object_name, PATH_BYTES)
    visit.ret(1)

    fn = function(module, "search", 1)
    wanted, count = _NTH_NAME.local(fn), fn.local(I64, 1)
    count.store(1)  # The program itself comes first, and it sees us.
    with fn.forever() as objects:
        wanted["remaining"] = count.load()
        objects.leave_if(fn.call("dl_iterate_phdr", I32, fn.address_of(visit), wanted.address).equals(0))
        found = fn.call("look_in", I64, address_of(wanted.place("name")), fn.arguments[0])
        with fn.when(is_set(found)):
            fn.ret(found)
        count.store(count.load() + 1)
    fn.ret(0)


def _generate_bind(module: Module) -> None:
    fn = function(module, "bind", 3)
    entry, caller, head = ENTRY.at(fn.arguments[0]), fn.arguments[1], pointer(fn.arguments[2])
    symbol, place = address_of(entry.place("symbol")), _DL_INFO.local(fn)
    binding = BINDING.at(fn.call("calloc", I64, 1, BINDING.nbytes))
    with fn.when(binding.address.equals(0)):
        fn.call("abort", VOID)
    fn.call("start", VOID)  # Another library's constructor may call BLAS before ours has run.

    preferred = pointer(variable(fn, "preferred", 1)).load()
    following = fn.call("dlsym", I64, is_set(preferred).select(preferred, _RTLD_NEXT), symbol)
    with fn.when(is_set(fn.call("dladdr", I32, following, place.address))):
        binding["original"] = is_set(fn.call("look_in", I64, place["file"], symbol)).select(following, 0)
    binding["callers_end"] = 2**63 - 1
    with fn.when(binding["original"].equals(0)):
        binding["callers_start"], binding["callers_end"] = caller & ~_PAGE_MASK, caller | _PAGE_MASK
        with fn.when(is_set(fn.call("dladdr", I32, caller, place.address))):
            binding["callers_start"] = place["base"]
            binding["original"] = fn.call("look_in", I64, place["file"], symbol)
        with fn.when(binding["original"].equals(0)):
            binding["original"] = fn.call("search", I64, symbol)
        with fn.when(binding["original"].equals(0)):
            binding["original"] = following  # Another library of ours is the last resort.

    binding["is_wide"] = entry["is_wide"]
    with fn.when(is_set(fn.call("dladdr", I32, binding["original"], place.address))):
        binding["library"] = _fingerprint(fn, place["base"])
        binding["path"] = fn.call("realpath", I64, place["file"], fn.call("malloc", I64, PATH_BYTES))
        with fn.when(is_set(handle := _open_loaded(fn, place["file"]))):
            _probe_integers(fn, entry, binding, handle)
            _find_threading(fn, binding, handle)
    fn.call("dlerror", I64)  # Our failed look-ups are not the program's to find.

    with fn.forever() as adding:
        binding["next"] = acquire(head)
        adding.leave_if(replace_if(head, binding["next"], binding.address).equals(binding["next"]))
    fn.ret(binding.address)


def _fingerprint(fn: Function, base: Value) -> Value:
    """It is positive, and `races.fingerprint_of` computes it from the file."""
    mixed = [fn.index(0)]
    for index in fn.loop(0, FINGERPRINT_BYTES // WORD, carry=mixed):
        mixed[0] = hash_of([mixed[0] ^ mixed[0] >> 29 ^ (pointer(base) + index).load()])
    return mixed[0] >> 1 | 1


def _probe_integers(fn: Function, entry: Fields, binding: Fields, handle: Value) -> None:
    """Some libraries take 64-bit integers under the plain names, and `isamax` tells them apart.

    The length that it gets is 2 in its low half and negative as a whole, so only a 32-bit library finds a maximum.
    """
    isamax = fn.call("dlsym", I64, handle, address_of(entry.place("isamax")))
    with fn.when(is_set(isamax) & binding["is_wide"].equals(0)):
        length_and_step = np.array([2 - 2**32, 1], np.int64)
        integers = constant(fn, "probe.integers", length_and_step.tobytes())
        vector = constant(fn, "probe.vector", np.array([1, 2], np.float32).tobytes())
        is_cblas = is_set(entry["is_cblas"])
        length = is_cblas.select(int(length_and_step[0]), integers)
        step = is_cblas.select(1, integers + WORD)
        binding["is_wide"] = widened(call_at(fn, isamax, I32, length, vector, step).equals(0))


def _find_threading(fn: Function, binding: Fields, handle: Value) -> None:
    for name in _THREAD_QUERIES:
        with fn.when(binding["get_threads"].equals(0)):
            binding["get_threads"] = fn.call("dlsym", I64, handle, text(fn, name))
    binding["gotoblas_pthread"] = fn.call("dlsym", I64, handle, text(fn, "gotoblas_pthread"))
    is_mkl = is_set(fn.call("dlsym", I64, handle, text(fn, "MKL_Get_Max_Threads")))
    for name in _OPENMP:
        binding[name] = fn.call("dlsym", I64, handle, text(fn, name))
        with fn.when(is_mkl & binding[name].equals(0)):  # Its single dynamic library loads OpenMP for itself.
            binding[name] = fn.call("look_in", I64, text(fn, "libiomp5.so"), text(fn, name))
    # BLIS's plain BLAS library has threads and no way to ask for their number. It reads these, the last by preference.
    with fn.when(is_set(binding["GOMP_parallel"])):
        for name in ("OMP_NUM_THREADS", "BLIS_NUM_THREADS"):
            with fn.when(is_set(value := fn.call("getenv", I64, text(fn, name)))):
                binding["fixed_threads"] = widened(fn.call("atoi", I32, value))
