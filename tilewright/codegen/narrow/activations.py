"""Packing rows of activations as integers, with a scale for each block.

A packed row holds the instruction's words, and then two floats for each run: the scale, and what one unit of a zero
point adds to the run's scaled sum. Where all zero points are the middle code, the second float is that whole term.
"""

from collections.abc import Sequence
from functools import reduce

from tilewright.ir.dtypes import F32, INT32
from tilewright.ir.grouped import LARGEST_CODE, LEAST_PEAK
from tilewright.ir.weight_format import GROUP_STEP
from tilewright.schedules.narrow.plan import ROW_FACTORS, NarrowPlan

from ..builder import Span
from ..contraction.panels import Panels
from ..values import I32, Index, Pointer, Value, element_type, minimum
from ..vectors import Vectors

_ROUNDER = 1.5 * 2.0**F32.fraction_bits
"""Adding this rounds a small float to a whole number, and leaves that in the low bits."""


def row_factors(plan: NarrowPlan, row: Pointer, step: Index) -> Pointer:
    """Where a packed row has the floats of the run that begins so many steps into it."""
    return row + plan.row_words + step // plan.product.run * ROW_FACTORS


def quantise_rows(vectors: Vectors, plan: NarrowPlan, home: Panels, packed: Panels, lines: Span, depth: Span) -> None:
    fn, product = vectors.fn, plan.product
    elements = product.step_elements
    floats = Vectors(fn, vectors.element, plan.target.vector_bits // F32.bits)
    span = Span(depth.start * elements, minimum(depth.stop * elements, product.depth), product.depth)
    for line in fn.loop(lines.start, lines.stop):
        source, row = home.at(line, 0), packed.at(line, depth.start)
        for start, count in fn.tiles(span, product.block):
            step = start // elements - depth.start
            values = [floats.load(source + start + at, used) for at, used in floats.split(count)]
            _quantise_block(floats, plan, values, row + step, row_factors(plan, row, step))


def _quantise_block(floats: Vectors, plan: NarrowPlan, values: list[Value], words: Pointer, factors: Pointer) -> None:
    """Zeros stand in for the values beyond the end of k."""
    product, lanes = plan.product, floats.lanes
    assert product.groups
    peak = _peak(values)
    factor, scale = (peak.like(LARGEST_CODE) / peak).spread(lanes), peak * (1 / LARGEST_CODE)
    rounder = values[0].like(_ROUNDER).each("bitcast", I32)
    codes = [(each * factor + _ROUNDER).each("bitcast", I32) - rounder for each in values]
    codes += [codes[0].like(0)] * (-len(codes) % (GROUP_STEP // lanes))

    for at in range(0, len(codes) * lanes, GROUP_STEP):
        _store_words(plan, words + at // product.step_elements, codes[at // lanes :][: GROUP_STEP // lanes])
    zero = 1 if product.groups.zeros else product.groups.middle - product.code_shift
    run_vectors = product.run * product.step_elements // lanes
    for run, first in enumerate(range(0, len(codes), run_vectors)):
        (factors + run * ROW_FACTORS).store(scale)
        if zero:
            total = reduce(Value.__add__, codes[first : first + run_vectors]).folded(Value.__add__)
            (factors + run * ROW_FACTORS + 1).store((total * -zero).each("sitofp", floats.element) * scale)


def _peak(values: Sequence[Value]) -> Value:
    """The largest magnitude, in one lane. Bits are compared as integers, among which a NaN is the largest."""

    def larger(x: Value, y: Value) -> Value:
        return (x > y).select(x, y)

    sizes = [each.each("bitcast", I32) & int(INT32.limits[1]) for each in values]
    least = values[0].like(LEAST_PEAK).each("bitcast", I32)
    return reduce(larger, sizes, least).folded(larger).each("bitcast", element_type(F32))


def _store_words(plan: NarrowPlan, words: Pointer, codes: Sequence[Value]) -> None:
    """Store `GROUP_STEP` codes, each where the weight that it meets lies once that is unpacked."""
    product = plan.product
    while len(codes) > 1:
        codes = [low.shuffle(high, range(2 * low.lanes)) for low, high in zip(codes[::2], codes[1::2], strict=True)]
    element = plan.instruction.element
    narrow = codes[0].each("trunc", element_type(element)) if element else codes[0]
    steps, elements = product.word_steps, product.step_elements
    order = [
        first + element * steps + place
        for first in range(0, GROUP_STEP, steps * elements)
        for place in range(steps)
        for element in range(elements)
    ]
    words.store(narrow.shuffle(narrow, order))
