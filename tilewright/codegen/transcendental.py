"""exp, log, tanh, erf, sin and cos on vectors, with no table and no branch. docs/workloads.md states their errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from .values import I32, Value, call

SINE_LIMIT = 2.0**20
_PI = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21)


@dataclass(frozen=True)
class _Format:
    """The constants for one floating-point format.

    Polynomials list their constant term first. Those that are not Taylor series are least-squares fits at Chebyshev
    nodes.
    """

    bits: int
    fraction_bits: int
    ln2: tuple[float, float]
    """ln(2) as a sum of two parts. The first has so few bits that its product with an exponent is exact."""
    expm1: Sequence[float]
    """(exp(x) - 1 - x) / x**2 within ln(2) / 2 of zero."""
    exp2: Sequence[float]
    """(2**x - 1) / x on [-1/2, 1/2]."""
    erf_is_one: float
    """The argument from which erf rounds to 1."""
    log2_erfc: Sequence[float]
    """log2(erfc(x)) / x on [0, erf_is_one], weighted by the error that it causes in erf."""
    series_terms: int
    """How many terms the Taylor series need, for atanh up to 0.18, erf up to 1/2 and sin up to pi / 2."""

    @property
    def bias(self) -> int:
        return int(2 ** (self.bits - self.fraction_bits - 2) - 1)

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer, biased as an exponent, in the low bits."""
        return float(1.5 * 2**self.fraction_bits + self.bias)


# fmt: off
_FORMATS = {
    "float": _Format(
        32, 23, (0.693359375, -2.1219444005469057e-4),
        (0.4999999669595901, 0.1666654065508344, 0.0416676063597328, 0.008366851813589867, 0.001385799852678397),
        (0.6931472055771004, 0.240226484622813, 0.055503290351536304, 0.009618373251351774,
         0.0013399848290696257, 0.00015370704816680935),
        4.0,
        (-1.6279075216637708, -0.9184377600279163, -0.14834221593085384, 0.027831217640935612,
         -9.246837797389944e-05, -0.002109016365042309, 0.0007612080881206477, -0.00012915133945690506,
         8.97400871880074e-06),
        6,
    ),
    "double": _Format(
        64, 52, (0.6931471803691238, 1.9082149292705877e-10),
        [1 / math.factorial(power) for power in range(2, 14)],
        (0.6931471805599453, 0.24022650695910133, 0.05550410866481954, 0.009618129107593736,
         0.0013333558146874727, 0.00015403530457518835, 1.5252733412140717e-05, 1.3215435106247474e-06,
         1.0178229258049394e-07, 7.073810155099862e-09, 4.4307278984014654e-10),
        6.0,
        (-1.627907028611089, -0.9184481885286292, -0.1482695250652038, 0.02759651481491154,
         0.0003018111465317415, -0.0024471479603751754, 0.0008515268807780652, -3.778454759867524e-05,
         -9.2062905060981e-05, 4.123798470723038e-05, -2.7485515559875404e-06, -6.358198407551138e-06,
         4.414833450161026e-06, -1.7718178287915775e-06, 5.05940296838437e-07, -1.0715282200877268e-07,
         1.661800317132781e-08, -1.7635716183450204e-09, 1.0075632742180221e-10, 1.903175707592526e-12,
         -8.574484906917439e-13, 6.425935682106294e-14, -1.7717591644874727e-15),
        12,
    ),
}
# fmt: on


