"""Checking the arrays that users pass, and saying what is wrong with them.

Loading a saved model imports this module. So the operators, and `numpy.ma`, are imported only when they are needed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.ir.dtypes import BF16, Array, dtype_of
from tilewright.ir.errors import OperandError, quote
from tilewright.ir.operand import Operand

if TYPE_CHECKING:
    from tilewright.ir.workload import Workload


def checked(workload: Workload | str, operand: Operand, given: object) -> Array:
    """`given` as an array of the operand's shape and type, in whatever layout it came. Nothing is converted."""
    name = f"{operand.name} of {workload}"
    if type(given) is not np.ndarray and isinstance(given, np.ma.MaskedArray):
        raise OperandError(f"{name} is a masked array, whose mask would be ignored; pass {operand.name}.filled()")
    try:
        is_number = type(given) in (int, float) and (operand.dtype.is_real or type(given) is int) and not operand.shape
        array = np.asarray(_without_torch(given), operand.dtype.numpy if is_number else None)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise OperandError(f"{name} must be an array, not {type(given).__name__} ({error})") from None
    if array.dtype.newbyteorder("=") != operand.dtype.numpy:
        found = array.dtype if isinstance(given, np.ndarray) else f"{type(given).__name__} of {array.dtype}"
        raise OperandError(f"{name} must have dtype {operand.dtype.numpy}, not {found}; convert it with astype")
    # `batch=1` is spelled as no batch, so a batch of one is as good as a matrix.
    if array.shape != operand.shape and not (
        _is_matmul(workload) and array.ndim == 3 and array.shape == (1, *operand.shape)
    ):
        raise OperandError(f"{name} must have shape {operand.shape}, not {array.shape}")
    return array


def _without_torch(given: Any) -> Any:
    """PyTorch gives NumPy no tensor that needs a gradient, and none in bf16."""
    if not hasattr(given, "detach"):
        return given
    plain = given.detach()
    return np.asarray(plain.float()).astype(BF16.numpy) if str(plain.dtype) == "torch.bfloat16" else plain


def shape_of(name: str, given: Any) -> tuple[int, ...]:
    if type(given) is np.ndarray:
        return tuple(given.shape)
    try:
        return tuple(np.shape(given))
    except (ValueError, TypeError, RuntimeError) as error:
        raise OperandError(f"{name} must be an array, not {type(given).__name__} ({error})") from None


def dense(operand: Operand, array: Array) -> Array:
    """The array as a kernel reads it: row-major, aligned and in this machine's byte order."""
    usable = np.require(array, operand.dtype.numpy, ["C_CONTIGUOUS", "ALIGNED"])
    return usable.reshape(-1).view(operand.dtype.numpy).reshape(operand.shape)


def checked_destination(owner: Workload | str, operand: Operand, out: object, label: str) -> Array:
    """An array that a result can be written to. `label` says in messages which one it is."""
    if not isinstance(out, np.ndarray):
        raise OperandError(f"{label} of {owner} must be a NumPy array, not {type(out).__name__}")
    array = checked(owner, replace(operand, name=label), out)
    if not array.flags.writeable:
        raise OperandError(f"{label} of {owner} is read-only; pass a writeable array")
    if array.size and any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)):
        raise OperandError(f"{label} of {owner} overlaps itself; pass an array that is not broadcast")
    return array


def checked_output(workload: Workload, out: object, inputs: Mapping[str, Array]) -> Array:
    array = checked_destination(workload, workload.output, out, "out")
    refuse_overlaps(workload, array, inputs)
    return array


def refuse_overlaps(workload: Workload, out: Array, inputs: Mapping[str, Array]) -> None:
    for name, other in inputs.items():
        if overlap(out, other):
            raise OperandError(f"out of {workload} overlaps the input {name}; pass a separate array")


def match_arguments(
    workload: Workload | str, operands: Sequence[Operand], arrays: Sequence[object], named: Mapping[str, object]
) -> dict[str, Array]:
    """Pair the arguments of a call with the operands that are not constant, and check each."""
    given = name_arguments(workload, [operand.name for operand in operands], arrays, named)
    return {operand.name: checked(workload, operand, given[operand.name]) for operand in operands}


def name_arguments(
    workload: Workload | str, names: Sequence[str], arrays: Sequence[object], named: Mapping[str, object]
) -> dict[str, Any]:
    takes = f"{workload} takes the {'inputs' if len(names) > 1 else 'input'} {', '.join(names)}"
    if len(arrays) > len(names):
        hint = "" if isinstance(workload, str) else "; pass a result array as out="
        raise OperandError(f"{takes}, but got {len(arrays)} arrays{hint}")
    given = dict(zip(names, arrays, strict=False))
    for name in named:
        if name in given or name not in names:
            hint = "; alpha and beta need a gemm spec" if _is_matmul(workload) and name in ("alpha", "beta") else ""
            raise OperandError(f"{takes}, but got {quote(name)}{' twice' if name in given else ''}{hint}")
    given |= named
    if missing := [name for name in names if name not in given]:
        raise OperandError(f"{takes}, but {' and '.join(missing)} {'are' if len(missing) > 1 else 'is'} missing")
    return given


def checked_constants(workload: Workload, constants: Mapping[str, object]) -> dict[str, Array]:
    operands = {operand.name: operand for operand in workload.inputs if operand.constant}
    if not isinstance(constants, Mapping):
        raise OperandError(f"constants must map names to arrays, as in {{'b': w}}, not be {type(constants).__name__}")
    if constants and not operands:
        from tilewright.ir.routines import Routine

        remedy = "leave them out" if isinstance(workload, Routine) else "add :const to the spec to fix its weights"
        raise OperandError(f"{workload} has no constants; {remedy}")
    if set(constants) != set(operands):
        given = ", ".join(map(quote, constants)) or "none"
        raise OperandError(
            f"{workload} needs the constants {', '.join(operands)}, but got {given}; "
            f"pass constants={{{next(iter(operands))!r}: ...}} in Python, or --constant {next(iter(operands))}=FILE.npy"
        )
    return {name: dense(x, checked(workload, x, _widened(x, constants[name]))) for name, x in operands.items()}


def _widened(operand: Operand, given: object) -> object:
    """Weights are often stored in half precision, which widens exactly."""
    if not isinstance(given, np.ndarray) or isinstance(given, np.ma.MaskedArray):
        return given
    wanted = operand.dtype
    if not wanted.is_in_numpy and given.dtype == np.dtype(f"V{wanted.size}"):
        return given.view(wanted.numpy)  # A `.npy` file keeps a type that NumPy lacks as raw bytes.
    stored = dtype_of(given)
    return given.astype(wanted.numpy) if stored and stored.kind == "half" and wanted.kind == "float" else given


def _is_matmul(workload: Workload | str) -> bool:
    from tilewright.ir.matmul import Matmul

    return isinstance(workload, Matmul)


def overlap(x: Array, y: Array) -> bool:
    try:
        return bool(np.shares_memory(x, y, max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
