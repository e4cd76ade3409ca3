"""A block program's expressions, for one vector of points along one axis."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from llvmlite import ir

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import Expr, nodes
from tilewright.ir.indexing import Affine, affine, guards, offset

from ..elementwise import compute, constant, same_width
from ..kernel import Frame
from ..values import I8, I64, PTR, VOID, Index, Pointer, Value, call, constant_vector, mangle


def conditions(*roots: Expr) -> Iterator[tuple[Expr, list[Affine]]]:
    """Yield each load, and each comparison that masks one, with the affine forms that are >= 0 where it passes."""
    for node in nodes(*roots):
        if node.op == "load":
            below = (Affine.sum([(index, -1), (Affine((), size - 1), 1)]) for index, size in guards(node))
            yield node, [*(index for index, _ in guards(node)), *below]
        elif node.op == "where" and node.arguments[1].op == "load":
            yield from comparisons(node.arguments[0])


def comparisons(mask: Expr) -> Iterator[tuple[Expr, list[Affine]]]:
    """Yield the integer comparisons that a mask is a conjunction of, each with its form as in `conditions`."""
    if mask.op == "and":
        yield from (each for part in mask.arguments for each in comparisons(part))
    elif mask.op in ("lt", "le") and mask.arguments[0].dtype == INT64:
        low, high = map(affine, mask.arguments)
        yield mask, [Affine.sum([(high, 1), (low, -1), (Affine((), mask.op == "lt"), -1)])]


@dataclass(frozen=True)
class Lanes:
    """One vector of points in a block, at which expressions are emitted and then remembered.

    A value has `count` lanes if it depends on the axis `along`, and otherwise one.
    """

    frame: Frame
    places: Mapping[Expr, Index]
    along: Expr | None = None
    count: int = 1
    used: Value | None = None
    """The mask of the lanes that lie within the block, or None if all of them do."""
    holding: Collection[Expr] = ()
    """Comparisons that are known to be true here, and loads that are known to be in bounds."""
    known: ChainMap[Expr, Value] = field(default_factory=ChainMap)

    def at(self, axis: Expr, index: Index) -> "Lanes":
        return replace(self, places={**self.places, axis: index}, known=self.known.new_child())

    def hoist(self, axis: Expr, *roots: Expr) -> None:
        """Emit now whatever does not depend on `axis`, so that the loop along it need not."""
        for node in nodes(*roots):
            if axis not in node.axes:
                self.of(node)

    def of(self, node: Expr) -> Value:
        if node not in self.known:
            self.known[node] = self._compute(node)
        return self.known[node]

    def first(self, form: Affine) -> Index:
        """Return an affine form's value in the first lane."""
        terms = (self.places.get(x, 0) if x.op == "axis" else self.of(x).lane(0) for x, _ in form.terms)
        return sum((value * step for value, (_, step) in zip(terms, form.terms, strict=True)), form.constant)

    def store(self, target: Expr, value: Value, mask: Expr | None = None) -> None:
        value = (value.each("zext", I8) if target.dtype == BOOL else value).spread(self.count)
        allowed = self._allowed(target, self.count, None if not mask or self._holds(mask) else self.of(mask))
        place = self._place(target, self.count)
        if isinstance(place, Pointer) and not allowed:
            place.store(value)
            return
        flags = allowed or constant(self.frame.fn, 1, BOOL).spread(self.count)
        name, address = self._masked("store", "scatter", value, place)
        call(value.builder, name, VOID, [value.raw, address, flags.raw])

    def _compute(self, node: Expr) -> Value:
        fn = self.frame.fn
        if node.op == "axis":
            steps = fn.value(constant_vector(I64, tuple(range(self.count if node is self.along else 1))))
            return fn.index(self.places.get(node, 0)).splat(steps.lanes) + steps
        if node.op == "load":
            loaded = self._load(node)
            return ~loaded.equals(0) if node.dtype == BOOL else loaded
        if node in self.holding:
            return constant(fn, 1, BOOL)
        if node.op == "add" and node.dtype.is_real:
            left, right = node.arguments
            product, addend = (left, right) if left.op == "mul" else (right, left)
            if product.op == "mul":
                return Value.multiply_add(*same_width(*map(self.of, (*product.arguments, addend))))
        return compute(fn, node, list(map(self.of, node.arguments)))

    def _holds(self, mask: Expr) -> bool:
        return all(map(self._holds, mask.arguments)) if mask.op == "and" else mask in self.holding

    def _load(self, node: Expr) -> Value:
        count = self.count if self.along in node.axes else 1
        allowed = self._allowed(node, count)
        place = self._place(node, count)
        if isinstance(place, Pointer) and not allowed:
            return place.load(count)
        zeros = self.frame.fn.zeros(self.frame.pointer(node.name, node.dtype).element, count)
        flags = allowed or constant(self.frame.fn, 1, BOOL).spread(count)
        name, address = self._masked("load", "gather", zeros, place)
        return call(zeros.builder, name, zeros.type, [address, flags.raw, zeros.raw])

    def is_even(self, form: Affine, along: Expr | None) -> bool:
        """Whether a form changes by the same amount at every step along an axis."""
        return all(atom is along or along not in atom.axes for atom, _ in form.terms)

    def _place(self, element: Expr, count: int) -> Pointer | Value:
        """Return a pointer to the first lane's element if the lanes are dense, and otherwise a vector of addresses."""
        form = offset(element)
        start = self.frame.pointer(element.name, element.dtype)
        if count == 1 or (self.along and self.is_even(form, self.along) and form.coefficient(self.along) == 1):
            return start + self.first(form)
        distances = self.of(form.expr).spread(count) * element.dtype.size
        # llvmlite cannot spell an address computation on vectors.
        addresses = start.address.convert("ptrtoint", I64).splat(count) + distances
        return addresses.convert("inttoptr", ir.VectorType(PTR, count))

    def _allowed(self, element: Expr, count: int, mask: Value | None = None) -> Value | None:
        """Return the mask of the lanes that may touch memory, or None if all may."""
        flags = [each for each in (mask, self.used if count == self.count else None) if each]
        if element not in self.holding:
            for index, size in guards(element):
                flags += [self.of(index.expr) >= 0, self.of(index.expr) < size]
        allowed = None
        for each in flags:
            allowed = allowed & each.spread(count) if allowed else each.spread(count)
        return allowed

    def _masked(self, dense: str, scattered: str, value: Value, place: Pointer | Value) -> tuple[str, object]:
        if isinstance(place, Pointer):
            return f"llvm.masked.{dense}.{mangle(value.type)}.p0", place.address.raw
        return f"llvm.masked.{scattered}.{mangle(value.type)}.v{value.lanes}p0", place.raw
