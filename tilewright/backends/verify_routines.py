"""Checking a BLAS routine's kernel. It is called several times, since strides and scalars choose among its paths."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.routine_reference import Term, referenced, sample_matrices
from tilewright.ir.routines import Routine
from tilewright.ir.update import CALL, Matrix
from tilewright.ir.workload import Workload

from .protocols import Artifact, Device, Executable
from .verify import GUARD_BYTES, POISON, Verifier

_SPARE = {"a": 3, "b": 1, "out": 2}
"""How far each slot's other leading dimension exceeds its row. They differ, so that a mix-up shows."""


def verifier_for(workload: Workload, device: Device) -> "Verifier | RoutineVerifier":
    return RoutineVerifier(workload, device) if isinstance(workload, Routine) else Verifier(workload, device)


@dataclass(frozen=True)
class _Case:
    alpha: complex
    beta: complex
    is_as_tuned: bool
    """Whether the strides are those of the workload."""

    def __str__(self) -> str:
        return f"with alpha={self.alpha}, beta={self.beta} and {'the tuned' if self.is_as_tuned else 'other'} strides"


class _Placed:
    """Bytes after a guard of poison. They end at a fence, so that going past them faults."""

    def __init__(self, device: Device, content: Array) -> None:
        self.image = np.concatenate([np.full(GUARD_BYTES, POISON, np.uint8), content.view(np.uint8)])
        self.buffer = device.allocate(self.image.nbytes, fenced=True)
        self.address = self.buffer.address + GUARD_BYTES
        self.reset()

    def reset(self) -> None:
        self.buffer.write(self.image)

    @property
    def is_unchanged(self) -> bool:
        return np.array_equal(self.buffer.read().view(np.uint32), self.image.view(np.uint32))


class _PlacedMatrix(_Placed):
    def __init__(self, device: Device, array: Array, leading: int, batch_stride: int, padding: float) -> None:
        batches, rows, columns = self._shape = array.shape
        self.leading, self.batch_stride, self._dtype = leading, batch_stride, array.dtype
        content = np.full((batches - 1) * batch_stride + (rows - 1) * leading + columns, padding, array.dtype)
        self._view(content, 0)[...] = array
        super().__init__(device, content)

    def within(self, image: Array) -> Array:
        """The matrix as a view of the buffer's bytes, or of a copy of them."""
        return self._view(image, GUARD_BYTES)

    def _view(self, memory: Array, offset: int) -> Array:
        strides = [each * self._dtype.itemsize for each in (self.batch_stride, self.leading, 1)]
        return np.ndarray(self._shape, self._dtype, memory, offset, strides)


class RoutineVerifier:
    """Whatever a call must not read is NaN, and whatever it must not write is compared with what it held before."""

    def __init__(self, routine: Routine, device: Device) -> None:
        self.workload, self.device = routine, device
        self._arrays = sample_matrices(routine)
        self._term = Term.of(routine, self._arrays)
        self._written = referenced(routine, routine.matrices[-1])

    def check(self, artifact: Artifact, executable: Executable | None = None) -> str | None:
        """Say what is wrong with a kernel, if anything. An `executable` runs in place of its code."""
        return self._check(executable or self.device.load(artifact), artifact.workspace_bytes, list(self._cases))

    def check_as_timed(self, executable: Executable) -> str | None:
        """The same for a peer, which needs no workspace, and has only to be right on the call that is timed."""
        return self._check(executable, 0, list(self._cases)[:1])

    def _check(self, executable: Executable, workspace_bytes: int, cases: Sequence[_Case]) -> str | None:
        workspace = _Placed(self.device, np.full(workspace_bytes, POISON, np.uint8))
        for case in cases:
            placed = self._cases[case]
            fault = self._run(case, placed, executable, workspace)
            if fault:
                for each in placed.values():
                    each.reset()
                return f"{fault}, {case}"
        return None

    @cached_property
    def _cases(self) -> dict[_Case, dict[str, _PlacedMatrix]]:
        is_complex = self.workload.number.is_complex and not self.workload.has_real_scalars
        alpha, beta = (0.75 - 0.5j, -1.25 + 0.375j) if is_complex else (0.75, -1.25)
        cases = [_Case(1, 0, is_as_tuned=True), _Case(alpha, beta, is_as_tuned=False), _Case(0, beta, is_as_tuned=True)]
        return {case: dict(self._place(case)) for case in cases}

    def _place(self, case: _Case) -> Iterator[tuple[str, _PlacedMatrix]]:
        for matrix in self.workload.matrices:
            array, is_result = self._arrays[matrix.name], matrix.name == "out"
            factor = case.beta if is_result and self.workload.has_beta else case.alpha
            if not factor:
                array = np.where(self._written, np.nan, array) if is_result else np.full_like(array, np.nan)
            leading = matrix.leading if case.is_as_tuned else _other_leading(matrix)
            batch_stride = matrix.rows * leading + (0 if case.is_as_tuned else _SPARE[matrix.name])
            # Arithmetic on a NaN may give the same NaN, so that only a number shows that it was written to.
            yield matrix.name, _PlacedMatrix(self.device, array, leading, batch_stride, 7 if is_result else np.nan)

    def _run(
        self, case: _Case, placed: Mapping[str, _PlacedMatrix], executable: Executable, workspace: _Placed
    ) -> str | None:
        leading = {slot: each.leading for slot, each in placed.items()}
        batch_strides = {slot: each.batch_stride for slot, each in placed.items()}
        record = _Placed(self.device, self.workload.call_record(case.alpha, case.beta, leading, batch_strides))
        inputs, out = {**placed, CALL: record}, placed["out"]
        del inputs["out"]
        out.reset()
        executable([each.address for each in (*inputs.values(), out, workspace)])

        if (workspace.buffer.read(0, GUARD_BYTES) != POISON).any():
            return "wrote out of bounds, next to the workspace"
        for name, each in inputs.items():
            if not each.is_unchanged:
                return f"wrote into its input {name}"
        image = out.buffer.read().copy()
        result = out.within(image).copy()
        np.copyto(out.within(image), out.within(out.image), where=self._written)
        if not np.array_equal(image, out.image):
            return "wrote outside the result, into padding or the other triangle"
        return self._compare(case, result)

    def _compare(self, case: _Case, result: Array) -> str | None:
        expected = self._term.updated(self.workload, self._arrays["out"], case.alpha, case.beta)
        if self.workload.has_real_scalars and np.diagonal(result, axis1=1, axis2=2).imag.any():
            return "the diagonal is not real"
        wrong = ~(np.abs(result - expected.value) <= expected.error) & self._written
        if not wrong.any():
            return None
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        return (
            f"{np.count_nonzero(wrong)} of {wrong.size} results differ from the reference; "
            f"at {first}, {result[first]:.9g} should be {expected.value[first]:.9g}"
        )


def _other_leading(matrix: Matrix) -> int:
    other = matrix.columns + _SPARE[matrix.name]
    return matrix.columns if other == matrix.leading else other
