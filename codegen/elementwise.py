"""The functions of elementwise expressions, on vectors."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from .values import Value


@dataclass(frozen=True)
class _Format:
    """Coefficients are least-squares fits at Chebyshev nodes, constant term first."""

    bits: int
    fraction_bits: int
    erf_is_one: float
    """From here on, erf rounds to 1."""
    log2_erfc: Sequence[float]
    """log2(erfc(x)) / x on [0, erf_is_one], weighted by the error that it causes in erf."""
    exp2: Sequence[float]
    """(2**x - 1) / x on [-1/2, 1/2]."""


# fmt: off
_FORMATS = {
    "float": _Format(
        32, 23, 4.0,
        (-1.6279075216637708, -0.9184377600279163, -0.14834221593085384, 0.027831217640935612,
         -9.246837797389944e-05, -0.002109016365042309, 0.0007612080881206477, -0.00012915133945690506,
         8.97400871880074e-06),
        (0.6931472055771004, 0.240226484622813, 0.055503290351536304, 0.009618373251351774,
         0.0013399848290696257, 0.00015370704816680935),
    ),
    "double": _Format(
        64, 52, 6.0,
        (-1.627907028611089, -0.9184481885286292, -0.1482695250652038, 0.02759651481491154,
         0.0003018111465317415, -0.0024471479603751754, 0.0008515268807780652, -3.778454759867524e-05,
         -9.2062905060981e-05, 4.123798470723038e-05, -2.7485515559875404e-06, -6.358198407551138e-06,
         4.414833450161026e-06, -1.7718178287915775e-06, 5.05940296838437e-07, -1.0715282200877268e-07,
         1.661800317132781e-08, -1.7635716183450204e-09, 1.0075632742180221e-10, 1.903175707592526e-12,
         -8.574484906917439e-13, 6.425935682106294e-14, -1.7717591644874727e-15),
        (0.6931471805599453, 0.24022650695910133, 0.05550410866481954, 0.009618129107593736,
         0.0013333558146874727, 0.00015403530457518835, 1.5252733412140717e-05, 1.3215435106247474e-06,
         1.0178229258049394e-07, 7.073810155099862e-09, 4.4307278984014654e-10),
    ),
}
# fmt: on


def maximum(x: Value, y: Value | float) -> Value:
    """The larger value, or NaN if either is one."""
    if isinstance(y, Value):
        return x.intrinsic("maximum", y)
    return (x < y).select(x.like(y), x)


def erf(x: Value) -> Value:
    """The error function as 1 - 2**log2(erfc(|x|)). Its absolute error is under one epsilon."""
    form = _FORMATS[str(x.element)]
    size = x.intrinsic("fabs")
    size = (size > form.erf_is_one).select(x.like(form.erf_is_one), size)
    erfc = _exp2(size * _polynomial(size, form.log2_erfc), form)
    return (1.0 - erfc).intrinsic("copysign", x)


def _exp2(x: Value, form: _Format) -> Value:
    """2**x, for results in the normal range."""
    # Adding this rounds x to an integer, and leaves that integer, biased as an exponent, in the low bits.
    shift = 1.5 * 2**form.fraction_bits + 2 ** (form.bits - form.fraction_bits - 2) - 1
    shifted: Value = x + shift
    fraction = x - (shifted - shift)
    bits = shifted.convert("bitcast", ir.VectorType(ir.IntType(form.bits), x.lanes))
    power = (bits << form.fraction_bits).convert("bitcast", x.type)
    return _polynomial(fraction, (1.0, *form.exp2)) * power


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value.multiply_add(x, coefficient)
    return value


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "erf": erf,
}
