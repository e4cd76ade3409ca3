"""Reading workload specs: `OP:SIZES[:OPTION]...`."""

import itertools
import keyword
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .attention import Attention
from .contracting import Contracting
from .conv2d import LAYOUTS, Conv2d, Pair
from .custom import Custom
from .dtypes import DTYPES, F32, INT32, OPERATOR_DTYPES, STORED_DTYPES, UINT8, DType
from .epilogue import EXTRA_ROLES, MAX_EXTRAS, SUM, extra, extras_of
from .errors import SpecError, quote
from .expr import Expr, symbol
from .grouped import Embedding, GroupedMatmul
from .loops import Loops
from .matmul import Matmul
from .nest import Nest, axes_for
from .notation import parse
from .operand import Operand
from .routines import ROUTINES, Gemm, Routine
from .rows import DEFAULT_EPS, LayerNorm, Softmax
from .scatter import Scatter
from .size_text import parse_range, parse_size
from .sizes import Dim, greatest, is_fixed, least
from .sort import Argsort
from .update import NUMBERS, SLOTS
from .weight_format import Groups, WeightFormat
from .workload import ACTIVATIONS, Fused, Workload

MAX_LENGTH = 4000
MAX_SIZE = 2**31 - 1
MAX_BYTES = 2**46

F = TypeVar("F", bound=Fused)
C = TypeVar("C", bound=Contracting)


def parse_spec(spec: str) -> Workload:
    try:
        return _parse(spec)
    except SpecError as error:
        raise SpecError(f"bad spec {quote(spec)}: {error}") from None


def _parse(spec: str) -> Workload:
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
    if unused := [each for each in options.symbols if each.low < each.high and each not in workload.symbols]:
        raise SpecError(f"the size {unused[0]} is not used")
    workload = workload.generic()[0]
    if len(str(workload)) > MAX_LENGTH:
        raise SpecError(f"its canonical spelling is longer than {MAX_LENGTH} characters")
    if (nbytes := least(workload.nbytes)) > MAX_BYTES:
        raise SpecError(f"its operands take {nbytes:.3g} bytes, too large for any machine's memory")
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
        ranges = (parse_range(name, value or "") for name, value in self._given.items() if re.fullmatch(r"s\d+", name))
        self.symbols = list(filter(None, ranges))
        """The sizes that options such as `s0=1..512` declare, and then the ranges that are written in place."""
        for each in self.symbols:
            del self._given[each.name]

    def size(self, text: str, what: str) -> Dim:
        """A size that may be a range, or an expression of the declared ones."""
        if in_place := parse_range(f"range{len(self.symbols)}", text):
            self.symbols.append(in_place)
            return in_place.size
        if not re.search(r"s\d", text):
            return _size(text, what)
        size = parse_size(text, self.symbols)
        if least(size) < 0 or greatest(size) < 1:
            raise SpecError(f"{what} must be positive, but {size} can be {least(size)}")
        return size

    def sizes(self, text: str, form: str) -> list[Dim]:
        return _sizes(text, form, self.size)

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

    def is_bare(self, name: str) -> bool:
        return self._given[name] is None

    def has(self, name: str) -> bool:
        self._known.append(name)
        return name in self._given

    def number(self, name: str) -> float | None:
        if not self.has(name):
            return None
        text = self.value(name)
        if not re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", text) or not math.isfinite(float(text)):
            raise SpecError(f"option {name} must be a number, not {quote(text)}")
        return float(text)

    def dtype(self) -> DType:
        return DTYPES[self.one_of(list(OPERATOR_DTYPES)) or "f32"]

    def type_of(self, name: str, default: DType) -> DType:
        """The type that an option such as `weights=int8` gives."""
        if not self.has(name):
            return default
        if (text := self._given[name] or "") not in DTYPES:
            raise SpecError(f"option {name} takes a type, not {quote(text)}; the types are {', '.join(DTYPES)}")
        return DTYPES[text]

    def fused(self, kind: Callable[..., F], *arguments: Any) -> F:
        """The workload, with the options that operators share."""
        # Beside `epilogue=`, a value of `bias` or `residual` is the type of that input.
        typed = [name for name in ("bias", "residual") if "epilogue" in self._given and self._given.get(name)]
        flags = {name: self.flag(name) for name in ("const", "bias", "residual", "fast") if name not in typed}
        workload = kind(*arguments, dtype=self.dtype(), activation=self.one_of(list(ACTIVATIONS)), **flags)
        if not self.has("epilogue"):
            return workload
        if workload.bias or workload.residual or workload.activation:
            raise SpecError("epilogue= replaces bias, residual, relu and gelu; write them into it")
        text, dtype = self.value("epilogue"), workload.dtype.wide
        known = {SUM: symbol(SUM, dtype)}
        for role, number in itertools.product(EXTRA_ROLES, range(1, MAX_EXTRAS + 1)):
            # An error lists the known names, so a numbered one is known only if the text has it.
            if (name := extra(role, dtype, number).name) in text or number == 1:
                known[name] = extra(role, self.type_of(name, dtype), number)
        epilogue = parse(text, known)
        used = {SUM, *(each.name for each in extras_of(epilogue))}
        if unused := sorted((known.keys() & self._given.keys()) - used):
            raise SpecError(f"option {unused[0]} gives the type of an input that the epilogue does not use")
        return workload.with_epilogue(epilogue)

    def contracting(self, kind: Callable[..., C], *arguments: Any) -> C:
        """The workload, with the options that products and convolutions share."""
        workload = self.fused(partial(kind, weight_dtype=self.type_of("weights", self.dtype())), *arguments)
        run = _size(self.value("short_sums"), "short_sums") if self.has("short_sums") else 0
        return replace(workload, weight_format=self.weight_format(), short_sums=run)

    def weight_format(self) -> WeightFormat | None:
        return WeightFormat.parse(self._given["format"] or "") if self.has("format") else None

    def groups(self) -> Groups:
        size = _size(self.value("group"), "group") if self.has("group") else 0
        zeros = self.type_of("zeros", UINT8) if self.has("zeros") else None
        return Groups(_size(self.value("bits"), "bits"), size, self.type_of("scales", F32), zeros)

    def rest(self) -> list[str]:
        return [name for name in self._given if name not in self._known]

    def refuse_the_rest(self) -> None:
        if unknown := self.rest():
            known = ", ".join(dict.fromkeys(self._known))
            raise SpecError(f"unknown option {quote(unknown[0])}; the options are {known}")


