"""Linalg's structured operations. Named or generic, each is a region in a loop nest, with a map for each operand."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from tilewright.ir.assumptions import are_equal, is_at_most
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, constant, loads, reduce, symbol, where, widened
from tilewright.ir.formula import Formula, at, fresh
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import affine, substitute
from tilewright.ir.sizes import is_fixed

from ..ops import layers
from ..ops.elementwise import combined, convert
from ..ops.movement import reshape, take_ranges, transpose
from ..ops.products import contract
from ..ops.slices import Run
from .maps import affine_results, as_kind
from .scalars import as_reduction, run_region
from .step import Padding, Step, translates


def is_structured(op: Any) -> bool:
    return bool(op.name.startswith("linalg.") and len(op.regions) == 1 and linalg.get_indexing_maps(op) is not None)


@translates("linalg.softmax")
def _softmax(step: Step) -> Tensor:
    return layers.softmax(step[0], step.integer("dimension"))


@dataclass(frozen=True)
class _Access:
    tensor: Tensor
    indices: Sequence[Expr]

    @property
    def element(self) -> Expr:
        return at(self.tensor, *self.indices)

    @property
    def is_plain(self) -> bool:
        return all(index.op == "axis" for index in self.indices)


def structured(step: Step) -> Sequence[Tensor | None]:
    """On memrefs, it gives what is to be written to its outputs."""
    maps = [each.value for each in linalg.get_indexing_maps(step.op)]
    count = len(list(step.block.operations)[-1].operands)
    are_used = [any(each.uses) for each in step.op.results] or [True] * count
    sizes = [
        (dimension.position, size)
        for tensor, map_ in zip(step.all, maps, strict=True)
        for result, size in zip(map_.results, tensor.shape, strict=True)
        if (dimension := as_kind(ir.AffineDimExpr, result)) is not None
    ]
    extents = dict(sizes)
    if not all(is_fixed(size, extents[loop]) or are_equal(size, extents[loop]) for loop, size in sizes):
        raise GraphError("its operands give one loop different lengths")
    if 0 in extents.values():
        return step.all[-count:]
    axes = [fresh(extents[place]) for place in range(maps[0].n_dims)]
    accesses = [_Access(x, affine_results(map_, axes)) for x, map_ in zip(step.all, maps, strict=True)]
    for access in accesses:
        for index, size in zip(access.indices, access.tensor.shape, strict=True):
            low, high = affine(index).bounds
            if not (is_at_most(0, low) and is_at_most(high + 1, size)):
                raise GraphError(f"its loops run beyond {access.tensor}")
    inputs, outputs = accesses[:-count], accesses[-count:]
    totals = {widened(symbol(f"total{place}", x.tensor.dtype)): x for place, x in enumerate(outputs)}
    values = dict(zip(totals, run_region(step, [*(x.element for x in inputs), *totals], axes), strict=True))
    nest = _Nest(step, axes, inputs, totals, values)
    return [nest.result(total) if is_used else None for total, is_used in zip(totals, are_used, strict=True)]


@dataclass(frozen=True)
class _Nest:
    step: Step
    axes: Sequence[Expr]
    inputs: Sequence[_Access]
    outputs: dict[Expr, _Access]
    """Each output, keyed by the symbol that stands for its running value in the region."""
    values: dict[Expr, Expr]
    """For each of those symbols, the value that the region yields for it."""

    def result(self, total: Expr) -> Tensor:
        out, value = self.outputs[total], self.values[total]
        kept = [x if x.op == "axis" else fresh(1) for x in out.indices]
        if len(set(kept)) < len(kept) or tuple(x.extent for x in kept) != out.tensor.shape:
            raise GraphError("the map of a result must name each of its loops once")
        over = [x for x in self.axes if x not in kept and x.extent != 1]

        def tensor(element: Expr) -> Tensor:
            element = substitute(element, {x: constant(0, x.dtype) for x in element.axes if x.extent == 1})
            return Tensor(Formula(tuple(kept), element).node(), out.tensor.shape)

        found = as_reduction(value, total)
        is_summed = len(self.axes) > len(out.indices)
        if is_summed and found and found[0] == "sum" and (sums := self._products(found[1], out)):
            return combined("sum", sums, out.tensor)
        if not over:
            starts = {own: widened(x.element) for own, x in self.outputs.items()}
            return tensor(cast(substitute(value, starts), out.tensor.dtype))
        if found and not self._carries(found[1]):
            return combined(found[0], tensor(reduce(*found, *over)), out.tensor)
        if len(over) == 1 and (position := self._position_of_extreme(total, over[0])):
            return tensor(position)
        raise GraphError("its reduction is not a sum, a product, a maximum, a minimum or the position of one")

    def _carries(self, term: Expr) -> bool:
        """Whether a term reads the running value of any output, so that the order of the terms would matter."""
        return any(load in loads(total) for load in loads(term) for total in self.outputs)

    def _position_of_extreme(self, total: Expr, over: Expr) -> Expr | None:
        """Recognise an argmax or an argmin: an index that is replaced whenever another output strictly improves."""
        value = self.values[total]
        for best, start in self.outputs.items():
            name, term = as_reduction(self.values[best], best) or ("", best)
            if name not in ("max", "min") or self._carries(term):
                continue
            improves = Expr.__lt__ if name == "max" else Expr.__gt__
            if value is where(improves(best, term), cast(over, total.dtype), total):
                other = fresh(over.extent)
                extreme = reduce(name, substitute(term, {over: other}), other)
                first = reduce(
                    "min", where(apply("eq", term, extreme) | apply("ne", term, term), over, over.extent), over
                )
                is_kept = apply("eq", extreme, extreme) & apply("not", improves(widened(start.element), extreme))
                return where(is_kept, self.outputs[total].element, cast(first, total.dtype))
        return None

    def _products(self, term: Expr, out: _Access) -> Tensor | None:
        """The sums of a term that multiplies two inputs, if they are a contraction or a convolution."""
        factors = {cast(widened(x.element), term.dtype): x for x in self.inputs}
        if term.op != "mul" or not all(x in factors for x in term.arguments) or not out.is_plain:
            return None
        a, b = (factors[x] for x in term.arguments)
        if {x for x in self.axes if x.extent != 1} - term.axes:
            return None
        if a.is_plain and b.is_plain and set(out.indices) <= {*a.indices, *b.indices}:
            left, right, result = (
                "".join(string.ascii_letters[self.axes.index(i)] for i in x.indices) for x in (a, b, out)
            )
            return contract(f"{left},{right}->{result}", a.tensor, b.tensor, term.dtype)
        return self._convolution(*((b, a) if a.is_plain else (a, b)), out, term)

    def _convolution(self, x: _Access, w: _Access, out: _Access, term: Expr) -> Tensor | None:
        """The sums as a convolution, if each index of `x` is an axis or is `stride * place + dilation * tap`."""
        spatial = [axis for axis, index in enumerate(x.indices) if index.op != "axis"]
        places, taps, strides, dilations = list[Expr](), list[Expr](), list[int](), list[int]()
        for index in (x.indices[axis] for axis in spatial):
            own, tap = ([each for each in index.axes if each in side.indices] for side in (out, w))
            if len(own) != 1 or len(tap) != 1 or len(index.axes) != 2 or own == tap:
                return None
            form = affine(index)
            if form.constant or not form.is_plain or any(step < 1 for _, step in form.terms):
                return None
            places, taps = places + own, taps + tap
            strides.append(form.coefficient(own[0]) or 1)
            dilations.append(form.coefficient(tap[0]) or 1)
        plain = [index for index in x.indices if index.op == "axis"]
        images, groups, depth = (
            [each for each in plain if (each in w.indices, each in out.indices) == role]
            for role in ((False, True), (True, True), (True, False))
        )
        filters = [each for each in out.indices if each in w.indices and each not in plain]
        roles = [*images, *groups, *depth, *filters, *places, *taps]
        if not w.is_plain or not 0 < len(spatial) <= 2 or sorted(map(id, roles)) != sorted(map(id, self.axes)):
            return None
        if len(w.indices) != len(groups + filters + depth + taps) or len(plain) != len(images + groups + depth):
            return None

        none = Padding(x.tensor, *[[0] * x.tensor.rank] * 2)
        padding = self.step.zero_padded.get(x.tensor, none)
        padding = padding if all(padding.source.shape[x.indices.index(i)] == i.extent for i in plain) else none
        before, after = ([widths[axis] for axis in spatial] for widths in (padding.before, padding.after))
        image = _grouped(_Access(padding.source, x.indices), images, groups + depth, *([x.indices[i]] for i in spatial))
        weights = _grouped(w, groups + filters, depth, *([each] for each in taps))
        if not (image.dtype == weights.dtype and image.dtype.wide == term.dtype):
            image, weights = convert(image, term.dtype), convert(weights, term.dtype)
        if not layers.can_convolve(image.dtype):
            return None
        window = layers.Window(weights.shape[2:], strides, dilations, before, after)
        y = layers.convolve(image, weights, window, math.prod(each.extent for each in groups), wide=True)
        y = take_ranges(y, {2 + place: Run(0, each.extent) for place, each in enumerate(places)})
        order = [*images, *groups, *filters, *places]
        return transpose(reshape(y, [each.extent for each in order]), list(map(order.index, out.indices)))


def _grouped(access: _Access, *groups: Sequence[Expr]) -> Tensor:
    """The operand, transposed and reshaped to have one dimension for each group of its indices."""
    order = [[access.indices.index(index) for index in group] for group in groups]
    moved = transpose(access.tensor, [axis for group in order for axis in group])
    return reshape(moved, [math.prod(access.tensor.shape[axis] for axis in group) for group in order])
