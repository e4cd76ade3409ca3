"""oneDNN's post-ops, as the epilogue of a workload.

Each function is spelled as the compiler spells the same function from PyTorch. A workload from a log then has the
same key as the layer that it came from.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

from tilewright.ir.dtypes import DType
from tilewright.ir.errors import SpecError, quote

from ...tally import SkippedError

_FUNCTIONS = {
    "abs": "abs({x})",
    "exp": "exp({x})",
    "gelu_erf": "gelu({x})",
    "gelu_tanh": "{x}*0.5*(tanh(({x}+{x}*{x}*{x}*0.044715)*0.7978845608028654)+1)",
    "log": "log({x})",
    "logistic": "1/(exp(-{x})+1)",
    "mish": "{x}*tanh(where(20<{x},{x},log1p(exp({x}))))",
    "round": "round({x})",
    "sqrt": "sqrt({x})",
    "square": "{x}*{x}",
    "tanh": "tanh({x})",
}
_OLD_NAMES = {"gelu": "gelu_tanh", "clip_v2": "clip", "brelu": "bounded_relu", "srelu": "soft_relu"}
_BINARY = {
    "add": "{x}+{y}",
    "sub": "{x}-{y}",
    "mul": "{x}*{y}",
    "div": "{x}/{y}",
    "max": "maximum({x},{y})",
    "min": "minimum({x},{y})",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "select")
_MAX_STEPS = 9


class Epilogue:
    """The steps that follow a product, built up one post-op at a time."""

    def __init__(self, dtype: DType, long_axes: frozenset[int], column_axis: int) -> None:
        """`long_axes` are the result's axes that have more than one element. A bias varies along `column_axis`."""
        self._dtype, self._long_axes, self._column_axis = dtype, long_axes, column_axis
        self._steps: list[str] = []
        self._inputs: Counter[str] = Counter()

    @property
    def option(self) -> str:
        """As a spec writes it, with its colon."""
        if not self._steps:
            return ""
        named = [f"t{number}={step}" for number, step in enumerate(self._steps[:-1])]
        return ":epilogue=" + ";".join([*named, self._steps[-1]])

    def add_bias(self, mask: str) -> None:
        self._steps.append(f"{self._latest}+{self._input(mask, 'a bias')}")

    def add_post_ops(self, text: str) -> None:
        """Post-ops are joined by `+`, or by `;` in old versions. The `+` of a number such as 1e+06 joins nothing."""
        for post_op in filter(None, re.split(r";|\+(?![0-9])", text.strip("'\"").lower())):
            name, *parameters = post_op.split(":")
            step = self._step(name.removeprefix("eltwise_").removeprefix("binary_"), parameters)
            if step is None or len(self._steps) == _MAX_STEPS:
                raise SkippedError(f"oneDNN calls with the post-op {post_op[:60]}")
            if not self._dtype.is_real and not re.fullmatch(r"relu\(\w+\)|\w+\+[a-z]\w+", step):
                raise SkippedError(f"oneDNN calls in {self._dtype} with the post-op {name[:60]}")
            self._steps.append(step)

    @property
    def _latest(self) -> str:
        return f"t{len(self._steps) - 1}" if self._steps else "sum"

    def _step(self, name: str, parameters: Sequence[str]) -> str | None:
        if name in _BINARY:
            # The parameters are the other operand's type, then its mask.
            mask = parameters[1] if len(parameters) > 1 else "common"
            return _BINARY[name].format(x=self._latest, y=self._input(mask, f"the post-op {name}"))
        if name == "sum":
            scale, zero_point = _numbers(parameters, defaults=(1, 0))
            previous_result = self._input("per_tensor", "a sum")
            return None if zero_point else f"{self._latest}+{_scaled(previous_result, scale)}"
        if name.startswith(("dw", "prelu")) or name in _COMPARISONS:
            return None
        name = re.sub(r"_dst$|_use_dst_for_bwd$", "", name)
        alpha, beta, scale = _numbers(parameters, defaults=(0, 0, 1))
        function = _elementwise(_OLD_NAMES.get(name, name), self._latest, alpha, beta)
        return function if function is None or scale == 1 else f"({function})*{scale}"

    def _input(self, mask: str, what: str) -> str:
        """The name of a new input, which varies along those axes of the result whose bits are set in `mask`."""
        axes = set(self._long_axes)
        if re.fullmatch(r"[0-9]{1,5}", mask):
            varying = {axis for axis in axes if int(mask) >> axis & 1}
        else:
            policies = {"common": set(), "per_oc": {self._column_axis}, "per_tensor": axes}
            varying = policies.get(mask, {-1})
        if varying <= {self._column_axis}:
            role = "bias"
        elif varying == axes:
            role = "residual"
        else:
            raise SkippedError(f"oneDNN calls with {what} that is neither one row nor the result's size")
        self._inputs[role] += 1
        return role if self._inputs[role] == 1 else f"{role}{self._inputs[role]}"


def _elementwise(name: str, x: str, alpha: float, beta: float) -> str | None:
    """A function of `x`, with oneDNN's two parameters."""
    match name:
        case "relu":
            return f"where(0<{x},{x},{x}*{alpha})" if alpha else f"relu({x})"
        case "elu":
            return f"where(0<{x},{x},{_scaled(f'expm1({x})', alpha)})"
        case "bounded_relu":
            return _clipped(x, 0, alpha)
        case "clip":
            return _clipped(x, alpha, beta)
        case "linear":
            return _scaled(x, alpha) + (f"+{beta}" if beta else "")
        case "swish":
            return f"{x}/(exp(-{_scaled(x, alpha)})+1)"
        case "soft_relu" if alpha in (0, 1):  # Before version 3 it had no parameter.
            return f"where(20<{x},{x},log1p(exp({x})))"
        case "hardsigmoid" | "hardswish":
            factor = f"{x}*" if name == "hardswish" else ""
            # The log rounds 1/6 to six digits. Before version 3 the usual parameters were implied.
            is_usual = (alpha, beta) == (0, 0) or (math.isclose(alpha, 1 / 6, rel_tol=1e-3) and beta == 0.5)
            gate = f"{_clipped(f'{x}+3', 0, 6)}/6" if is_usual else _clipped(f"{x}*{alpha}+{beta}", 0, 1)
            return factor + gate
    return _FUNCTIONS[name].format(x=x) if name in _FUNCTIONS else None


def _clipped(x: str, low: float, high: float) -> str:
    raised = f"maximum({x},{low})" if low else f"relu({x})"
    return f"minimum({raised},{high})"


def _scaled(x: str, factor: float) -> str:
    return x if factor == 1 else f"({x}*{factor})"


def _numbers(parameters: Sequence[str], defaults: Sequence[float]) -> list[float]:
    """As many parameters as there are defaults. oneDNN leaves out those at the end that have their default."""
    given = parameters[: len(defaults)]
    try:
        return [*map(float, given), *defaults[len(given) :]]
    except ValueError:
        raise SpecError(f"a post-op's parameters must be numbers, not {quote(':'.join(given))}") from None
