"""Values at the edges of each type, and comparing results down to the sign of a zero."""

import numpy as np

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def edges(dtype):
    if np.dtype(dtype).kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = [0, 1, 2, 3, 5, 7, 64, 127, 128, 200, 2**31 + 1, high - 1, high, -1, -2, -7, low + 1, low]
        return np.array([each for each in dict.fromkeys(numbers) if low <= each <= high], dtype)
    info = np.finfo(dtype)
    sizes = np.array([0, info.tiny * 4, 0.1, 0.5, 1, 2, 2.5, 3, 1000, info.max / 4, np.inf], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def pairs(dtype):
    """Two arrays that together hold every pair of edges."""
    return tuple(each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype)))


def out_of_range(dtype):
    sizes = [0.9, 3.7, 200, 300, 40000, 70000, 2**31, 3e9, 5e9, 2**63, 1e19, 2**64, 1e30, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-each for each in sizes), np.nan], float).astype(dtype)


def assert_same(results, expected, ulps=0, zero_signs=True):
    """Each result has the expected type, shape and values. Floats may be off by `ulps` in their last place."""
    for place, (result, wanted) in enumerate(zip(results, map(np.asarray, expected), strict=True)):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), f"result {place}"
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted, err_msg=f"result {place}")
            continue
        info = np.finfo(wanted.dtype)
        tolerances = {"rtol": ulps * float(info.eps), "atol": ulps * float(info.smallest_subnormal)}
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), **tolerances, err_msg=f"result {place}")
        zeros = (wanted == 0) & (result == 0) & zero_signs
        np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(wanted[zeros]), f"result {place}")
