"""A warp's part in `mma.sync`, whose matrices are spread over its lanes as *fragments*.

Operands come as squares of 8 lines by 4 words, in which lane `4 * line + word` holds one word. A product takes four
squares of `a`, down before across, and two of `b`. That lane gets columns `2 * word` and the next, in the rows `line`
and `line + 8`.

The tensor cores multiply no f32. To keep its precision, one is split into *terms* of a narrower type that add up to it.
"""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from llvmlite import ir

from tilewright.ir.dtypes import F16, F32, DType
from tilewright.targets.gpus import TENSOR_INSTRUCTIONS

from ..casts import convert
from ..values import I32, Index, Value, element_type
from .copies import SharedTile
from .thread import Thread

FLOAT = ir.FloatType()

Fragment: TypeAlias = list[Value]
"""One lane's words of an operand, or its four sums."""
Terms: TypeAlias = list[Fragment]
"""The fragments that add up to an operand, the largest first."""


def load_squares(thread: Thread, tile: SharedTile, line: int, k: Index) -> Fragment:
    """Load four squares, which cover 16 lines by 32 bytes. Each group of eight lanes addresses one square."""
    is_turned = tile.feed.layout != "k"
    square_line = thread.lane // 8 % 2 * 8
    square_k = thread.lane // 16 * (16 // tile.feed.size)
    run = thread.lane % 8
    own = tile.moved(square_line, square_k + run) if is_turned else tile.moved(square_line + run, square_k)
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if is_turned else ''}.b16.p3"
    return thread.members(thread.call(name, ir.LiteralStructType([I32] * 4), own.moved(line, k).start))


def load_terms(thread: Thread, tile: SharedTile, line: int, k: Index, count: int = 1) -> Terms:
    """Load four squares as the tensor cores take them. An f32 becomes `count` terms, and any other type is one."""
    words = load_squares(thread, tile, line, k)
    if tile.feed.source.element.dtype != F32:
        return [words]
    return split(thread, [each.convert("bitcast", FLOAT) for each in words], F32, count)


def halves_of(terms: Terms) -> tuple[Terms, Terms]:
    """The two operands `b`, of 8 lines each, that four squares hold."""
    return [each[::2] for each in terms], [each[1::2] for each in terms]


def split(thread: Thread, values: Sequence[Value], dtype: DType, count: int) -> Terms:
    """Split f32 values into terms of tf32, which `F32` stands for, or of halves, of which two share a word."""
    if dtype == F32:
        words = [thread.call("f2tf32.rna", I32, each) for each in values]
    else:
        pairs = zip(values[::2], values[1::2], strict=True)
        words = [thread.compute(f"cvt.rn.{dtype.name}x2.f32 $0, $1, $2;", I32, high, low) for low, high in pairs]
    if count == 1:
        return [words]
    vectors = (each.convert("bitcast", ir.VectorType(element_type(dtype), 4 // dtype.size)) for each in words)
    widened = (convert(each, dtype, F32, thread.fn.module.target) for each in vectors)
    kept = [each.lane(at) for each in widened for at in range(each.lanes)]
    return [words, *split(thread, [x - y for x, y in zip(values, kept, strict=True)], dtype, count - 1)]


def multiply(thread: Thread, dtype: DType, a: Fragment, b: Fragment, sums: Fragment) -> Fragment:
    """Add the product of 16 rows and 8 columns, over 32 bytes of k, to their sums."""
    words = [each.convert("bitcast", ir.VectorType(ir.HalfType(), 2)) if dtype == F16 else each for each in (*a, *b)]
    result = ir.LiteralStructType([element_type(dtype.wide)] * 4)
    return thread.members(thread.call(f"mma.{TENSOR_INSTRUCTIONS[dtype]}", result, *words, *sums))


def multiply_terms(thread: Thread, dtype: DType, steps: Sequence[tuple[Terms, Terms]], sums: Fragment) -> Fragment:
    """Add up the products of several steps along k, leaving out those that are smaller than any operand's last term.

    The smallest come first, since each addition truncates the sum, and loses less while the sum is small.
    """
    orders = max(len(terms) for step in steps for terms in step)
    for order, (a, b) in itertools.product(reversed(range(orders)), steps):
        for i, j in itertools.product(range(len(a)), range(len(b))):
            if i + j == order:
                sums = multiply(thread, dtype, a[i], b[j], sums)
    return sums


def zero_sums(thread: Thread) -> Fragment:
    return [thread.fn.value(FLOAT(0))] * 4
