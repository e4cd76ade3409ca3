"""How far a model's results lie from the exact ones."""

from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.ir.dtypes import Array, stored_dtype_of


def distance(results: Sequence[Array], exact: Sequence[Array]) -> float:
    """`norm(got - exact) / norm(exact)` for the worst float result of one call."""
    pairs = zip(results, exact, strict=True)
    return max((_of_one(got, wanted) for got, wanted in pairs if is_float(wanted)), default=0.0)


def is_float(array: Array) -> bool:
    return bool((dtype := stored_dtype_of(array)) and dtype.is_real)


def as_tuple(results: Array | Iterable[Array] | None) -> tuple[Array, ...]:
    """A model with one result gives it bare, and one with none gives None."""
    return (results,) if isinstance(results, np.ndarray) else tuple(results or ())


def _of_one(got: Array, exact: Array) -> float:
    """Where the exact result is not finite, as under a mask, the other must be the same."""
    got, exact = got.astype(np.float64), exact.astype(np.float64)
    finite = np.isfinite(exact)
    if not np.array_equal(got[~finite], exact[~finite], equal_nan=True):
        return np.inf
    with np.errstate(all="ignore"):
        # A BLAS would leave its threads spinning into the next timing, so these are no dot products.
        error, size = (np.sqrt(np.square(each).sum()) for each in (got[finite] - exact[finite], exact[finite]))
        return 0.0 if error == 0 else float(np.nan_to_num(error / size, nan=np.inf, posinf=np.inf))
