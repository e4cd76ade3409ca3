"""ONNX's Fourier transforms, as products with a constant matrix. A last axis of 2 holds real and imaginary parts."""

import numpy as np

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.dtypes import F64
from tilewright.ir.errors import GraphError
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import minimum

from ..ops.elementwise import axis_of, convert, each
from ..ops.movement import insert_axes, reshape, swap_axes, take_ranges
from ..ops.products import matmul
from .node import OnnxNode, translates

MAX_LENGTH = 2048
"""The matrix grows with the square of the length."""


@translates("DFT")
def _dft(node: OnnxNode) -> Tensor:
    if node.get("inverse", 0):
        raise GraphError("the inverse transform is not supported")
    x = node[0]
    given = node.get("axis", 1) if node.opset < 20 else node.sizes(2)[0] if node.optional(2) else -2
    if (axis := axis_of(given, x.rank)) == x.rank - 1:
        raise GraphError("its last axis holds the parts of numbers, and cannot be transformed")
    length = node.sizes(1)[0] if node.optional(1) else x.shape[axis]
    return swap_axes(_transformed(swap_axes(x, axis, -2), int(length), bool(node.get("onesided", 0))), axis, -2)


@translates("STFT")
def _stft(node: OnnxNode) -> Tensor:
    signal, (step,), window = node[0], node.sizes(1), node.optional(2)
    signal = insert_axes(signal, [2]) if signal.rank == 2 else signal
    batch, samples, parts = signal.shape
    length = node.sizes(3)[0] if node.optional(3) else window.shape[0] if window else samples
    if step < 1 or not is_at_most(length, samples) or (window and window.shape != (length,)):
        raise GraphError(f"frames of {length} at steps of {step} do not fit the signal {signal} and its window")
    shape = (batch, (samples - length) // step + 1, length, parts)
    frames = loops(shape, lambda b, frame, place, part: at(signal, b, frame * step + place, part))
    if window:
        frames = each(lambda v, weight: v * weight, frames, insert_axes(window, [1]))
    return _transformed(frames, int(length), bool(node.get("onesided", 1)))


def _transformed(x: Tensor, length: int, is_one_sided: bool) -> Tensor:
    """Along the last axis but one. It sums in f64, since sums in f32 would round more than a fast transform."""
    if not 1 <= length <= MAX_LENGTH:
        raise GraphError(f"its length is {length}, and lengths from 1 to {MAX_LENGTH:,} are supported")
    if x.shape[-1] not in (1, 2):
        raise GraphError(f"the last axis of {x} must have 1 part or 2")
    reads, writes = int(minimum(x.shape[-2], length)), length // 2 + 1 if is_one_sided else length
    roots = np.exp(-2j * np.pi * (np.outer(np.arange(reads), np.arange(writes)) % length) / length)
    by_part = np.stack([roots, 1j * roots][: x.shape[-1]], axis=1)
    matrix = np.stack([by_part.real, by_part.imag], axis=-1)
    rows = reshape(convert(take_ranges(x, {x.rank - 2: range(reads)}), F64), (-1, reads * x.shape[-1]))
    y = matmul(rows, Tensor.constant(matrix.reshape(rows.shape[1], -1)))
    return convert(reshape(y, (*x.shape[:-2], *matrix.shape[2:])), x.dtype)
