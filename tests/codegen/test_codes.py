"""Rounding to the narrow integers of quantised tensors, in loop nests and in epilogues."""

import numpy as np
import pytest
from helpers import RUNNABLE

import tilewright as tw
from tilewright.ir.dtypes import DTYPES
from tilewright.ir.evaluate import convert

_LARGE = [2.0**power * sign for power in (15, 16, 22, 23, 24, 31, 32, 100, np.inf) for sign in (1, -1)]
STEPS = np.array([*np.arange(-260, 260, 6.5), 0.49999997, -0.5, 126.5, 127.5, 254.5, 255.5, np.nan, *_LARGE], "f")


@pytest.mark.parametrize(("name", "zero"), [("uint8", 0), ("uint8", 131), ("int8", -3), ("int16", 7)])
def test_codes_round_to_even_and_saturate_for_every_float(name, zero):
    expected, count = convert(np.rint(STEPS) + np.float32(zero), DTYPES[name]), len(STEPS)
    for target in (RUNNABLE[0], RUNNABLE[zero % len(RUNNABLE) - 1]):
        nest = tw.compile(f"loops:{count}:x=f32[{count}]:out={name}(round(x[i])+{zero})", target=str(target))
        np.testing.assert_array_equal(nest(STEPS), expected)
        options = f"int8:bias=f32:scalar=int16:epilogue={name}(round(f32(sum)*bias)+f32(scalar))"
        product = tw.compile(f"matmul:3x{count}x1:{options}", target=str(target))
        found = product(np.ones((3, 1), "i1"), np.ones((1, count), "i1"), STEPS, np.int16(zero))
        np.testing.assert_array_equal(found, np.tile(expected, (3, 1)))
