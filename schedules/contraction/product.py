"""A contraction as one instruction sees it: strided arrays of words.

An operand that does not lie that way is staged first: padded, widened, or interleaved along k. So the loops
around the microkernel know nothing of images, or of types narrower than the sums.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias

from tilewright.ir import expr as ex
from tilewright.ir.contraction import SUM, Axes, Contraction, Types
from tilewright.ir.dtypes import DTYPES, INT32, UINT32, DType
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import Affine, affine, guards, load, offset, pad, substitute
from tilewright.ir.nest import Nest, Stage, axes_for
from tilewright.ir.sizes import greatest, may_exceed, typical
from tilewright.ir.update import Structure, Update
from tilewright.ir.weight_format import WeightFormat
from tilewright.targets.instructions import Instruction
from tilewright.targets.target import CpuTarget

from ..layout import ceil_div

Digits: TypeAlias = tuple[tuple[int, int], ...]
"""An index in mixed radix: each digit's extent and stride, outermost first."""

_COLUMN_SUMS = "column_sums"


@dataclass(frozen=True)
class Access:
    """Where an operand keeps each word, for every axis that it varies with."""

    name: str
    """`a`, `b`, `out`, or its name in the epilogue."""
    home: str
    """The kernel's operand, or the staged copy, that holds it."""
    digits: Mapping[str, Digits]
    dtype: DType
    """The type that it is loaded as. The words of `a` and `b` are moved as if they had the type of the sum."""
    constant: bool = False
    structure: Structure | None = None
    """Set if only one triangle is stored."""
    paired: bool = False
    """Whether it holds complex numbers along k. Two lines are then interleaved, and only an even one is `stride` on."""
    supplied: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The axes whose strides each call supplies: which word of its record, times what. `digits` has the tuned ones."""

    def stride(self, axis: str) -> int:
        """The distance between neighbours within a run."""
        return self.digits[axis][-1][1] if axis in self.digits else 0

    def run(self, axis: str) -> int:
        """How many indices along an axis are evenly spaced."""
        return self.digits[axis][-1][0]

    def is_even(self, *axes: str) -> bool:
        return all(len(self.digits.get(axis, ())) <= 1 for axis in axes)

    def offset(self, axis: str, index: Any) -> Any:
        """The offset of an index along an axis. The index is a Python integer or a value in generated code."""
        total = 0
        for place, (extent, stride) in reversed(list(enumerate(self.digits.get(axis, ())))):
            digit, index = (index % extent, index // extent) if place else (index, 0)
            total = digit * stride + total if stride else total
        return total


@dataclass(frozen=True)
class Triangle:
    """There is work only where the position along the axis `low` is at most that along `high`."""

    low: str
    high: str


@dataclass(frozen=True)
class Overhead:
    """What a kernel does beside its multiply-accumulates, if its operands must be unpacked or its sums scaled."""

    for_column: float = 0
    """The operations in each step along k, for each vector of columns."""
    for_sum: float = 0
    """Likewise for each vector of sums."""
    cycles: float = 0
    """The cycles that one batch takes outside the microkernel."""


@dataclass(frozen=True, eq=False)
class Product:
    extents: Mapping[str, int]
    """The extents of batch, m, n and k. That of k counts words."""
    types: Types
    a: Access
    b: Access
    out: Access
    epilogue: Expr
    extras: tuple[Access, ...]
    stages: tuple[Stage, ...]
    accumulates: bool
    weight_format: WeightFormat | None
    update: Update | None = None
    """Set if alpha and beta finish the sums, in place of the epilogue."""
    triangle: Triangle | None = None
    waiting: Access | None = None
    """How unfinished sums lie in the scratch, if not as the result does."""
    overhead: Overhead = Overhead()

    def instructions(self, target: CpuTarget) -> Mapping[str, Mapping[int, Instruction]]:
        """Those that can multiply it, by name and then by width in bits."""
        return target.instructions(self.types, scalable=True)

    def format_for(self, instruction: Instruction, panel: int) -> WeightFormat:
        """The format of constant weights that an instruction reads from panels of this width."""
        return word_format(instruction, self.types, panel)

    @property
    def parts(self) -> int:
        """How many neighbours along m, or along n, belong to one number."""
        return self.update.number.parts if self.update else 1

    @property
    def solves(self) -> bool:
        return bool(self.update and self.update.solves)

    @property
    def ordered_axis(self) -> str | None:
        """The axis that forms a triangle with k. The result overwrites the other operand, in order along it."""
        sides = (self.triangle.low, self.triangle.high) if self.triangle else ()
        return next(side for side in sides if side != "k") if "k" in sides else None

    def runs_backwards(self, axis: str) -> bool:
        """A solve begins with the results that need the fewest steps along k, and a product ends with them."""
        if not self.triangle or not self.ordered_axis or axis not in ("k", self.ordered_axis):
            return False
        return (self.triangle.low == "k") != self.solves

    def slope(self, axis: str) -> int:
        """Whether the work grows (1) or shrinks (-1) along an axis, or stays the same (0)."""
        return (axis == self.triangle.high) - (axis == self.triangle.low) if self.triangle else 0

    def diagonal_steps(self, tile_m: int, tile_n: int) -> int:
        """The steps along k that a tile's square of the diagonal takes. Blocks along k are multiples of it."""
        return {"m": tile_m, "n": tile_n}[self.ordered_axis] // self.parts if self.ordered_axis else 1

    def depth_unit(self, tile_m: int, tile_n: int) -> int:
        """What blocks along k must be multiples of, whatever the microkernel is."""
        return self.diagonal_steps(tile_m, tile_n)

    @property
    def dtype(self) -> DType:
        """The type of the sums, which are as wide as the words."""
        return self.types.sum

    @property
    def work(self) -> int:
        """The floating-point operations that would take about as long. It decides how many threads are worthwhile."""
        return 2 * math.prod(self.extents.values())

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (self.a, self.b, *self.extras, self.out)

    @property
    def has_epilogue(self) -> bool:
        return self.epilogue.op != "load"

    @property
    def sum(self) -> Expr:
        """What the epilogue calls the sum."""
        return ex.symbol(SUM, self.dtype)

    @cached_property
    def corrected_sum(self) -> Expr:
        """The epilogue's last value that is the sum plus terms of its column alone, such as a bias."""
        by_row = {SUM, *(each.name for each in self.extras if "m" in each.digits)}
        order, last = ex.nodes(self.epilogue), self.sum
        while len(readers := [each for each in order if last in each.arguments]) == 1:
            (step,) = readers
            is_addition = step.op in ("add", "sub") and step.arguments[0] is last
            if not is_addition or any(each.name in by_row for each in ex.loads(step.arguments[1])):
                break
            last = step
        return last

    @property
    def changes_type(self) -> bool:
        """Whether the result, or an input of the epilogue, has another type than the sums."""
        return any(each.dtype != self.dtype for each in (*self.extras, self.out))

    @property
    def is_scattered(self) -> bool:
        """Whether `a` is a window on an image. Then it can only be broadcast from where it lies."""
        return not self.a.is_even("m", "k")

    def nbytes(self, access: Access) -> int:
        """The size of one batch of an operand."""
        words = math.prod(self.extents[axis] for axis in access.digits if axis != "batch")
        if access is self.a and self.is_scattered:  # Its windows overlap.
            words = min(words, 1 + sum(access.offset(axis, self.extents[axis] - 1) for axis in "mk"))
        return words * access.dtype.size // (self.parts if access is self.out else 1)

    def is_dense(self, access: Access, axis: str) -> bool:
        """Whether one vector load reads neighbours along `axis`."""
        return access.stride(axis) == 1 or self.extents[axis] == 1


