"""A BLAS routine, compiled. It works on strided views where they lie, and takes alpha and beta with each call."""

import ctypes
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.backends.registry import device_for
from tilewright.codegen.kernel import ENTRY
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError, quote
from tilewright.ir.routines import Routine
from tilewright.ir.update import SLOTS, Matrix, pack_call
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.loader import load
from tilewright.targets.host import host_target

from .kernel import Kernel
from .lookup import Choice
from .operands import name_arguments, overlap

_ENTRY_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class RoutineKernel(Kernel):
    """Call it with its inputs, and with `alpha`, `beta` and `out`. Beta scales what `out` holds.

    Trmm and trsm leave `b` alone unless it is also given as `out`.
    """

    def __init__(self, choice: Choice, constants: Mapping[str, Array]) -> None:
        super().__init__(choice, constants)
        routine = choice.key.workload
        assert isinstance(routine, Routine)
        self._routine, self._dtype, self._batches = routine, routine.number.numpy, routine.batches
        self._has_beta, (*self._read, self._result) = routine.has_beta, routine.matrices
        passed = self._read if self._has_beta else routine.matrices
        self._names = {routine.names[matrix.name][0]: matrix for matrix in passed}
        self._spec, self._largest_number = str(routine), float(np.finfo(self._dtype).max)
        self._idle: list[Array] = []
        """Workspaces. There are as many as calls have ever overlapped."""
        self._loaded = load(self._artifact.code, ENTRY) if host_target().can_run(self._target) else None

    def __call__(self, *arrays: Any, out: Any = None, alpha: complex = 1, beta: complex = 0, **named: Any) -> Array:
        given = name_arguments(self._spec, list(self._names), arrays, named)
        inputs = {matrix.name: self._checked(name, matrix, given[name]) for name, matrix in self._names.items()}
        alpha, beta = self._scalar("alpha", alpha), self._scalar("beta", beta)
        if beta and not self._has_beta:
            raise OperandError(f"{self._routine} has no beta; leave it out")
        if beta and out is None:
            raise OperandError(f"beta scales what the result of {self._routine} holds; pass that array as out=")

        operand = inputs.pop("out", None)
        result = self._new_result() if out is None else self._checked_out(out, inputs)
        usable = result if self._strides(self._result, result) else np.array(result, self._dtype, order="C")
        if operand is not None and operand is not usable:
            usable[...] = operand
        self._run({**{slot: self._readable(slot, x) for slot, x in inputs.items()}, "out": usable}, alpha, beta)
        if usable is not result:
            result[...] = usable
        return result if out is None else out

    def _run(self, arrays: Mapping[str, Array], alpha: complex, beta: complex) -> None:
        if not self._loaded:
            device_for(self._target)  # It raises: code for another processor can only be exported.
            return
        strides = {each.name: self._strides(each, arrays[each.name]) for each in (*self._read, self._result)}
        leading, batch_strides = zip(*(strides.get(slot) or (0, 0) for slot in SLOTS), strict=True)
        record = ctypes.create_string_buffer(pack_call(self._routine.number, alpha, beta, leading, batch_strides))
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = allocate(self.workspace_bytes)
        *inputs, result = map(address_of, arrays.values())
        addresses = [*inputs, ctypes.addressof(record), result, address_of(workspace)]
        _ENTRY_TYPE(self._loaded.address)((ctypes.c_void_p * len(addresses))(*addresses))
        self._idle.append(workspace)

    def _shape(self, matrix: Matrix) -> tuple[int, ...]:
        own = (matrix.rows,) if matrix.name in self._routine.vectors else (matrix.rows, matrix.columns)
        return (self._batches, *own) if self._batches > 1 else own

    def _new_result(self) -> Array:
        """The triangle that a routine leaves alone is zero."""
        return (np.zeros if self._result.structure else np.empty)(self._shape(self._result), self._dtype)

    def _strides(self, matrix: Matrix, array: Array) -> tuple[int, int] | None:
        """An array's leading dimension and batch stride, or None if the kernel cannot use it where it lies."""
        if array.dtype != self._dtype or not array.flags.aligned:
            return None
        steps = [stride if size > 1 else 0 for stride, size in zip(array.strides, array.shape, strict=True)]
        batch_stride, leading, *_ = steps if self._batches > 1 else (0, *steps)
        size = self._dtype.itemsize
        if leading % size or batch_stride % size or (matrix.columns > 1 and steps[-1] != size):
            return None
        return leading // size, batch_stride // size

    def _readable(self, slot: str, array: Array) -> Array:
        matrix = next(each for each in self._read if each.name == slot)
        return array if self._strides(matrix, array) else np.array(array, self._dtype, order="C")

    def _checked(self, name: str, matrix: Matrix, given: object) -> Array:
        """`given` as an array of the right shape and type, in whatever layout it came. Nothing is converted."""
        if isinstance(given, np.ma.MaskedArray):
            raise self._error(name, f"is a masked array, whose mask would be ignored; pass {name}.filled()")
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._error(name, f"must be an array, not {type(given).__name__} ({error})") from None
        if array.dtype != self._dtype and array.dtype.newbyteorder("=") != self._dtype:
            raise self._error(name, f"must have dtype {self._dtype}, not {array.dtype}; convert it with astype")
        if array.shape != self._shape(matrix):
            raise self._error(name, f"must have shape {self._shape(matrix)}, not {array.shape}")
        return array

    def _checked_out(self, out: object, inputs: Mapping[str, Array]) -> Array:
        if not isinstance(out, np.ndarray):
            raise self._error("out", f"must be a NumPy array, not {type(out).__name__}")
        array = self._checked("out", self._result, out)
        if not array.flags.writeable:
            raise self._error("out", "is read-only; pass a writeable array")
        if any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)):
            raise self._error("out", "overlaps itself; pass an array that is not broadcast")
        for slot, other in inputs.items():
            if overlap(array, other):
                raise self._error("out", f"overlaps the input {self._routine.names[slot][0]}; pass a separate array")
        return array

    def _scalar(self, name: str, given: object) -> complex:
        is_real = self._routine.has_real_scalars or not self._routine.number.is_complex
        if isinstance(given, np.ndarray | np.generic) and not given.ndim:
            given = given.item()
        if not isinstance(given, numbers.Complex) or (is_real and given.imag):
            found = quote(given) if isinstance(given, numbers.Complex | str) else type(given).__name__
            raise self._error(name, f"must be a {'real ' * is_real}number, not {found}")
        parts: tuple[Any, Any] = given.real, given.imag
        if any(self._largest_number < abs(part) < math.inf for part in parts):
            raise self._error(name, f"is too large for {self._routine.number}")
        return complex(given)

    def _error(self, name: str, complaint: str) -> OperandError:
        return OperandError(f"{name} of {self._routine} {complaint}")
