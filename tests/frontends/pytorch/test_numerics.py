"""Types, rounding and special values are those of eager PyTorch."""

import itertools
import math
import operator
from functools import partial

import pytest
from eager import F, agree, close, compiled, torch

import tilewright as tw

EXACTLY = {"rtol": 0, "atol": 0}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, -3, 2.5, 1e20, -1e20, math.inf, -math.inf, math.nan]

MIXING = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "less": operator.lt,
    "where": lambda a, b: torch.where(torch.arange(32) % 2 == 0, a, b),
    "maximum": torch.maximum,
    "remainder": torch.remainder,
    "truncating": partial(torch.div, rounding_mode="trunc"),
    "clamp": lambda a, b: torch.clamp(a, b, b * 2),
    "cat": lambda a, b: torch.cat([a.reshape(-1), b.reshape(-1)]),
    "in place": lambda a, b: (a.expand(32) * 1.0).add_(b),
}


def mixed_operands(dtype, others):
    operands = {"own": (torch.randn(32) * 3).to(dtype), "integers": torch.randint(200, 5000, (32,))}
    operands |= {str(other): (torch.randn(32) * 3).to(other) for other in others}
    return operands | {"no axes": torch.tensor(1.2345678, dtype=torch.float64)}


def mix(names, operands):
    def case(function, first, second):
        return lambda given: function(given[first], given[second])

    pairs = [pair for other in list(operands)[1:] for pair in (("own", other), (other, "own"))]
    agree({(name, *pair): case(MIXING[name], *pair) for name in names for pair in pairs}, operands, **EXACTLY)


def test_a_half_beside_another_type_is_promoted_and_rounded_as_in_pytorch():
    mix(["add", "mul"], mixed_operands(torch.bfloat16, [torch.float32]))


@pytest.mark.thorough
@pytest.mark.parametrize("half", FLOATS[:2], ids=str)
def test_every_kind_of_operator_promotes_as_in_pytorch(half):
    mix(list(MIXING), mixed_operands(half, [each for each in FLOATS[:3] if each != half]))


def test_python_numbers_are_rounded_to_a_half_except_by_products():
    cases = {
        "add": lambda x: x + 1.2345678,
        "overflowing add": lambda x: x * 1e4 + 70000,
        "mul": lambda x: x * 1.2345678,
        "div": lambda x: x / 70000,
        "equal": lambda x: x.round() * 0.1 == 0.1,
        "slope": lambda x: F.leaky_relu(x, 0.1234567),
    }
    agree(cases, torch.randn(64).half() * 3, **EXACTLY)


@pytest.mark.filterwarnings("ignore")
def test_autocast_that_is_switched_off_inside_stays_off():
    def partly(c, a):
        with torch.autocast("cpu", enabled=False):
            kept = torch.addbmm(c, a, a), (c @ c).add_(1)
        return *kept, c @ c

    c, a = torch.randn(4, 4), torch.randn(2, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(partly, fallback=True)(c, a), partly(c, a))


def test_reductions_neither_overflow_nor_lose_their_terms():
    cases = {
        "std": lambda large, offset, halves: torch.std_mean(large),
        "var": lambda large, offset, halves: (large / 30).repeat(99).var(),
        "running sum": lambda large, offset, halves: (large * 1e18).cumsum(0),
        "offset": lambda large, offset, halves: offset.var(0),
        "long sum": lambda large, offset, halves: (offset[0] * 1e-7).expand(1 << 18, 2).sum(0),
        "halves": lambda large, offset, halves: (halves.mean(), halves.std(), (halves / 9).norm(), halves.sum()),
    }
    halves = torch.tensor([6e4, 6e4, -6e4, -5e4]).half()
    agree(cases, torch.tensor([3e20, 2e20, -3e20]), torch.randn(500, 2) + 1e6, halves)


@pytest.mark.parametrize("source", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.thorough)], ids=str)
def test_floats_beyond_an_integer_type_convert_as_in_pytorch(source):
    edges = [sign * (2.0**bits + step) for bits in (7, 8, 15, 16, 31, 32, 63) for sign in (1, -1) for step in (-1, 300)]
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    cases = {str(dtype): (lambda x, dtype=dtype: x.to(dtype)) for dtype in integers}
    cases["of halves"] = lambda x: x.half().to(torch.int8)
    cases["by assignment"] = lambda x: torch.zeros_like(x, dtype=torch.uint8).copy_(x)
    agree(cases, torch.tensor([*SPECIAL, *edges], dtype=source), **EXACTLY)


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, torch.fmod, MIXING["truncating"]])
def test_integer_division_by_zero_raises_on_any_call(divide):
    x, run = torch.tensor([5, -7]), compiled(lambda x, y: divide(x, y))
    for divisors in ([0, 1], [2, -3], [2, 0]):
        y = torch.tensor(divisors)
        if y.all():
            close(run(x, y), divide(x, y))
            continue
        with pytest.raises(RuntimeError, match="ZeroDivisionError") as raised:
            run(x, y)
        assert isinstance(raised.value, tw.Error)


@pytest.mark.filterwarnings("ignore")
def test_a_constant_divisor_of_zero_raises_too():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x: x // 0, fallback=True)(torch.tensor([5]))
    with pytest.raises(tw.Error, match="by zero"):
        tw.compile(lambda x: x % 0, inputs=torch.tensor([5]))


def test_powers_and_quotients_of_special_values():
    cases = {
        "power": lambda a, b: a**b,
        "negative base": lambda a, b: ((-1.0) ** b, (-2) ** torch.arange(5)),
        "roots": lambda a, b: (a**0.5, a**-0.5, a ** torch.tensor(0.5)),
        "floor": lambda a, b: (a // b, 1 / (a // b)),
        "wrapping": lambda a, b: torch.arange(-3, 4) ** 130,
    }
    agree(cases, *torch.tensor(list(itertools.product(SPECIAL, repeat=2))).t().contiguous())


@pytest.mark.parametrize(("queries", "keys"), [(1, 8), (3, 5), (9, 20), (12, 7)])
def test_a_nan_in_a_key_reaches_the_same_queries_as_in_pytorch(queries, keys):
    cases = {
        "causal": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "masked": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
    }
    q, k, v = (torch.randn(1, 2, tokens, 8) for tokens in (queries, keys, keys))
    k[:, 0, -1] = math.nan
    agree(cases, q, k, v, (torch.arange(keys) < keys - 1).expand(queries, keys))
