"""A size that varies, as a traced function sees it in an array's shape."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from tilewright.ir.assumptions import are_equal, is_at_most
from tilewright.ir.sizes import Size


def shown(size: Any) -> Any:
    return Length(size.terms) if isinstance(size, Size) else size


def plain(value: Any) -> Any:
    """An argument of a NumPy function, with an ordinary size in place of each `Length`."""
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) is slice:
        return slice(*plain((value.start, value.stop, value.step)))
    return Size(value.terms) if type(value) is Length else value


def _arithmetic(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: shown(method(*plain(operands)))


class Length(Size):
    """To the compiler, two sizes differ unless they are equal in every call. A function's `if` must not rest on that.

    So a comparison whose answer depends on the call is assumed to hold, and each call is then checked against that.
    """

    __hash__ = Size.__hash__

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, float):
            return other.is_integer() and self == int(other)
        return are_equal(plain(self), plain(other)) if isinstance(other, Size | Integral) else NotImplemented

    def __bool__(self) -> bool:
        size = plain(self)
        return size < 0 or is_at_most(1, size)

    __add__, __radd__, __sub__, __rsub__ = map(_arithmetic, (Size.__add__, Size.__radd__, Size.__sub__, Size.__rsub__))
    __mul__, __rmul__ = map(_arithmetic, (Size.__mul__, Size.__rmul__))
    __neg__, __abs__ = map(_arithmetic, (Size.__neg__, Size.__abs__))
    __floordiv__, __rfloordiv__ = map(_arithmetic, (Size.__floordiv__, Size.__rfloordiv__))
    __mod__, __rmod__ = map(_arithmetic, (Size.__mod__, Size.__rmod__))
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, (Size.__lt__, Size.__le__, Size.__gt__, Size.__ge__))