def _size(text: str, what: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]+", text.strip()) or not least <= int(text) <= MAX_SIZE:
        raise SpecError(f"{what} must be a whole number from {least} to {MAX_SIZE}, not {quote(text)}")
    return int(text)


def _split_sizes(text: str) -> list[str]:
    return re.split(r"(?<!ma)x", text)  # A size may hold `max`.


def _sizes(text: str, form: str, read: Callable[[str, str], Dim] = _size) -> list[Dim]:
    parts, names = _split_sizes(text), form.split("x")
    if len(parts) != len(names):
        raise SpecError(f"expected {len(names)} sizes, {form}, but found {quote(text)}")
    return [read(part, f"size {name}") for part, name in zip(parts, names, strict=True)]


def _matmul(sizes: str, options: _Options) -> Workload:
    m, n, k = options.sizes(sizes, "MxNxK")
    if options.has("bits"):
        block = _size(options.value("block"), "block") if options.has("block") else 0
        return options.contracting(GroupedMatmul, m, n, k, options.groups(), block)
    batch = options.size(options.value("batch", "1"), "batch")
    if unknown := sorted({"c64", "c128", "lda", "ldb", "ldc", "alpha", "beta"} & set(options.rest())):
        raise SpecError(
            f"unknown option {quote(unknown[0])}; complex types, strides, alpha and beta need gemm:{m}x{n}x{k}"
        )
    return options.contracting(Matmul, m, n, k, batch, *map(options.flag, ("ta", "tb", "blas")))


def _embedding(sizes: str, options: _Options) -> Workload:
    m, n, k = options.sizes(sizes, "INDICESxROWSxCOLS")
    return Embedding(m, n, k, options.groups(), options.weight_format())


