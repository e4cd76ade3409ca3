"""What the interposer keeps for its process and for each thread, and the file that it shares with other processes.

Counts go straight into a mapped file. So they outlive a crash or an `_exit`, a forked child goes on adding to them,
and a program that a child starts finds the file through the environment.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I32, I64, VOID, Value

from .words import Fields, Layout, address_of, function, is_set, text, widened

INITIALISER = "tilewright_blas_start"

PROCESS = Layout("once", "key", "has_key", "id", "shared", "shared_bytes", "target")
THREAD = Layout("outer_call", "binding", "workspace", "workspace_bytes")

_INNER_CALL_STACK_BYTES = 1 << 16


def generate_process(module: Module, file_variable: str, target_chooser: str | None = None) -> None:
    """`file_variable` is the environment variable that names the shared file."""
    release = function(module, "release_thread", 1, VOID)
    release.call("free", VOID, THREAD.at(release.arguments[0])["workspace"])
    release.call("free", VOID, release.arguments[0])
    release.ret()

    once = function(module, "start_once", 0, VOID)
    state = process_of(once)
    status = once.call("pthread_key_create", I32, address_of(state.place("key")), once.address_of(release))
    state["has_key"] = widened(status.equals(0))
    state["id"] = widened(once.call("getpid", I32))
    if target_chooser:
        state["target"] = widened(once.call(target_chooser, I32))
    _map_file(once, state, file_variable)
    once.ret()

    for name, is_exported in (("start", False), (INITIALISER, True)):
        fn = function(module, name, 0, VOID, is_exported)
        fn.call("pthread_once", I32, address_of(process_of(fn).place("once")), fn.address_of(once))
        fn.ret()
    _generate_this_thread(module)


def process_of(fn: Function) -> Fields:
    return PROCESS.variable(fn, "process")


def this_thread(fn: Function) -> Fields:
    """Its address is 0 if there is no memory for it."""
    return THREAD.at(fn.call("this_thread", I64))


def is_inner_call(thread: Fields, arguments: Value) -> Value:
    """Whether the library itself makes this call, as when its `cblas_dgemm` calls its `dgemm_`.

    An outer call is known by its place on the stack and not by a flag, which would stay set if `xerbla` jumped out.
    """
    depth = thread["outer_call"] - arguments
    return (depth > 0) & (depth < _INNER_CALL_STACK_BYTES)


@contextmanager
def as_outer_call(thread: Fields, arguments: Value) -> Iterator[None]:
    thread["outer_call"] = arguments
    yield
    thread["outer_call"] = 0


def _map_file(fn: Function, state: Fields, variable: str) -> None:
    with fn.when(is_set(path := fn.call("getenv", I64, text(fn, variable)))):
        descriptor = widened(fn.call("open", I32, path, os.O_RDWR | os.O_CLOEXEC))
        with fn.when(descriptor >= 0):
            nbytes = fn.call("lseek", I64, descriptor, 0, os.SEEK_END)
            mapped = fn.call("mmap", I64, 0, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
            with fn.when(~mapped.equals(-1)):
                state["shared"], state["shared_bytes"] = mapped, nbytes
            fn.call("close", I32, descriptor)


def _generate_this_thread(module: Module) -> None:
    fn = function(module, "this_thread", 0)
    state = process_of(fn)
    with fn.when(state["has_key"].equals(0)):
        fn.ret(0)
    with fn.when(is_set(known := fn.call("pthread_getspecific", I64, state["key"]))):
        fn.ret(known)
    made = fn.call("calloc", I64, 1, THREAD.nbytes)
    fn.call("pthread_setspecific", I32, state["key"], made)
    fn.ret(made)
