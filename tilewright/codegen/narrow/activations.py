"""Packing rows of activations as integers, with a scale for each block.

A packed row holds the instruction's words, then a scale for each run, and then an offset for each run. That is what
one unit of a zero point adds to the run's scaled sum or, if all zero points are the middle code, what that code adds.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilewright.ir.dtypes import F32, INT32
from tilewright.ir.grouped import LARGEST_CODE, LEAST_PEAK
from tilewright.ir.weight_format import GROUP_STEP
from tilewright.schedules.narrow.plan import NarrowPlan

from ..builder import Span
from ..contraction.panels import Panels
from ..values import I32, Index, Pointer, Value, element_type, minimum
from ..vectors import Vectors

SCALE, OFFSET = range(2)
"""The floats that a packed row has for each run."""
_ROUNDER = 1.5 * 2.0**F32.fraction_bits
"""Adding this rounds a small float to a whole number, and leaves that in the low bits."""


def row_factor(plan: NarrowPlan, row: Pointer, step: Index, which: int) -> Pointer:
    """Where a packed row has the `SCALE` or the `OFFSET` of the run that begins so many steps in."""
    return row + plan.row_words + which * plan.row_runs + step // plan.product.run


def quantise_rows(vectors: Vectors, plan: NarrowPlan, home: Panels, packed: Panels, lines: Span, depth: Span) -> None:
    fn, product = vectors.fn, plan.product
    elements = product.step_elements
    floats = replace(vectors, lanes=plan.target.vector_bits // F32.bits)
    span = Span(depth.start * elements, minimum(depth.stop * elements, product.depth), product.depth)
    for line in fn.loop(lines.start, lines.stop):
        source, row = home.at(line, 0), packed.at(line, depth.start)
        for start, count in fn.tiles(span, product.quantised_together):
            values = [floats.load(source + start + at, used) for at, used in floats.split(count)]
            values += [floats.zero()] * (-len(values) % (GROUP_STEP // floats.lanes))
            _quantise(floats, plan, values, row, start // elements - depth.start)


def _quantise(floats: Vectors, plan: NarrowPlan, values: list[Value], row: Pointer, step: Index) -> None:
    """Quantise a few blocks, so many steps into a packed row. Their scales share a vector, and so one division."""
    product, lanes, integers = plan.product, floats.lanes, replace(floats, element=I32)
    assert product.groups
    block_vectors, run_vectors = product.block // lanes, product.run * product.step_elements // lanes
    peaks = _peaks(integers, _pieces(values, block_vectors))
    factors = peaks.like(LARGEST_CODE) / peaks
    codes = [
        _rounded(value * factors.shuffle(factors, [number // block_vectors] * lanes))
        for number, value in enumerate(values)
    ]
    for number, unit in enumerate(_pieces(codes, GROUP_STEP // lanes)):
        _store_words(plan, row + step + number * GROUP_STEP // product.step_elements, unit)

    runs, scales = _pieces(codes, run_vectors), peaks * (1 / LARGEST_CODE)
    zero = 1 if product.groups.zeros else product.groups.middle - product.code_shift
    for first, count in floats.split(len(runs)):
        own = scales.shuffle(scales, [(first + lane % count) * run_vectors // block_vectors for lane in range(lanes)])
        floats.store(row_factor(plan, row, step, SCALE) + first, own, count)
        if zero:
            sums = integers.sum_each([reduce(Value.__add__, run) for run in runs[first : first + count]])
            terms = sums.each("sitofp", floats.element) * -zero * own
            floats.store(row_factor(plan, row, step, OFFSET) + first, terms, count)


def _pieces(values: list[Value], size: int) -> list[list[Value]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _peaks(integers: Vectors, blocks: Sequence[Sequence[Value]]) -> Value:
    """Each block's largest magnitude, in a lane. Bits are compared as integers, among which a NaN is the largest."""

    def larger(x: Value, y: Value) -> Value:
        return (x > y).select(x, y)

    sizes = [reduce(larger, (x.each("bitcast", I32) & int(INT32.limits[1]) for x in block)) for block in blocks]
    least = blocks[0][0].like(LEAST_PEAK).each("bitcast", I32)
    return larger(integers.sum_each(sizes, larger), least).each("bitcast", element_type(F32))


def _rounded(value: Value) -> Value:
    return (value + _ROUNDER).each("bitcast", I32) - value.like(_ROUNDER).each("bitcast", I32)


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
