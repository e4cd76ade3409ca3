"""A library as a kernel: native code with our kernels' signature, so that the same native loop times both."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import cache

from tilewright.codegen.builder import Module
from tilewright.codegen.contraction.library import PREFIX, call_blas, routine_name
from tilewright.codegen.kernel import ENTRY, Frame
from tilewright.codegen.values import PTR, VOID
from tilewright.ir.matmul import Matmul
from tilewright.runtime.blas import installed
from tilewright.runtime.loader import Loaded, load_module
from tilewright.schedules.storage import Storage
from tilewright.targets.host import host_target

XSMM_LIMIT = 64**3
"""Multiply-adds. Beyond so many, libxsmm itself calls BLAS."""


def peer_kernels(workload: Matmul, threads: int) -> Iterator[tuple[str, str, Loaded]]:
    """Each library's name and version, and each way in which it can compute the workload."""
    for blas in installed():
        blas.set_threads(threads)
        for routine in ("gemm", "gemv") if 1 in (workload.m, workload.n) else ("gemm",):
            name = routine_name(workload, routine)
            emit = lambda frame: call_blas(frame, workload, routine)  # noqa: B023, E731
            yield blas.name, blas.version, _kernel(workload, emit, {PREFIX + name: blas.address(name)})
    is_plain = workload.bare == workload == Matmul(workload.m, workload.n, workload.k, dtype=workload.dtype)
    if is_plain and workload.flops <= 2 * XSMM_LIMIT and (library := _libxsmm()):
        dispatch = library[f"libxsmm_{routine_name(workload, 'mmdispatch')}"]
        dispatch.restype, dispatch.argtypes = ctypes.c_void_p, [ctypes.c_int] * 3 + [ctypes.c_void_p] * 7
        # It is column-major, so it computes the transpose. The last three are beta, no flags and no prefetching.
        zero = ctypes.byref(ctypes.c_double(0))
        if address := dispatch(workload.n, workload.m, workload.k, None, None, None, None, zero, zero, zero):

            def call(frame: Frame) -> None:
                frame.fn.call("small", VOID, *(frame.pointer(each, workload.dtype) for each in ("b", "a", "out")))

            library.libxsmm_get_target_arch.restype = ctypes.c_char_p
            yield (
                "libxsmm",
                f"({library.libxsmm_get_target_arch().decode()})",
                _kernel(workload, call, {"small": address}),
            )


def _kernel(workload: Matmul, emit: Callable[[Frame], object], imports: dict[str, int]) -> Loaded:
    module = Module(host_target())
    fn = module.function(ENTRY, [PTR], exported=True)
    emit(Frame(fn, workload.operands, Storage([]), {}))
    fn.ret()
    return load_module(module, ENTRY, imports)


@cache
def _libxsmm() -> ctypes.CDLL | None:
    """Debian has it as static archives only, so a linker makes a library of them."""
    if not shutil.which("cc"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        archives = ["-Wl,--whole-archive", "-l:libxsmm.a", "-Wl,--no-whole-archive", "-l:libxsmmnoblas.a"]
        command = ["cc", "-shared", "-o", f"{folder}/xsmm.so", *archives, "-pthread", "-lm", "-ldl"]
        return None if subprocess.run(command, capture_output=True).returncode else ctypes.CDLL(command[3])
