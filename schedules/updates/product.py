"""An update as a product of real words, which the contraction's plan and generator take like any other.

A complex product is planned as a real one with twice the rows and twice the columns: the real and imaginary parts of
a line of `a` or `b` are neighbouring lines. Each square of four sums then gives one number. So no operand is expanded
or copied for being complex, and conjugation only changes signs when the four are combined.
"""

from dataclasses import replace
from functools import lru_cache

from tilewright.ir.contraction import SUM, Types
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import symbol
from tilewright.ir.update import CALL, CALL_OFFSETS, SLOTS, Matrix, Update, Use

from ..contraction.product import Access, Product, Triangle


@lru_cache(maxsize=256)
def update_product(update: Update) -> Product:
    part, unpadded = update.number.part, replace(update.out.matrix, leading=update.out.matrix.columns)
    return Product(
        extents=_extents(update),
        types=Types.usual(part),
        a=_access(update, "a", update.a, "mk"),
        b=_access(update, "b", update.b, "kn"),
        out=_access(update, "out", update.out, "mn"),
        epilogue=symbol(SUM, part),
        extras=(Access(CALL, CALL, {}, part),),
        stages=(),
        accumulates=False,
        weight_format=None,
        update=update,
        triangle=_triangle(update),
        waiting=_access(update, "out", replace(update.out, matrix=unpadded), "mn"),
    )


def is_vector(matrix: Matrix) -> bool:
    """Whether it is one column. The product sees its elements side by side, where they are gathered if need be."""
    return matrix.columns == 1 and matrix.rows > 1


def call_word(field: str, matrix: Matrix) -> int:
    """Which int64 of the call's record holds one of a matrix's strides."""
    return CALL_OFFSETS[field] // INT64.size + SLOTS.index(matrix.name)


def _extents(update: Update) -> dict[str, int]:
    return {
        axis: extent * (update.number.parts if axis in ("m", "n") else 1) for axis, extent in update.extents.items()
    }


def _access(update: Update, name: str, use: Use, axes: str) -> Access:
    """`axes` are those of the rows and of the columns, as the product sees the matrix."""
    matrix, parts, extents = use.matrix, update.number.parts, _extents(update)
    down, across = (axes[1], axes[0]) if use.transposed else (axes[0], axes[1])
    # A step along k passes a whole number, and a step along m or n only one of its parts.
    words_per_step = {"m": 1, "n": 1, "k": parts, "batch": parts}
    is_strided = matrix.rows > 1 and matrix.columns > 1
    strides = {down: matrix.leading if is_strided else 1, across: 1}
    supplied = {down: (call_word("leading", matrix), words_per_step[down])} if is_strided else {}
    if update.batch > 1:
        strides["batch"] = matrix.rows * matrix.leading
        supplied["batch"] = (call_word("batch_strides", matrix), parts)
    digits = {axis: ((extents[axis], stride * words_per_step[axis]),) for axis, stride in strides.items()}
    is_paired = parts == 2 and "k" in axes and strides["k"] == 1
    return Access(
        name, matrix.name, digits, update.number.part, structure=matrix.structure, paired=is_paired, supplied=supplied
    )


def _triangle(update: Update) -> Triangle | None:
    for use, (rows, columns) in ((update.out, "mn"), (update.a, "mk"), (update.b, "kn")):
        structure = use.matrix.structure
        if structure and (use is update.out or not structure.is_mirrored):
            is_upper = structure.upper != use.transposed
            return Triangle(low=rows, high=columns) if is_upper else Triangle(low=columns, high=rows)
    return None
