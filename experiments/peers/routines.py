"""Each installed BLAS as the peer of a routine. Its CBLAS function is wrapped to take our kernel's arguments."""

from collections.abc import Iterator
from functools import partial

from tilewright.backends.cpu import CpuDevice, HostExecutable
from tilewright.backends.verify_routines import RoutineVerifier
from tilewright.codegen.kernel import Frame
from tilewright.codegen.values import VOID, Pointer, Value
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import Error
from tilewright.ir.routines import Gemm, Gemv, Herk, Routine, Symm, Syrk, Trmm
from tilewright.ir.update import CALL, CALL_OFFSETS
from tilewright.measure.rig import Rig
from tilewright.runtime.timer import NativeTimer
from tilewright.schedules.updates.product import call_word
from tilewright.targets.host import host_target

from .contestant import Contestant, native_kernel
from .libraries import installed_blas

_SYMBOL = "tilewright_peer"
_ROW_MAJOR, _COLUMN_MAJOR, _NO_TRANS, _UPPER, _NON_UNIT, _LEFT = 101, 102, 111, 121, 131, 141
"""CBLAS's codes. Each kind's other values follow its first."""


def routine_contestants(routine: Routine, threads: int, rig: Rig) -> Iterator[Contestant]:
    options = _options(routine)
    if options is None:
        return
    verifier = RoutineVerifier(routine, CpuDevice(host_target()))
    for blas in installed_blas():
        blas.set_threads(threads)
        address = blas.address(routine.number.letter + routine.operator)
        kernel = native_kernel(routine, partial(_call, routine, options), {_SYMBOL: address})
        if fault := verifier.check_as_timed(HostExecutable(kernel)):
            raise Error(f"{blas.name} {blas.version} gives a wrong result: {fault}")
        yield Contestant(blas.name, blas.version, NativeTimer(kernel, rig.arguments(None, offsets=(0,))))


def _options(routine: Routine) -> list[int] | None:
    """The arguments before alpha, or None if CBLAS cannot spell the routine: it conjugates only what it transposes."""
    if isinstance(routine, Gemv) and routine.conja and not routine.ta:
        return [_COLUMN_MAJOR, _transpose(True, True), routine.n, routine.m]
    update = routine.lower()
    if isinstance(routine, Gemm | Trmm) and any(use.conjugated and not use.transposed for use in (update.a, update.b)):
        return None
    match routine:
        case Gemm():
            flags = [_transpose(routine.ta, routine.conja), _transpose(routine.tb, routine.conjb)]
        case Gemv():
            flags = [_transpose(routine.ta, routine.conja)]
        case Syrk():
            flags = [_UPPER + (not routine.upper), _transpose(routine.ta, isinstance(routine, Herk))]
        case Symm():
            flags = [_LEFT + routine.right, _UPPER + (not routine.upper)]
        case Trmm():
            flags = [_LEFT + routine.right, _UPPER + (not routine.upper), _transpose(routine.ta, routine.conja)]
            flags.append(_NON_UNIT + routine.unit)
    return [_ROW_MAJOR, *flags, *(getattr(routine, size) for size in routine.sizes)]


def _transpose(transposed: bool, conjugated: bool) -> int:
    return _NO_TRANS + transposed * (1 + conjugated)


def _call(routine: Routine, options: list[int], frame: Frame) -> None:
    """Integers pass as 64 bits, of which a library with 32 reads the low half."""
    number, record = routine.number, frame.pointer(CALL, INT64)

    def scalar(name: str) -> Value | Pointer:
        address = frame.pointer(CALL, number.part) + CALL_OFFSETS[name] // number.part.size
        return address if number.is_complex and not routine.has_real_scalars else address.load()

    for batch in frame.fn.loop(0, routine.batches):
        arguments: list[Value | Pointer | int] = [*options, scalar("alpha")]
        for matrix in routine.matrices:
            leading, batch_stride = ((record + call_word(x, matrix)).load() for x in ("leading", "batch_strides"))
            arguments += [scalar("beta")] if matrix.name == "out" and routine.has_beta else []
            arguments += [frame.pointer(matrix.name, number.part) + batch_stride * batch * number.parts, leading]
        frame.fn.call(_SYMBOL, VOID, *arguments)
