"""BLAS libraries and libxsmm as peers. They get our buffers, and are called from our native loop."""

import ctypes
from collections.abc import Iterator
from functools import partial

import numpy as np

from tilewright.codegen.contraction.library import PREFIX, call_blas, routine_name
from tilewright.codegen.kernel import Frame
from tilewright.codegen.values import VOID
from tilewright.ir.errors import Error
from tilewright.ir.matmul import Matmul
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.measure.rig import Rig
from tilewright.runtime.buffers import address_of, aligned_copy
from tilewright.runtime.loaded import Loaded
from tilewright.runtime.timer import NativeTimer

from .contestant import Contestant, native_kernel
from .libraries import installed_blas, libxsmm

XSMM_LIMIT = 64**3
"""Beyond this many multiply-adds, libxsmm itself calls a BLAS."""


def blas_contestants(workload: Matmul, threads: int, rig: Rig) -> Iterator[Contestant]:
    inputs = {name: aligned_copy(array) for name, array in sample_inputs(workload).items()}
    expected = expectation(workload, inputs)
    out = aligned_copy(expected.value.astype(workload.dtype.numpy))
    no_workspace = 0
    addresses = [*map(address_of, inputs.values()), address_of(out), no_workspace]
    for name, version, kernel in (*_blas_kernels(workload, threads), *_xsmm_kernels(workload)):
        out[...] = np.nan
        NativeTimer(kernel, [addresses])(1)
        if not agrees(out, expected).all():
            raise Error(f"{name} {version} gives a wrong result")
        yield Contestant(name, version, NativeTimer(kernel, rig.arguments(None, offsets=(0,))))


def _blas_kernels(workload: Matmul, threads: int) -> Iterator[tuple[str, str, Loaded]]:
    """Each library's name and version, with each routine that can compute the workload."""
    routines = ("gemm", "gemv") if 1 in (workload.m, workload.n) else ("gemm",)
    for blas in installed_blas():
        blas.set_threads(threads)
        for routine in routines:
            symbol = routine_name(workload, routine)
            emit = partial(call_blas, matmul=workload, routine=routine)
            yield blas.name, blas.version, native_kernel(workload, emit, {PREFIX + symbol: blas.address(symbol)})


def _xsmm_kernels(workload: Matmul) -> Iterator[tuple[str, str, Loaded]]:
    is_plain = workload == Matmul(workload.m, workload.n, workload.k, dtype=workload.dtype)
    if not is_plain or workload.flops > 2 * XSMM_LIMIT or not (library := libxsmm()):
        return
    dispatch = library[f"libxsmm_{routine_name(workload, 'mmdispatch')}"]
    dispatch.restype, dispatch.argtypes = ctypes.c_void_p, [ctypes.c_int] * 3 + [ctypes.c_void_p] * 7
    # It is column-major, so it computes the transpose. The zeros are beta, the flags and the kind of prefetching.
    zero = ctypes.byref(ctypes.c_double(0))
    address = dispatch(workload.n, workload.m, workload.k, None, None, None, None, zero, zero, zero)
    if not address:
        return

    def emit(frame: Frame) -> None:
        frame.fn.call("small", VOID, *(frame.pointer(each, workload.dtype) for each in ("b", "a", "out")))

    library.libxsmm_get_target_arch.restype = ctypes.c_char_p
    kernels = library.libxsmm_get_target_arch().decode()
    yield "libxsmm", f"({kernels})", native_kernel(workload, emit, {"small": address})