@lru_cache(maxsize=256)
def product_of(contraction: Contraction, instruction: Instruction) -> Product:
    types = contraction.types
    element = instruction.element or types.sum
    words = _Words(contraction, instruction.group(types.sum))
    shift = instruction.shift(types.a)
    a, a_stages = words.operand("a", "m", types.a if instruction.takes_bytes else element, shift != 0)
    b, b_stages = words.operand("b", "n", element, False)
    stages, extras, epilogue = [*a_stages, *b_stages], list(contraction.extras), contraction.epilogue
    if shift:  # That adds a multiple of a column's sum to each result, so the epilogue first takes this out again.
        kept = [each for each in (*contraction.batch, *contraction.n) if each in contraction.b.axes] or [*contraction.n]
        total = shift * ex.reduce("sum", ex.cast(contraction.b, INT32), *contraction.k)
        stages.append(_stage(_COLUMN_SUMS, contraction.b, kept, total))
        extras.append(load(stages[-1].copy, *kept))
        sums = ex.symbol(SUM, INT32)
        epilogue = substitute(epilogue, {sums: sums - ex.symbol(_COLUMN_SUMS, INT32)})
    return Product(
        extents={role: math.prod(each.extent for each in axes) for role, axes in words.roles.items()},
        types=types,
        a=a,
        b=b,
        out=words.access("out", contraction.out, types.result, ("m", "n")),
        epilogue=epilogue,
        extras=tuple(words.access(each.name, each, each.dtype, ()) for each in extras),
        stages=tuple(stages),
        accumulates=contraction.accumulates,
        weight_format=contraction.weight_format,
    )