def exp(x: Value, scale: str | None = None) -> Value:
    """Compute exp(x). `scale` names the target's intrinsic for `x * 2**n` on such vectors, if it has one."""
    form = _FORMATS[str(x.element)]
    # A result of zero is selected rather than reached by underflow, which many processors handle in slow microcode.
    is_zero = x < -(form.bias + form.fraction_bits + 0.01) * math.log(2)
    x = _at_most(x, (form.bias + 2) * math.log(2))
    if not scale:  # With it, the last selection is that instruction's mask, so those lanes are never scaled.
        x = is_zero.select(0.0, x)
    shifted, whole, rest = _reduced(x, form)
    near_one = _polynomial(rest, (1.0, 1.0, *form.expm1))
    if scale:
        return is_zero.select(0.0, _scaled(near_one, whole, scale))
    # The power of two is applied in two halves, since 2**whole itself may lie outside the normal range.
    exponent = _integers(shifted, form) - _integers(x.like(form.rounder), form) + 2 * form.bias
    half = exponent >> 1
    return is_zero.select(0.0, near_one * _power(half, x, form) * _power(exponent - half, x, form))


def exp_of_nonpositive(x: Value) -> Value:
    """Compute exp(x) for x <= 0, as accurately as `exp` and in two thirds of the steps.

    The power of two is raised so that it is normal even where the result is not, and the polynomial is lowered to
    match. At the clamp, the power's bits are all zero.
    """
    form = _FORMATS[str(x.element)]
    raised = form.fraction_bits + 1
    x = _at_least(x, -(form.bias + raised) * math.log(2))
    shifted, _, rest = _reduced(x, form, raised)
    lowered = _polynomial(rest, [each * 2.0**-raised for each in (1.0, 1.0, *form.expm1)])
    return lowered * _power(_integers(shifted, form), x, form)


def decay(x: Value) -> Value:
    """Compute exp(x) quickest, for x <= 0. Results near underflow become zero, and the error grows with |x|.

    The power of two is halved and the polynomial doubled, so the power becomes zero before a result is subnormal.
    """
    form = _FORMATS[str(x.element)]
    near_two, half_power = _exp2(_at_least(x, (1 - form.bias) * math.log(2)), math.log2(math.e), form, factor=2)
    return near_two * half_power


def log(x: Value) -> Value:
    """Split x into 2**e * (1 + f), and compute its logarithm as e * ln(2) + 2 * atanh(f / (2 + f))."""
    form = _FORMATS[str(x.element)]
    is_tiny = x < 2.0 ** (1 - form.bias)  # Subnormal numbers are first scaled into the normal range.
    bits = _integers(is_tiny.select(x * 2.0**form.fraction_bits, x), form)
    # The exponent is rounded up from the square root of 2 on, so that f lies around zero.
    biased = (bits + (_integers(x.like(1.0), form) - _integers(x.like(math.sqrt(0.5)), form))) >> form.fraction_bits
    f = (bits - ((biased - form.bias) << form.fraction_bits)).convert("bitcast", x.type) - 1.0
    e = (biased + _integers(x.like(form.rounder - form.bias), form)).convert("bitcast", x.type) - form.rounder
    e = is_tiny.select(e - float(form.fraction_bits), e)
    s = f / (f + 2.0)
    half_square = f * f * 0.5
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.series_terms - 2)])
    small = s.multiply_add(half_square + tail, e * form.ln2[1]) - half_square
    result = e.multiply_add(form.ln2[0], small + f)
    unusual = (x < 0.0).select(math.nan, x.equals(0.0).select(-math.inf, x))
    return ((x > 0.0) & (x < math.inf)).select(result, unusual)


def tanh(x: Value) -> Value:
    """Compute tanh as t / (t + 2) with t = exp(2 * |x|) - 1, a form that stays accurate near zero."""
    form = _FORMATS[str(x.element)]
    shifted, _, rest = _reduced(_at_most(x.intrinsic("fabs") * 2.0, 0.8 * form.fraction_bits), form)
    power = _power(_integers(shifted, form), x, form)
    t = power.multiply_add((rest * rest).multiply_add(_polynomial(rest, form.expm1), rest), power - 1.0)
    return (t / (t + 2.0)).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    terms = range(_FORMATS[str(x.element)].series_terms)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms]
    size = x.intrinsic("fabs")
    return (size < 0.5).select(x * _polynomial(x * x, series), (_half_erf(size) * 2.0).intrinsic("copysign", x))


