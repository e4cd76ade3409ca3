"""Alpha and beta, and arithmetic on vectors of complex numbers, whose two parts lie in neighbouring lanes."""

from __future__ import annotations

from tilewright.ir.update import CALL_OFFSETS, Kind
from tilewright.schedules.contraction.product import Product

from ..values import Pointer, Value
from ..vectors import Vectors


class Scalar:
    """A number that is known only at run time, and that multiplies whole vectors."""

    def __init__(self, vectors: Vectors, real: Value, imaginary: Value | None = None) -> None:
        self.vectors, self.real, self.imaginary = vectors, real, imaginary
        self._real = real.splat(vectors.lanes)
        self._cross = imaginary and imaginary.splat(vectors.lanes) * vectors.repeating(-1, 1)

    @staticmethod
    def of_call(vectors: Vectors, product: Product, call: Pointer, name: str) -> Scalar:
        """`alpha` or `beta`. Both are real where the result is Hermitian."""
        first, structure = call + CALL_OFFSETS[name] // product.dtype.size, product.out.structure
        is_complex = product.parts == 2 and not (structure and structure.kind is Kind.HERMITIAN)
        return Scalar(vectors, first.load(), (first + 1).load() if is_complex else None)

    @staticmethod
    def known(vectors: Vectors, number: float) -> Scalar:
        return Scalar(vectors, vectors.fn.value(vectors.element(number)))

    def equals(self, number: float) -> Value:
        return self.real.equals(number) & self.imaginary.equals(0.0) if self.imaginary else self.real.equals(number)

    def one_if(self, condition: Value | bool) -> Scalar:
        if isinstance(condition, bool):
            return Scalar.known(self.vectors, 1.0) if condition else self
        imaginary = self.imaginary and condition.select(0.0, self.imaginary)
        return Scalar(self.vectors, condition.select(1.0, self.real), imaginary)

    def times(self, x: Value, plus: Value | None = None) -> Value:
        total = x.multiply_add(self._real, plus) if plus else x * self._real
        if not self._cross:
            return total
        # A scalar with no imaginary part must not turn an infinite part of x into a NaN in the other.
        return self._cross.equals(0.0).select(0.0, swapped(x)).multiply_add(self._cross, total)

    def reciprocal(self) -> Scalar:
        """A complex number is first divided by its larger part, so that its square neither overflows nor vanishes."""
        one = self.real.like(1.0)
        if not self.imaginary:
            return Scalar(self.vectors, one / self.real)
        sizes = self.real.intrinsic("fabs"), self.imaginary.intrinsic("fabs")
        scale = one / (sizes[0] > sizes[1]).select(*sizes)
        real, imaginary = self.real * scale, self.imaginary * scale
        factor = scale / real.multiply_add(real, imaginary * imaginary)
        return Scalar(self.vectors, real * factor, imaginary * factor * -1.0)


def swapped(x: Value) -> Value:
    return x.shuffle(x, [lane ^ 1 for lane in range(x.lanes)])


def combined(vectors: Vectors, product: Product, lines: list[list[Value]], along: str) -> list[list[Value]]:
    """A tile's sums as whole numbers. Its vectors run `along` m or n.

    Of each two lines of a complex tile, one is a real part times these vectors and the other an imaginary part.
    """
    assert product.update
    if product.parts == 1:
        return lines
    a, b = product.update.a, product.update.b
    sign = 1 if a.conjugated == b.conjugated else -1
    conjugates_vectors = (b if along == "n" else a).conjugated

    def number(by_real: Value, by_imaginary: Value) -> Value:
        total = swapped(by_imaginary).multiply_add(vectors.repeating(-sign, sign), by_real)
        return total * vectors.repeating(1, -1) if conjugates_vectors else total

    return [list(map(number, *lines[i : i + 2])) for i in range(0, len(lines), 2)]
