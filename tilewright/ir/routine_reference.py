"""What a BLAS routine means, in NumPy at double precision. It reads the routine's flags, and not its lowered form.

Arrays go by slot, and have the shape (batch, rows, columns) of the stored matrix without its padding.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .dtypes import Array
from .evaluate import Estimate
from .operand import Operand
from .reference import ROUNDINGS
from .routines import Gemm, Gemv, Hemm, Herk, Routine, Symm, Syrk, Trmm, Trsm
from .samples import sample
from .update import Matrix


@dataclass(frozen=True)
class Term:
    """The part of a routine's result that alpha multiplies, and the error that rounding explains in it."""

    value: Array
    error: Array

    @staticmethod
    def of(routine: Routine, arrays: Mapping[str, Array]) -> "Term":
        """Each addition's error is relative to the sum so far. Where signs are random that sum is far smaller than
        the terms' magnitudes, but on the diagonal of `a @ a.T` it is not, and the errors add up like a random walk.
        """
        left, right = _factors(routine, {slot: _precise(array) for slot, array in arrays.items()})
        if isinstance(routine, Trsm):
            value, magnitude = _solution(routine, left, right)
        else:
            value, magnitude = left @ right, np.abs(left) @ np.abs(right)
        roundings = ROUNDINGS * magnitude + math.sqrt(left.shape[-1]) * np.abs(value)
        return Term(value, routine.number.part.epsilon * roundings)

    def updated(self, routine: Routine, old: Array, alpha: complex, beta: complex) -> Estimate:
        """The result, of which only the part that `referenced` gives has a meaning. A factor of 0 hides a NaN."""
        value, error = np.zeros_like(self.value), np.zeros_like(self.error)
        if alpha:
            value, error = alpha * self.value, abs(alpha) * self.error
        if beta and routine.has_beta:
            scaled = beta * (_with_real_diagonal(old) if isinstance(routine, Herk) else _precise(old))
            value, error = value + scaled, error + ROUNDINGS * routine.number.part.epsilon * np.abs(scaled)
        return Estimate(_with_real_diagonal(value) if isinstance(routine, Herk) else value, error)


def referenced(routine: Routine, matrix: Matrix) -> Array:
    """For each element of a stored matrix, whether the routine may touch it."""
    everything = np.ones((matrix.rows, matrix.columns), bool)
    if isinstance(routine, Syrk | Symm | Trmm) and matrix.name == ("out" if isinstance(routine, Syrk) else "a"):
        skipped = int(isinstance(routine, Trmm) and routine.unit)
        return np.triu(everything, skipped) if routine.upper else np.tril(everything, -skipped)
    return everything


def sample_matrices(routine: Routine, seed: int = 0) -> dict[str, Array]:
    """Random arrays in which no term is near zero, so that a skipped one shows. What must not be read is NaN.

    The exception is the other triangle of a result. It holds numbers, since arithmetic could leave a NaN unchanged.
    """
    rng, number, arrays = np.random.default_rng(seed), routine.number, {}
    for matrix in routine.matrices:
        shape = (routine.batches, matrix.rows, matrix.columns * number.parts)
        array = sample(Operand(matrix.name, shape, number.part), rng).view(number.numpy)
        if isinstance(routine, Trsm) and matrix.name == "a":  # A dominant diagonal keeps the error bound tight.
            array[:, ~np.eye(matrix.rows, dtype=bool)] /= matrix.rows
        if matrix.name != "out":
            array[:, ~referenced(routine, matrix)] = np.nan
        if isinstance(routine, Hemm | Herk) and matrix.structure:
            array.imag[:, np.eye(matrix.rows, dtype=bool)] = np.nan
        arrays[matrix.name] = array
    return arrays


def _factors(routine: Routine, arrays: Mapping[str, Array]) -> tuple[Array, Array]:
    a = arrays["a"]
    match routine:
        case Gemm():
            return _op(a, routine.ta, routine.conja), _op(arrays["b"], routine.tb, routine.conjb)
        case Gemv():
            return _op(a, routine.ta, routine.conja), arrays["b"]
        case Syrk():
            mirrored = _op(a, True, isinstance(routine, Herk))
            return (mirrored, a) if routine.ta else (a, mirrored)
        case Symm():
            beside = np.triu(a, 1) if routine.upper else np.tril(a, -1)
            diagonal = np.triu(np.tril(a.real if isinstance(routine, Hemm) else a))
            whole = beside + diagonal + _op(beside, True, isinstance(routine, Hemm))
            return (arrays["b"], whole) if routine.right else (whole, arrays["b"])
        case Trmm():
            whole = np.triu(a) if routine.upper else np.tril(a)
            whole = np.where(np.eye(a.shape[-1], dtype=bool), 1, whole) if routine.unit else whole
            whole = _op(whole, routine.ta, routine.conja)
            return (arrays["out"], whole) if routine.right else (whole, arrays["out"])
    raise NotImplementedError(routine.operator)


def _solution(routine: Trsm, left: Array, right: Array) -> tuple[Array, Array]:
    """Substitution solves a system whose every coefficient is off by some roundings, and the inverse spreads that."""
    if routine.right:
        inverse = np.linalg.inv(right)
        solution = left @ inverse
        return solution, np.abs(solution) @ np.abs(right) @ np.abs(inverse)
    inverse = np.linalg.inv(left)
    solution = inverse @ right
    return solution, np.abs(inverse) @ (np.abs(left) @ np.abs(solution))


def _op(matrix: Array, transposed: bool, conjugated: bool) -> Array:
    matrix = matrix.mT if transposed else matrix
    return matrix.conj() if conjugated else matrix


def _precise(array: Array) -> Array:
    return array.astype(np.result_type(array.dtype, np.float64), copy=False)


def _with_real_diagonal(matrix: Array) -> Array:
    return np.where(np.eye(matrix.shape[-1], dtype=bool), matrix.real, _precise(matrix))
