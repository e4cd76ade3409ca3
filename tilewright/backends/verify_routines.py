"""Checking a BLAS routine's kernel. It is called several times, since strides and scalars choose among its paths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from tilewright.ir.dtypes import Array
from tilewright.ir.routine_reference import Term, referenced, sample_matrices
from tilewright.ir.routines import Routine
from tilewright.ir.update import CALL, Matrix
from tilewright.ir.workload import Workload

from .protocols import Artifact, Device, Executable
from .verify import GUARD_BYTES, POISON, Verifier

_SPARE = {"a": 3, "b": 1, "out": 2}
"""How far each slot's other strides exceed what it needs. They differ, so that a mix-up shows."""
_RESULT_PADDING = 7.0
"""Arithmetic on a NaN may give the same NaN, so only a number shows that it was written to."""
_CHUNK = 1 << 15
"""Comparing this many elements at a time keeps the temporaries in the cache."""


def verifier_for(workload: Workload, device: Device) -> "Verifier | RoutineVerifier":
    return RoutineVerifier(workload, device) if isinstance(workload, Routine) else Verifier(workload, device)


class RoutineVerifier:
    """Whatever a call must not read is NaN, and whatever it must not write is compared with what it held before."""

    def __init__(self, routine: Routine, device: Device) -> None:
        self.workload, self.device = routine, device
        _ = self._calls  # The reference is computed now, and not in the first candidate's time.

    def check(self, artifact: Artifact, executable: Executable | None = None) -> str | None:
        """Say what is wrong with a kernel, if anything. An `executable` runs in place of its code."""
        return self._check(executable or self.device.load(artifact), artifact.workspace_bytes, self._calls)

    def check_as_timed(self, executable: Executable) -> str | None:
        """The same for a peer, which needs no workspace, and only has to be right on the call that is timed."""
        return self._check(executable, 0, self._calls[:1])

    def _check(self, executable: Executable, workspace_bytes: int, calls: Sequence["_Call"]) -> str | None:
        workspace = _Placed(self.device, np.full(workspace_bytes, POISON, np.uint8))
        for call in calls:
            if fault := call.fault_of(executable, workspace):
                del self._calls  # The kernel may have spoilt their inputs.
                return f"{fault}, {call.case}"
        return None

    @cached_property
    def _calls(self) -> list["_Call"]:
        routine = self.workload
        is_complex = routine.number.is_complex and not routine.has_real_scalars
        alpha, beta = (0.75 - 0.5j, -1.25 + 0.375j) if is_complex else (0.75, -1.25)
        cases = [_Case(1, 0, is_as_tuned=True), _Case(alpha, beta, is_as_tuned=False), _Case(0, beta, is_as_tuned=True)]
        arrays = sample_matrices(routine)
        term = Term.of(routine, arrays)
        return [_Call(routine, self.device, case, arrays, term) for case in cases]


@dataclass(frozen=True)
class _Case:
    alpha: complex
    beta: complex
    is_as_tuned: bool
    """Whether the strides are those of the workload."""

    def __str__(self) -> str:
        return f"with alpha={self.alpha}, beta={self.beta} and {'the tuned' if self.is_as_tuned else 'other'} strides"

    def strides(self, matrix: Matrix) -> tuple[int, int]:
        """Its leading dimension and its batch stride."""
        if self.is_as_tuned:
            return matrix.leading, matrix.rows * matrix.leading
        spare = _SPARE[matrix.name]
        leading = matrix.columns if matrix.leading == matrix.columns + spare else matrix.columns + spare
        return leading, matrix.rows * leading + spare

    def laid_out(self, matrix: Matrix, array: Array, padding: complex) -> Array:
        """The memory that holds an array at these strides, from its first element to its last."""
        leading, batch_stride = self.strides(matrix)
        length = (len(array) - 1) * batch_stride + (matrix.rows - 1) * leading + matrix.columns
        memory = np.full(length, padding, array.dtype)
        strides = [each * array.itemsize for each in (batch_stride, leading, 1)]
        np.ndarray(array.shape, array.dtype, memory, 0, strides)[...] = array
        return memory