def sine(x: Value, is_cosine: bool) -> Value:
    """Compute the sine of what is left of x after its multiples of pi. It holds while |x| <= `SINE_LIMIT`.

    Those multiples are taken off in f64, with pi in parts so short that their products are exact.
    """
    form, wide = _FORMATS[str(x.element)], _FORMATS["double"]
    y = x.each("fpext", ir.DoubleType()) if form is not wide else x
    shifted = y.multiply_add(1 / math.pi, 0.5 * is_cosine) + 1.5 * 2**wide.fraction_bits
    turns = shifted - 1.5 * 2**wide.fraction_bits - 0.5 * is_cosine
    for part in _PI if form is wide else (_PI[0], _PI[1] + _PI[2]):
        y = turns.multiply_add(-part, y)
    y = (_integers(y, wide) ^ (_integers(shifted, wide) << 63)).convert("bitcast", y.type)  # An odd turn negates it.
    rest = y.each("fptrunc", x.element) if form is not wide else y
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, form.series_terms + (form is not wide))]
    value = (rest * rest * rest).multiply_add(_polynomial(rest * rest, series), rest)
    return value if is_cosine else x.equals(0.0).select(x, value)


def gelu(x: Value) -> Value:
    """Compute x / 2 + |x| * erf(|x| / sqrt(2)) / 2. Where that is zero, it takes the sign of x."""
    size = x.intrinsic("fabs")
    return size.multiply_add(_half_erf(size, math.sqrt(0.5)), x * 0.5).intrinsic("copysign", x)


def _half_erf(size: Value, scale: float = 1.0) -> Value:
    """Compute erf(scale * size) / 2 from the logarithm of erfc, for a size that is not negative.

    The absolute error is under one epsilon, which matters only near zero.
    """
    form = _FORMATS[str(size.element)]
    size = _at_most(size, form.erf_is_one / scale)
    slope = _polynomial(size, [each * scale**power for power, each in enumerate(form.log2_erfc, 1)])
    near_minus_one, half_power = _exp2(size, slope, form, factor=-1)
    return near_minus_one.multiply_add(half_power, 0.5)


def _exp2(x: Value, y: Value | float, form: _Format, factor: float) -> tuple[Value, Value]:
    """Split x * y into a whole number and a rest. Return `factor * 2**rest` and `2**whole / 2`."""
    shifted = x.multiply_add(y, form.rounder - 1)
    rest = x.multiply_add(y, form.rounder - 1 - shifted)
    return _polynomial(rest, [factor * each for each in (1.0, *form.exp2)]), _power(_integers(shifted, form), x, form)


def _reduced(x: Value, form: _Format, raised: int = 0) -> tuple[Value, Value, Value]:
    """Split x into `whole * ln(2) + rest`. Return `whole + raised + form.rounder`, `whole` and `rest`."""
    shifted = x.multiply_add(math.log2(math.e), form.rounder + raised)
    whole = shifted - (form.rounder + raised)
    return shifted, whole, whole.multiply_add(-form.ln2[1], whole.multiply_add(-form.ln2[0], x))


def _scaled(x: Value, exponent: Value, intrinsic: str) -> Value:
    """Call AVX-512's `scalef`, which also takes a vector to blend with, a mask and a rounding mode."""
    all_lanes = ir.IntType(x.lanes)(-1)
    current_rounding = I32(4)
    arguments = [x.raw, exponent.raw, x.raw, all_lanes, current_rounding]
    return call(x.builder, intrinsic, x.type, arguments)


def _power(biased: Value, like: Value, form: _Format) -> Value:
    """Build a power of two from its biased exponent."""
    return (biased << form.fraction_bits).convert("bitcast", like.type)


def _integers(x: Value, form: _Format) -> Value:
    return x.each("bitcast", ir.IntType(form.bits))


def _at_most(x: Value, limit: float) -> Value:
    """Clamp x from above, in a way that keeps NaN."""
    return (x > limit).select(limit, x)


def _at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value.multiply_add(x, coefficient)
    return value