def _conv2d(sizes: str, options: _Options) -> Workload:
    def pair(name: str, default: str | None = None) -> Pair:
        height, cross, width = options.value(name, default).partition("x")
        return _size(height, name), _size(width if cross else height, name)

    images, channels, height, width = options.sizes(sizes, "NxCxHxW")
    if not is_fixed(channels):
        raise SpecError("the number of channels cannot be a range")
    pads = [_size(each, "pad", least=0) for each in options.value("pad", "0").split("x")]
    if len(pads) not in (1, 2, 4):
        raise SpecError("pad is one number, HxW, or TOPxLEFTxBOTTOMxRIGHT")
    layout = options.value("layout", "nhwc" if options.flag("nhwc") else "nchw")
    if layout not in LAYOUTS or (options.flag("nhwc") and layout != "nhwc"):
        raise SpecError(f"the layout must be one of {', '.join(LAYOUTS)}, and only one")
    return options.contracting(
        Conv2d,
        *(images, channels, (height, width), _size(options.value("filters"), "filters")),
        *(pair("kernel"), pair("stride", "1"), tuple(pads * (4 // len(pads))), pair("dilation", "1")),
        *(_size(options.value("groups", "1"), "groups"), layout, options.flag("fill"), options.flag("planar")),
    )


def _softmax(sizes: str, options: _Options) -> Workload:
    return options.fused(Softmax, *options.sizes(sizes, "ROWSxCOLS"))


def _layernorm(sizes: str, options: _Options) -> Workload:
    if (eps := options.number("eps")) is not None and eps < 0:
        raise SpecError("eps must not be negative")
    return replace(
        options.fused(LayerNorm, *options.sizes(sizes, "ROWSxCOLS"), DEFAULT_EPS if eps is None else eps), bias=False
    )


def _attention(sizes: str, options: _Options) -> Workload:
    batch, heads, queries, depth = options.sizes(sizes, "BxHxSxD")
    keys = options.size(options.value("keys"), "keys") if options.has("keys") else queries
    mask: tuple[int, ...] | None = None
    if options.has("mask"):
        mask = (1, 1, queries, keys)
        if not options.is_bare("mask"):
            mask = tuple(options.sizes(options.value("mask"), "BxHxSxT"))
    flags: dict[str, Any] = {name: options.flag(name) for name in ("causal", "past", "bshd", "fast")}
    flags["group"] = _size(options.value("group", "1"), "group")
    return Attention(
        batch, heads, queries, depth, keys, options.dtype(), mask=mask, scale=options.number("scale"), **flags
    )


def _scatter(sizes: str, options: _Options) -> Workload:
    batch, heads, rows, depth = options.sizes(sizes, "BxHxTxD")
    count = options.size(options.value("count", "1"), "count")
    capacity = options.size(options.value("capacity"), "capacity") if options.has("capacity") else rows
    combine = options.value("combine") if options.has("combine") else None
    return Scatter(batch, heads, rows, depth, count, capacity, options.type_of("type", F32), combine)


def _argsort(sizes: str, options: _Options) -> Workload:
    rows, length = options.sizes(sizes, "ROWSxCOLS")
    count = options.size(options.value("count"), "count") if options.has("count") else length
    return Argsort(rows, length, count, options.type_of("type", INT32))


def _routine(kind: type[Routine], sizes: str, options: _Options) -> Workload:
    form = "x".join(name.upper() for name in kind.sizes)
    fields: dict[str, Any] = dict(zip(kind.sizes, _sizes(sizes, form), strict=True))
    if kind is Gemm:
        fields["batch"] = _size(options.value("batch", "1"), "batch")
    numbers = {each.name: each for each in NUMBERS.values()}
    fields["number"] = numbers[options.one_of(list(numbers)) or "f32"]
    fields |= {flag: options.flag(flag) for flag in kind.flags}
    leading = {slot: _size(options.value(name), name) for slot, (_, name) in kind.names.items() if options.has(name)}
    fields["leading"] = tuple(leading.get(slot, 0) for slot in SLOTS)
    return kind(**fields)


def _loops(sizes: str, options: _Options) -> Workload:
    if not options.has("out") or options.is_bare("out"):
        raise SpecError("it needs a result, as in loops:8x4:x=f32[4,8]:out=x[j,i]")
    axes = axes_for([options.size(each, "a size") for each in _split_sizes(sizes)])
    known: dict[str, Expr | Operand] = {each.name: each for each in axes}
    for name in options.rest():
        operand = _declared(name, options)
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,30}", name) or keyword.iskeyword(name) or name in (*known, "inf", "nan"):
            raise SpecError(f"{quote(name)} cannot name an input")
        known[name] = operand
    workload = Loops(Nest(axes, parse(options.value("out"), known, options.symbols)))
    if unused := [name for name, each in known.items() if isinstance(each, Operand) and each not in workload.inputs]:
        raise SpecError(f"the input {unused[0]} is not used")
    return workload


def _declared(name: str, options: _Options) -> Operand:
    declared = None if options.is_bare(name) else re.fullmatch(r"(\w+)\s*\[(.*)\]", options.value(name))
    if not declared or declared[1] not in STORED_DTYPES:
        raise SpecError(f"declare the input {quote(name)} as in x=f32[4,8]; the types are {', '.join(DTYPES)}")
    shape = tuple(options.size(each, f"a size of {name}") for each in _split_at_commas(declared[2]))
    return Operand(name, tuple(each.extent for each in axes_for(shape)), STORED_DTYPES[declared[1]])


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside all parentheses."""
    parts: list[str] = []
    for piece in text.split(","):
        is_inside = parts and parts[-1].count("(") > parts[-1].count(")")
        parts.append(f"{parts.pop()},{piece}" if is_inside else piece)
    return parts


def _kernel(identity: str, options: _Options) -> Workload:
    found, names = re.fullmatch(r"(\w+)@([0-9a-f]{16})", identity), options.rest()
    if not found or names[-1:] != ["out"]:
        raise SpecError("it is not as `tilewright best` prints a kernel; give the kernel itself, as in FILE.py:NAME")
    return Custom(found[1], found[2], tuple(_declared(name, options) for name in names))


_OPERATORS: dict[str, Callable[[str, _Options], Workload]] = {
    "matmul": _matmul,
    "conv2d": _conv2d,
    "embedding": _embedding,
    "softmax": _softmax,
    "layernorm": _layernorm,
    "attention": _attention,
    "scatter": _scatter,
    "argsort": _argsort,
    **{name: partial(_routine, kind) for name, kind in ROUTINES.items()},
    "loops": _loops,
    "kernel": _kernel,
}
OPERATORS = tuple(_OPERATORS)
