"""Traced code gives what NumPy gives at the edges of its types and rules, or is refused."""

import ml_dtypes
import numpy as np
import pytest
from helpers import seeds
from special import INTEGERS, assert_same, edges, out_of_range, pairs

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::PendingDeprecationWarning")
thorough = pytest.mark.thorough


def same_as_numpy(function, *arguments, **options):
    assert_same(tw.jit(function, threads=1)(*arguments), function(*arguments), **options)


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=thorough), pytest.param("f2", marks=thorough)])
def test_arithmetic_keeps_infinities_nans_and_the_signs_of_zeros(dtype):
    def exact(x, y):
        return x // y, x % y, np.fmod(x, y), np.sign(x), np.trunc(x), np.round(x, -1), np.where(x <= 0, 0, x), x**0.5

    def rounded(x, y):
        return x**y, *(x**power for power in (-2, -1, 0, 2, 3, 4)), (-1.0) ** y, np.logaddexp(x, y)

    x, y = pairs(dtype)
    same_as_numpy(exact, x, y)
    same_as_numpy(rounded, x, y, ulps=4)
    same_as_numpy(lambda x, y: (np.maximum(x, y), np.minimum(x, y), np.clip(x, -1, y)), x, y, zero_signs=False)
    if dtype != "f2":  # There NumPy's own loops disagree with each other.
        same_as_numpy(lambda x: (np.maximum(x, 0), np.where(x < 0, -0.0, x), np.power(x, 0.5)), x)


@pytest.mark.parametrize("dtype", [x if x == "int32" else pytest.param(x, marks=thorough) for x in INTEGERS])
def test_integers_divide_by_zero_and_wrap(dtype):
    def function(x, y):
        powers = [x**power for power in (0, 1, 5, 127, min(128, np.iinfo(dtype).max), np.iinfo(dtype).max)]
        return x // y, x % y, np.fmod(x, y), np.reciprocal(x), x << y, x >> y, x ** np.maximum(y, 0), *powers

    same_as_numpy(function, *pairs(dtype))


def test_a_negative_power_of_an_integer_is_an_error():
    x = np.arange(3)
    for function in (lambda x: x**-1, lambda x: x ** (x - 1)):
        with pytest.raises(tw.Error, match="negative power"):
            tw.jit(function)(x)


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=thorough), pytest.param("f2", marks=thorough)])
def test_floats_out_of_range_convert_as_in_numpy(dtype):
    x = out_of_range(dtype)
    results = tw.jit(lambda x: [x.astype(each) for each in INTEGERS], threads=1)(x)
    # NumPy's vector loop for uint32 disagrees with its scalar one, so each element is converted alone.
    assert_same(results, [np.concatenate([one.astype(each) for one in x[:, None]]) for each in INTEGERS])


def test_a_double_is_rounded_to_a_half_only_once():
    ties = np.concatenate([1 + np.arange(1, 64, 2) * 2.0**-11, [2.0**-25, 65520]])
    x = np.concatenate([sign * ties * (1 + nudge) for sign in (1, -1) for nudge in (-1e-12, 0, 1e-12)] + [edges("f8")])
    same_as_numpy(lambda x: [x.astype(np.float16)], x)


def test_types_are_promoted_as_in_numpy():
    def function(half, single, brain):
        mixed = half + single, half * 0.1, half * np.float32(0.1), brain + single, np.where(half > 0, half, single)
        return *mixed, np.dot(single, 0.1), np.einsum("i,", half, 0.1), np.tensordot(half, 3, 0), half[:2] @ single[:2]

    same_as_numpy(function, np.float16([1, -2, 3]), np.float32([1e-3, 1e6, 0.1]), np.ones(3, ml_dtypes.bfloat16))


def test_sums_of_halves_are_kept_in_f32():
    def function(x, signs):
        terms = x * signs
        return x.mean(), terms.sum(), x @ signs, np.einsum("i,j,j", x, signs, signs / 4096), np.einsum("i,j", x, signs)

    x, signs = np.full(4, 40000, np.float16), np.float16([1, 1, -1, -1])
    assert_same(tw.jit(function)(x, signs), [each.astype("e") for each in function(x.astype("d"), signs.astype("d"))])


class Doubling(np.ndarray):
    def __add__(self, other):
        return np.asarray(self) * 2 + other