def word_format(instruction: Instruction, types: Types, panel: int) -> WeightFormat:
    """The format of weights that an instruction reads from panels of this width."""
    return WeightFormat(instruction.element or types.sum, instruction.group(types.sum), panel)


def in_words(contraction: Contraction, name: str, line: str, group: int) -> tuple[Access, list[Stage]]:
    """An operand as words that each hold `group` of its own elements, and any copy that this takes."""
    return _Words(contraction, group).operand(name, line, getattr(contraction, name).dtype, False)


class _Words:
    """The contraction with its last axis along k counted in words of `group` elements."""

    def __init__(self, contraction: Contraction, group: int) -> None:
        self._contraction, self._group = contraction, group
        self._last = contraction.k[-1]
        self._word = ex.axis(self._last.name, ceil_div(self._last.extent, group))
        self.roles = {**contraction.roles, "k": (*contraction.k[:-1], self._word)}

    def access(self, name: str, element: Expr, dtype: DType, own: Sequence[str]) -> Access:
        """Where a load finds its words. It has digits for the roles that it varies with, and for all its `own`."""
        form, found = offset(element), {}
        for role, axes in self.roles.items():
            digits: list[tuple[int, int]] = []
            for extent, stride in ((each.extent, form.coefficient(each)) for each in axes if each.extent != 1):
                merges = digits and digits[-1][1] == extent * stride
                digits.append((extent * digits.pop()[0] if merges else extent, stride))
            if any(stride for _, stride in digits) or role in own:
                found[role] = tuple(digits) or ((1, 1),)
        return Access(name, element.name, found, dtype, element.operand.constant)

    def operand(self, name: str, line: str, dtype: DType, is_shifted: bool) -> tuple[Access, list[Stage]]:
        """`a` or `b` as words of `dtype`: where it lies if the microkernel can read it there, or else a staged copy."""
        element: Expr = getattr(self._contraction, name)
        word_type = self._contraction.types.sum
        viewed = self._viewed(element) if element.dtype == dtype else None
        if viewed and not is_shifted and not guards(viewed):
            access = self.access(name, viewed, word_type, (line, "k"))
            is_dense = 1 in (access.stride(line), access.stride("k"))
            if (access.is_even(line, "k") and is_dense) or (name == "a" and access.stride("k") == 1):
                return access, []

        fill = self._contraction.fill if name == "a" else None

        def word(moved: Expr) -> Expr:
            whole = viewed and self._viewed(moved)
            value = self._filled(whole, fill) if whole else self._gathered(moved, dtype, fill)
            return value ^ 0x80808080 if is_shifted else value

        stage, staged = self._staged(f"{name}_words", element, self.roles[line], word)
        return self.access(name, staged, word_type, (line, "k")), [stage]

    def _viewed(self, element: Expr) -> Expr | None:
        """The load of a whole word, if the operand holds words already."""
        if self._group == 1:
            return element
        # Trailing dimensions of one element, as in a filter of one tap, do not separate a word's elements.
        operand, indices = element.operand, list(element.arguments)
        while len(indices) > 1 and operand.shape[-1] == 1 and affine(indices[-1]) == Affine():
            operand, indices = replace(operand, shape=operand.shape[:-1]), indices[:-1]
        form = affine(indices[-1])
        steps = [operand.shape[-1], self._last.extent, *(c for atom, c in form.terms if atom is not self._last)]
        if form.coefficient(self._last) != 1 or any(step % self._group for step in steps):
            return None
        index = substitute(indices[-1], {self._last: self._group * self._word}) // self._group
        shape = (*operand.shape[:-1], operand.shape[-1] // self._group)
        return load(replace(operand, shape=shape, dtype=UINT32), *indices[:-1], index)

    def _staged(self, name: str, element: Expr, lines: Axes, word: Callable[[Expr], Expr]) -> tuple[Stage, Expr]:
        """A copy of an operand in words, and the load that reads it. `word` makes a word from the load of an element.

        A dimension that a window slides along stays one dimension, so the copy is no larger than the image.
        """
        windows: dict[Expr, Expr] = {}
        indices, places, taken = list(element.arguments), [], set()
        for dimension, form in enumerate(map(affine, indices)):
            axes = [atom for atom, _ in form.terms]
            if set(axes) & set(lines) and set(axes) & set(self._contraction.k):
                position = Affine(form.terms)
                place = ex.axis(f"window{dimension}", position.bounds[1] + 1)
                windows[place], indices[dimension] = position.expr, place + form.constant
                places.append(place)
                taken.update(axes)
            else:
                places += [each for each in lines if each in axes and each not in places]
        depth = [each for each in self.roles["k"] if each not in taken]
        form = offset(element)
        # The copy keeps the order of the original, so that making it needs no transposition.
        line_stride = form.coefficient(places[-1] if places else lines[-1])
        along_lines = not windows and 0 < typical(line_stride) < typical(form.coefficient(self._last))
        batch = [each for each in self.roles["batch"] if each in element.axes]
        order = [*batch, *depth, *places] if along_lines else [*batch, *places, *depth]

        element = load(element.operand, *indices)
        stage = _stage(name, element, order, word(element))
        return stage, load(stage.copy, *(windows.get(each, each) for each in order))

    def _filled(self, word: Expr, fill: Expr | None) -> Expr:
        """The load of a whole word, all of whose elements are `fill` outside the operand."""
        if not fill or self._group == 1:
            return _padded(word, fill)
        ones = sum(1 << place * fill.dtype.bits for place in range(self._group))
        return pad(word, _as_word(fill) * ones)

    def _gathered(self, element: Expr, dtype: DType, fill: Expr | None) -> Expr:
        """A word, put together from its elements. Those beyond the end of k are zero."""
        if self._group == 1:
            return ex.cast(_padded(element, fill), dtype)
        parts = []
        for place in range(min(self._group, greatest(self._last.extent))):
            index = self._group * self._word + place
            part = _as_word(ex.cast(_padded(substitute(element, {self._last: index}), fill), dtype))
            ends_with_k = (self._last, self._last.extent) in zip(element.arguments, element.operand.shape, strict=True)
            if may_exceed(affine(index).bounds[1], self._last.extent - 1) and (fill or not ends_with_k):
                part = ex.where(index < self._last.extent, part, 0)
            parts.append(part)
        return _joined(parts, dtype)


def word_of(elements: Sequence[Expr]) -> Expr:
    """The word that holds these elements, the first in its low bits."""
    return _joined([_as_word(each) for each in elements], elements[0].dtype)


def _joined(parts: Sequence[Expr], dtype: DType) -> Expr:
    moved = (ex.apply("shl", part, place * dtype.bits) if place else part for place, part in enumerate(parts))
    return reduce(lambda word, part: word | part, moved)


def _padded(element: Expr, fill: Expr | None) -> Expr:
    return pad(element, fill) if fill else element


def _as_word(element: Expr) -> Expr:
    """A word whose low bits are those of an element, and whose other bits are zero."""
    return ex.cast(ex.bits(element, DTYPES[f"uint{element.dtype.bits}"]), UINT32)


def _stage(name: str, element: Expr, order: Sequence[Expr], value: Expr) -> Stage:
    """A copy with these axes, made from the operand that `element` loads."""
    axes = axes_for([each.extent for each in order])
    # A nest's axes have fixed names, so the contraction's, which may be the same, are set aside first.
    aside = {
        each: ex.axis(f"_{each.name}", each.extent)
        for node in ex.nodes(value)
        if node.op == "sum"
        for each in node.detail
    }
    return Stage.of(name, element.operand, Nest(axes, substitute(value, aside | dict(zip(order, axes, strict=True)))))
