"""Loading object code into this process."""

import itertools
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.codegen.builder import Module
from tilewright.codegen.contraction.library import PREFIX
from tilewright.codegen.machine import emit_object, initialise_llvm
from tilewright.codegen.pool import PARALLEL, generate_pool
from tilewright.ir.forks import fork_safe_lock
from tilewright.targets.host import host_target

from .loaded import Loaded, immortal

LIBRARIES_PER_JIT = 32
"""A JIT keeps about 9 KB for each library that it has ever loaded, even after unloading it, and frees that only when
it ends. So a new JIT takes over after this many, and the old one ends with its last library. A JIT takes 116 KB."""

_library_numbers = itertools.count()
_lock = fork_safe_lock()


def load(
    code: bytes, symbol: str, imports: Mapping[str, int] | None = None, keep: object = None, pool: Loaded | None = None
) -> Loaded:
    """Load an object. If it calls the thread pool, it gets `pool`, or the one that all kernels of this process share.

    `keep` is whatever owns the addresses that it imports.
    """
    with _lock:
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
        for name, address in (imports or {}).items():
            library.import_symbol(name, address)
        if symbol != PARALLEL and PARALLEL.encode() in code:
            library.import_symbol(PARALLEL, (pool or shared_pool()).address)
        if PREFIX.encode() in code and not imports:
            from .blas import for_library_calls

            for name, address in for_library_calls().items():
                library.import_symbol(PREFIX + name, address)
        number = next(_library_numbers)
        jit = _jit(generation=number // LIBRARIES_PER_JIT)
        tracker = library.link(jit, f"library{number}")
        return Loaded(tracker[symbol], (tracker, jit, keep))


def load_module(module: Module, symbol: str, imports: Mapping[str, int] | None = None) -> Loaded:
    return load(emit_object([str(module)], module.target), symbol, imports)


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    initialise_llvm()
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def shared_pool() -> Loaded:
    return immortal(load_module(generate_pool(host_target()), PARALLEL))