class Foreign:
    def __array__(self, dtype=None, copy=None):
        return np.ones((2, 2))

    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


SQUARE = np.arange(4.0).reshape(2, 2)
MASKED = np.ma.array(SQUARE, mask=[[0, 1], [0, 0]])
USES = [
    lambda x, other: x * other,
    lambda x, other: other * x,
    lambda x, other: np.concatenate([x, other]),
    lambda x, other: np.where(x > 0, other, x),
    lambda x, other: np.einsum("ij,jk", x, other),
    lambda x, other: tw.take(other, x.argmax(0)),
    lambda x, other: (x, other),
]


@pytest.mark.parametrize("make", [MASKED.copy, lambda: np.matrix(SQUARE), lambda: SQUARE.view(Doubling), Foreign])
def test_an_array_that_means_more_than_its_elements_is_refused(make):
    other, square = make(), tw.jit(lambda x: x * x)
    for use in USES:
        with pytest.raises(tw.Error):
            tw.jit(lambda x, use=use: use(x, other))(SQUARE)
    square(SQUARE)  # What was compiled for a plain array must not serve the other one.
    with pytest.raises(tw.Error):
        square(other)
    with pytest.raises(tw.Error):
        tw.compile(lambda x: x * x, inputs=(other,))(other)


def test_a_subclass_that_only_adds_to_an_array_is_traced(tmp_path):
    class Labelled(np.ndarray):
        def __array_finalize__(self, source):
            self.label = getattr(source, "label", "")

    np.save(tmp_path / "w.npy", SQUARE)
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r")
    same_as_numpy(lambda x: [x @ mapped], SQUARE.view(Labelled))


def test_bools_are_numbers_in_take_and_a_mask_between_brackets():
    flags = np.array([True, False, True])
    same_as_numpy(lambda x: (np.take(x, flags), x.take(x > 0), tw.take(SQUARE, x > 0), x[flags]), np.arange(3.0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 0, ..., [1, 0]],
        lambda x: np.take_along_axis(x, x > 0, 0),
        lambda x: x[np.array([True, False, True])],
        lambda x: np.add(x.sum(), 1, out=x.max()),
    ],
)
def test_what_numpy_would_read_otherwise_is_refused(function):
    with pytest.raises(tw.Error):
        tw.jit(function)(np.ones((2, 2, 2)))


def test_an_array_of_no_dimensions_changes_in_place_and_a_scalar_does_not():
    def function(x):
        array = alias = np.zeros_like(x.sum())
        scalar = before = x[0, 1]
        array += 1
        scalar += 1
        target = np.ones_like(scalar)
        np.multiply(scalar, 3, out=target)
        return alias, before, scalar, target

    same_as_numpy(function, SQUARE)


def test_code_that_tests_for_an_array_takes_numpys_branch():
    def function(x):
        values = x, x * 2, x[0], x.sum(), x[0, 0, ...], x[x[0].argmax()]
        tests = (lambda v: isinstance(v, np.ndarray), lambda v: isinstance(v, np.floating), np.isscalar)
        return [value + 1 if test(value) else value for value in values for test in tests]

    same_as_numpy(function, SQUARE)


def test_a_constant_that_changes_while_tracing_is_read_again():
    def function(x):
        zeros = np.zeros(2)
        first = x / zeros
        np.negative(zeros, out=zeros)
        return first, x / zeros

    same_as_numpy(function, np.ones(2))


@seeds(4)
def test_einsum_gives_numpys_values_in_an_order_as_cheap_as_numpys_best(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(3, 5)
    sizes = dict(zip("abcde", rng.choice([2, 9, 40], 5), strict=True))
    terms = ["abcde"[place : place + 2] for place in rng.permutation(count)]
    equation = f"{','.join(terms)}->{rng.choice(['a', 'abcde'[count] + 'a'])}"
    operands = [rng.standard_normal([sizes[c] for c in term]) for term in terms]
    model = tw.compile(lambda *x: np.einsum(equation, *x), inputs=operands, threads=1)
    np.testing.assert_allclose(model(*operands), np.einsum(equation, *operands), atol=1e-9)
    report = np.einsum_path(equation, *operands, optimize=("optimal", 10**9))[1]
    assert model.flops <= 1.5 * float(report.partition("Optimized FLOP count:")[2].split()[0])
