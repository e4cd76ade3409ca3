"""The operations on single elements, of every dialect, and the regions that are made of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from tilewright.ir.dtypes import BOOL, DTYPES, F64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, bits, cast, constant, where, widened
from tilewright.ir.formula import at
from tilewright.ir.functions import IN_NUMPY
from tilewright.ir.graph import Check, Tensor

from ..ops import elementwise as ops
from ..ops.elementwise import each
from ..ops.sorting import total_order
from .maps import affine_results
from .step import Step, translates
from .values import dtype_of, keyword, line_of, number


def _unsigned(x: Expr) -> Expr:
    return bits(x, DTYPES[f"uint{x.dtype.bits}"]) if x.dtype.kind == "int" else x


def _signed(x: Expr) -> Expr:
    return -cast(x, DTYPES["int8"]) if x.dtype == BOOL else bits(x, DTYPES[f"int{x.dtype.bits}"])


def _as_unsigned(name: str) -> Callable[..., Expr]:
    return lambda x, y: apply(name, _unsigned(x), _unsigned(y))


def _logical(name: str, for_bools: str) -> Callable[..., Expr]:
    return lambda x, y: apply(for_bools if x.dtype == BOOL else name, x, y)


def _named(prefix: str, names: str, suffix: str = "") -> dict[str, Callable[..., Expr]]:
    """Operations that are plain functions of ours. A word of `names` is a name that both use, or `theirs:ours`."""
    pairs = (word.partition(":") for word in names.split())
    return {f"{prefix}.{theirs}{suffix}": partial(apply, ours or theirs) for theirs, _, ours in pairs}


def _round_away(x: Expr) -> Expr:
    whole = ops.truncate(x)
    return where(apply("abs", x - whole) >= 0.5, whole + ops.sign(x), whole)


def _divide_as_xla(x: Expr, y: Expr) -> Expr:
    """An integer divided by zero has all its bits set."""
    if x.dtype.is_real or (y.op == "constant" and y.detail):
        return ops.quotient(x, y)
    all_bits = -1 if x.dtype.kind == "int" else x.dtype.limits[1]
    return where(apply("eq", y, 0), all_bits, ops.quotient(x, y))


def _remainder_as_xla(x: Expr, y: Expr) -> Expr:
    """The remainder of an integer by zero is that integer."""
    if x.dtype.is_real or (y.op == "constant" and y.detail):
        return apply("fmod", x, y)
    return where(apply("eq", y, 0), x, apply("fmod", x, y))


def _power_by_integer(x: Expr, y: Expr) -> Expr:
    """An exponent that is not known is converted to f64, since f32 could round an odd one to an even one."""
    if y.op == "constant" and abs(y.detail) <= 2**x.dtype.fraction_bits:
        return apply("pow", x, y.detail)
    return apply("pow", cast(x, F64), cast(y, F64))


_FUNCTIONS: Mapping[str, Callable[..., Expr]] = {
    **_named("arith", "add sub mul div neg maximum minimum rem:fmod maxnum:fmax", "f"),
    **_named(
        "arith", "add sub mul and or xor shl shrs:shr maxs:maximum mins:minimum rems:fmod floordivs:floordiv", "i"
    ),
    **{f"arith.{x}ui": _as_unsigned(y) for x, y in {"div": "floordiv", "rem": "mod", "shr": "shr"}.items()},
    **{f"arith.{x[:3]}ui": _as_unsigned(x) for x in ("maximum", "minimum")},
    **{f"arith.{name}": lambda x: x for name in ("extf", "truncf", "fptosi", "index_cast")},
    **dict.fromkeys(["arith.extui", "arith.uitofp", "arith.index_castui"], _unsigned),
    **dict.fromkeys(["arith.extsi", "arith.sitofp"], _signed),
    "arith.divsi": ops.quotient,
    "arith.ceildivsi": lambda x, y: x // y + cast(apply("ne", x % y, 0), x.dtype),
    "arith.minnumf": lambda x, y: -apply("fmax", -x, -y),
    "arith.select": where,
    **_named("math", " ".join(IN_NUMPY) + " exp log sqrt tanh erf erfc floor ceil atan2 absf:abs absi:abs powf:pow"),
    "math.roundeven": partial(apply, "round"),
    "math.trunc": ops.truncate,
    "math.exp2": lambda x: apply("pow", 2, x),
    "math.fma": lambda x, y, z: x * y + z,
    "math.isnan": ops.is_nan,
    **dict.fromkeys(["math.isinf", "chlo.is_inf"], lambda x: apply("eq", apply("abs", x), math.inf)),
    **dict.fromkeys(["math.isfinite", "stablehlo.is_finite"], lambda x: apply("abs", x) < math.inf),
    **dict.fromkeys(["math.round", "stablehlo.round_nearest_afz"], _round_away),
    **dict.fromkeys(["math.rsqrt", "stablehlo.rsqrt"], lambda x: 1 / apply("sqrt", x)),
    **dict.fromkeys(["math.ipowi", "stablehlo.power"], ops.power),
    "math.fpowi": _power_by_integer,
    **_named("stablehlo", "subtract:sub negate:neg maximum minimum abs sqrt tanh tan log floor ceil and or xor not"),
    **_named("stablehlo", "exponential:exp exponential_minus_one:expm1 log_plus_one:log1p sine:sin cosine:cos atan2"),
    **_named("stablehlo", "round_nearest_even:round shift_left:shl"),
    **_named("chlo", "erf erfc tan asin acos atan sinh cosh asinh acosh atanh"),
    "stablehlo.add": _logical("add", "or"),
    "stablehlo.multiply": _logical("mul", "and"),
    "stablehlo.divide": _divide_as_xla,
    "stablehlo.remainder": _remainder_as_xla,
    "stablehlo.shift_right_logical": _as_unsigned("shr"),
    "stablehlo.shift_right_arithmetic": lambda x, y: apply("shr", _signed(x), _signed(y)),
    "stablehlo.logistic": ops.sigmoid,
    "stablehlo.sign": ops.sign,
    "stablehlo.select": where,
    "stablehlo.convert": lambda x: x,
    "stablehlo.clamp": lambda low, x, high: ops.clamp(x, low, high),
    **dict.fromkeys(["math.cbrt", "stablehlo.cbrt"], lambda x: ops.sign(x) * apply("pow", apply("abs", x), 1 / 3)),
    "chlo.square": lambda x: x * x,
}

_RELATIONS: Mapping[str, Callable[[Expr, Expr], Expr]] = {
    "eq": partial(apply, "eq"),
    "ne": partial(apply, "ne"),
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
}


def _compare(op: Any, x: Expr, y: Expr) -> Expr:
    if "compare_type" in op.attributes and keyword(op.attributes["compare_type"]) == "TOTALORDER":
        x, y = total_order(x), total_order(y)
    return _RELATIONS[keyword(op.attributes["comparison_direction"]).lower()](x, y)


def _compare_integers(op: Any, x: Expr, y: Expr) -> Expr:
    code = op.attributes["predicate"].value
    x, y = map(_unsigned if code >= 6 else _signed, (x, y))
    return _RELATIONS[("eq", "ne", *2 * ("lt", "le", "gt", "ge"))[code]](x, y)


def _compare_floats(op: Any, x: Expr, y: Expr) -> Expr:
    """The predicates up to 7 are false if either operand is NaN. Each of the others negates one of those."""
    code, is_ordered = op.attributes["predicate"].value, apply("eq", x, x) & apply("eq", y, y)
    ordered = [constant(0, BOOL), apply("eq", x, y), x > y, x >= y, x < y, x <= y, (x < y) | (x > y), is_ordered]
    return ordered[code] if code < 8 else apply("not", ordered[{14: 7, 15: 0}.get(code, 14 - code)])


def _same_bits(op: Any, x: Expr) -> Expr:
    return bits(cast(x, dtype_of(op.operands[0].type)), dtype_of(op.results[0].type))


def _lowest_bits(op: Any, x: Expr) -> Expr:
    return x & 1 if dtype_of(op.results[0].type) == BOOL else x


ELEMENTWISE: Mapping[str, Callable[..., Expr]] = {
    **{name: lambda _, *operands, f=function: f(*operands) for name, function in _FUNCTIONS.items()},
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.trunci": _lowest_bits,
    "arith.fptoui": lambda op, x: cast(x, DTYPES[f"uint{dtype_of(op.results[0].type).bits}"]),
    "stablehlo.compare": _compare,
    "affine.apply": lambda op, *operands: affine_results(op.attributes["map"].value, operands)[0],
    "affine.min": lambda op, *xs: reduce(partial(apply, "minimum"), affine_results(op.attributes["map"].value, xs)),
    "affine.max": lambda op, *xs: reduce(partial(apply, "maximum"), affine_results(op.attributes["map"].value, xs)),
    **dict.fromkeys(["arith.bitcast", "stablehlo.bitcast_convert"], _same_bits),
}
"""Each function takes the operation and its operands. The caller converts its value to the result's type."""