class _Placed:
    """Bytes after a guard of poison. They end at a fence, so that going past them faults."""

    def __init__(self, device: Device, content: Array) -> None:
        self.buffer = device.allocate(GUARD_BYTES + content.nbytes, fenced=True)
        self.buffer.write(np.full(GUARD_BYTES, POISON, np.uint8))
        self.buffer.write(content, GUARD_BYTES)
        self.address = self.buffer.address + GUARD_BYTES

    @property
    def has_its_guard(self) -> bool:
        return bool((self.buffer.read(0, GUARD_BYTES) == POISON).all())

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.buffer.read().data)


class _Call:
    """One case's buffers, and all that the result's memory must hold afterwards. What is left alone has no error."""

    def __init__(self, routine: Routine, device: Device, case: _Case, arrays: Mapping[str, Array], term: Term) -> None:
        self.case, self._routine = case, routine
        *read, self._result = routine.matrices
        self._inputs = {}
        for matrix in read:
            array = arrays[matrix.name] if case.alpha else np.full_like(arrays[matrix.name], np.nan)
            self._inputs[matrix.name] = _Placed(device, case.laid_out(matrix, array, np.nan))
        leading, batch_strides = ({x.name: case.strides(x)[at] for x in routine.matrices} for at in (0, 1))
        self._inputs[CALL] = _Placed(device, routine.call_record(case.alpha, case.beta, leading, batch_strides))
        self._digests = {name: each.digest() for name, each in self._inputs.items()}

        old, self._is_written = arrays["out"], referenced(routine, self._result)
        is_read = case.beta if routine.has_beta else case.alpha
        given = old if is_read else np.where(self._is_written, np.nan, old)
        self._given = self._as_parts(given, _RESULT_PADDING)
        self._out = _Placed(device, self._given)

        expected = term.updated(routine, old, case.alpha, case.beta)
        error = np.where(self._is_written, expected.error, 0) * (1 + 1j if routine.number.is_complex else 1)
        if routine.has_real_scalars:
            error.imag[:, np.eye(self._result.rows, dtype=bool)] = 0
        self._expected = self._as_parts(np.where(self._is_written, expected.value, old), _RESULT_PADDING)
        self._error = self._as_parts(error, 0)

    def fault_of(self, executable: Executable, workspace: _Placed) -> str | None:
        self._out.buffer.write(self._given, GUARD_BYTES)
        executable([each.address for each in (*self._inputs.values(), self._out, workspace)])
        for name, written in {"out": self._out, "the workspace": workspace}.items():
            if not written.has_its_guard:
                return f"wrote out of bounds, next to {name}"
        for name, each in self._inputs.items():
            if each.digest() != self._digests[name]:
                return f"wrote into its input {name}"
        result = self._out.buffer.read(GUARD_BYTES).view(self._expected.dtype)
        for start in range(0, len(result), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            is_right = np.abs(result[chunk] - self._expected[chunk]) <= self._error[chunk]
            if not is_right.all():
                place = start + int(is_right.argmin())
                return self._describe(place, result[place])
        return None

    def _as_parts(self, array: Array, padding: float) -> Array:
        number = self._routine.number
        return self.case.laid_out(self._result, array.astype(number.numpy, copy=False), padding).view(number.part.numpy)

    def _describe(self, place: int, found: float) -> str:
        (leading, batch_stride), matrix = self.case.strides(self._result), self._result
        element, part = divmod(place, self._routine.number.parts)
        batch, within = divmod(element, batch_stride)
        row, column = divmod(within, leading)
        if row >= matrix.rows or column >= matrix.columns:
            return "wrote into the result's padding"
        if not self._is_written[row, column]:
            return "wrote into the result's other triangle"
        where = f"{'the imaginary part of ' * part}{(batch, row, column)}"
        return f"results differ from the reference; at {where}, {found:.9g} should be {self._expected[place]:.9g}"
