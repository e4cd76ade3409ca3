"""Reading workload specs: `OP:SIZES[:OPTION]...`."""

import re
from collections.abc import Callable
from typing import Any

from .dtypes import DTYPES
from .errors import SpecError, quote
from .expr import ACTIVATIONS
from .workload import AnyWorkload, Conv2d, Matmul, Pair

MAX_LENGTH = 1000
MAX_SIZE = 2**31 - 1
MAX_BYTES = 2**46


def parse_spec(spec: str) -> AnyWorkload:
    try:
        return _parse(spec)
    except SpecError as error:
        raise SpecError(f"bad spec {quote(spec)}: {error}") from None


def _parse(spec: str) -> AnyWorkload:
    if len(spec) > MAX_LENGTH:
        raise SpecError(f"it is longer than {MAX_LENGTH} characters")
    operator, *fields = (field.strip() for field in spec.lower().split(":"))
    if operator not in _OPERATORS:
        raise SpecError(f"unknown operator {quote(operator)}; the operators are {', '.join(_OPERATORS)}")
    if not fields:
        raise SpecError("it has no sizes; write, for example, matmul:128x768x768")
    options = _Options(fields[1:])
    workload = _OPERATORS[operator](fields[0], options)
    options.refuse_the_rest()
    if workload.nbytes > MAX_BYTES:
        raise SpecError(f"its operands take {workload.nbytes:.3g} bytes, too large for any machine's memory")
    return workload


class _Options:
    """The options of one spec. Each is taken by name, and what nobody takes is an error."""

    def __init__(self, fields: list[str]) -> None:
        self._given: dict[str, str | None] = {}
        self._known: list[str] = []
        for field in fields:
            name, equals, value = (part.strip() for part in field.partition("="))
            if name in self._given:
                raise SpecError(f"option {quote(name)} is given twice")
            self._given[name] = value if equals else None

    def flag(self, name: str) -> bool:
        self._known.append(name)
        if self._given.get(name) is not None:
            raise SpecError(f"option {name} takes no value")
        return name in self._given

    def value(self, name: str, default: str | None = None) -> str:
        self._known.append(name)
        value = self._given.get(name, default)
        if value is None:
            raise SpecError(f"option {name} needs a value, as in {name}=4")
        return value

    def one_of(self, names: list[str]) -> str | None:
        chosen = [name for name in names if self.flag(name)]
        if len(chosen) > 1:
            raise SpecError(f"options {' and '.join(chosen)} exclude each other")
        return chosen[0] if chosen else None

    def shared(self) -> dict[str, Any]:
        return {
            "dtype": DTYPES[self.one_of(list(DTYPES)) or "f32"],
            "activation": self.one_of(list(ACTIVATIONS)),
            **{name: self.flag(name) for name in ("const", "bias", "fast")},
        }

    def refuse_the_rest(self) -> None:
        for name in self._given:
            if name not in self._known:
                raise SpecError(f"unknown option {quote(name)}; the options are {', '.join(self._known)}")


def _size(text: str, what: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]+", text.strip()) or not least <= int(text) <= MAX_SIZE:
        raise SpecError(f"{what} must be a whole number from {least} to {MAX_SIZE}, not {quote(text)}")
    return int(text)


def _sizes(text: str, form: str) -> list[int]:
    parts, names = text.split("x"), form.split("x")
    if len(parts) != len(names):
        raise SpecError(f"expected {len(names)} sizes, {form}, but found {quote(text)}")
    return [_size(part, f"size {name}") for part, name in zip(parts, names, strict=True)]


def _matmul(sizes: str, options: _Options) -> AnyWorkload:
    m, n, k = _sizes(sizes, "MxNxK")
    batch = _size(options.value("batch", "1"), "batch")
    return Matmul(m, n, k, batch, options.flag("ta"), options.flag("tb"), **options.shared())


def _conv2d(sizes: str, options: _Options) -> AnyWorkload:
    def pair(name: str, default: str | None = None, least: int = 1) -> Pair:
        height, cross, width = options.value(name, default).partition("x")
        return _size(height, name, least), _size(width if cross else height, name, least)

    images, channels, height, width = _sizes(sizes, "NxCxHxW")
    return Conv2d(
        images,
        channels,
        (height, width),
        _size(options.value("filters"), "filters"),
        pair("kernel"),
        pair("stride", "1"),
        pair("pad", "0", least=0),
        pair("dilation", "1"),
        _size(options.value("groups", "1"), "groups"),
        options.flag("nhwc"),
        **options.shared(),
    )


_OPERATORS: dict[str, Callable[[str, _Options], AnyWorkload]] = {"matmul": _matmul, "conv2d": _conv2d}
OPERATORS = tuple(_OPERATORS)