@translates(*ELEMENTWISE)
def _on_tensors(step: Step) -> Tensor:
    return each(partial(ELEMENTWISE[step.op.name], step.op), *step.all, dtype=step.dtype)


@translates("stablehlo.maximum", "stablehlo.minimum", "arith.maximumf", "arith.minimumf")
def _extreme(step: Step) -> Tensor:
    """As in IEEE 754, -0 is less than 0. Our own `maximum` and `minimum` give the second of two equal operands."""
    is_maximum = "maximum" in step.op.name
    plain = partial(apply, "maximum" if is_maximum else "minimum")
    if not step.dtype.is_real:
        return each(plain, *step.all)
    for fixed, other in (step.all, step.all[::-1]):
        number = ops.uniform_value(fixed)
        if number:
            return each(plain, *step.all)
        if number == 0:
            wins_ties = (math.copysign(1, number) > 0) == is_maximum
            return each(plain, other, fixed) if wins_ties else each(plain, fixed, other)

    def element(x: Expr, y: Expr) -> Expr:
        of_zeros = x + y if is_maximum else -(-x - y)
        return where(apply("eq", x, 0) & apply("eq", y, 0), of_zeros, plain(x, y))

    return each(element, *step.all)


IN_REGIONS = {
    "linalg.index",
    "linalg.yield",
    "tensor.yield",
    "stablehlo.return",
    "scf.yield",
    "scf.condition",
    "scf.reduce",
}
IN_REGIONS |= {"scf.forall.in_parallel", "tensor.parallel_insert_slice"}


