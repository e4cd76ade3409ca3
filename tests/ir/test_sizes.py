import itertools
import operator
import pickle
import random

import pytest

from tilewright.ir import sizes
from tilewright.ir.errors import SpecError
from tilewright.ir.size_text import parse_size
from tilewright.ir.sizes import Symbol, UndecidedError, exact_quotient, greatest, least, value_of

SYMBOLS = B, S, P = Symbol("b", 1, 3), Symbol("s", 1, 9), Symbol("p", 0, 4)
b, s, p = (each.size for each in SYMBOLS)


def test_equal_sizes_are_equal_however_they_were_computed():
    assert b * (s + p) == p * b + s * b
    assert hash((s + 1) * (s - 1)) == hash(s * s - 1)
    assert type(s + p - s - p) is int
    assert b * (s + p) * 384 // ((s + p) * 12) == 32 * b
    assert (b * s - 1) // s == b - 1
    assert ((s + 1) // 2 + 1) // 2 == (s + 3) // 4
    assert exact_quotient(b * s + 1, s) is None


def test_an_ordering_is_answered_only_where_the_ranges_decide_it():
    assert s <= b * s < 28
    assert sizes.minimum(s, 4) <= s
    assert 2 * (s // 2) <= s
    with pytest.raises(UndecidedError, match=r"s in 1\.\.9"):
        max(s, 4)
    with pytest.raises(UndecidedError, match="needs the size s at compile time"):
        range(s)


def test_random_sizes_keep_their_values_bounds_and_spellings():
    rng = random.Random(0)
    steps = [operator.add, operator.sub, operator.mul, sizes.minimum, sizes.maximum, operator.floordiv, operator.mod]
    points = [dict(zip("bsp", each, strict=True)) for each in itertools.product((1, 3), (1, 2, 5, 9), (0, 1, 4))]

    def grow(depth):
        if not depth:
            leaf = rng.choice([b, s, p, 1, 2, 3, 4])
            return leaf, [value_of(leaf, each) for each in points]
        step = rng.choice(steps)
        (left, xs), (right, ys) = grow(depth - 1), grow(rng.randrange(depth))
        if step in steps[-2:] and least(right) < 1:
            return left, xs
        return step(left, right), list(map(step, xs, ys))

    for _ in range(150):
        size, expected = grow(3)
        assert [value_of(size, each) for each in points] == expected, size
        assert least(size) <= min(expected) <= max(expected) <= greatest(size), size
        assert parse_size(str(size), SYMBOLS) == size == pickle.loads(pickle.dumps(size))


@pytest.mark.parametrize("text", ["t", "s/2", "s+", "1.5", "__import__('os')"])
def test_other_text_is_no_size(text):
    with pytest.raises(SpecError):
        parse_size(text, SYMBOLS)