def run_region(step: Step, arguments: Sequence[Expr], indices: Sequence[Expr] = ()) -> list[Expr]:
    """What the region yields at one point of the loops over `indices`.

    Halves stay in f32 from one operation to the next, and are rounded only by an explicit `arith.truncf`.
    """
    values = dict(zip(step.block.arguments, map(widened, arguments), strict=False))

    def value(operand: Any) -> Expr:
        return values[operand] if operand in values else widened(scalar_of(step.tensor(operand)))

    *body, last = (each.operation for each in step.block.operations)
    for op in body:
        if op.name == "cf.assert":
            failed = ops.anywhere(apply("not", value(op.operands[0])), indices)
            step.checks.append(Check(failed.node, f"{line_of(op.location)}: {op.attributes['msg'].value}"))
            continue
        dtype = dtype_of(op.results[0].type)
        if op.name in ELEMENTWISE:
            result = ELEMENTWISE[op.name](op, *map(value, op.operands))
            dtype = dtype if op.name == "arith.truncf" or dtype.kind != "half" else dtype.wide
        elif op.name.endswith(".constant"):
            given = op.attributes["value"]
            result = constant(number(given.get_splat_value() if op.name.startswith("stablehlo") else given), dtype)
        elif op.name == "linalg.index":
            result = indices[op.attributes["dim"].value]
        elif op.name in ("tensor.extract", "memref.load"):
            result = at(step.tensor(op.operands[0]), *map(value, list(op.operands)[1:]))
        else:
            raise GraphError(f"{op.name}, on {line_of(op.location)}, is not supported within a region")
        values[op.results[0]] = widened(cast(result, dtype))
    return list(map(value, last.operands))


def scalar_of(tensor: Tensor) -> Expr:
    value = ops.uniform_value(tensor)
    return at(tensor) if value is None else constant(value, tensor.dtype)


_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min", "fmax": "nanmax"}


def as_reduction(value: Expr, total: Expr) -> tuple[str, Expr] | None:
    """If `value` folds one more term into `total`: the reduction's name, and the term."""
    names = _REDUCTIONS | ({"or": "max", "and": "min"} if total.dtype == BOOL else {})
    if value.op in names and total in value.arguments:
        return names[value.op], value.arguments[value.arguments[0] is total]
    return None
