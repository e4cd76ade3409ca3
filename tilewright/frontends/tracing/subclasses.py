"""Refusing arrays that mean more than their elements, since a graph would only keep the elements."""

from functools import lru_cache

import numpy as np

from tilewright.ir.errors import GraphError

_HARMLESS = {
    *("__new__", "__init__", "__init_subclass__", "__class_getitem__", "__doc__", "__repr__", "__str__", "__format__"),
    *("__array_finalize__", "__array_priority__", "__reduce__", "__reduce_ex__", "__setstate__", "__hash__"),
}
"""A subclass may replace these attributes of an array and still compute the same numbers."""


def refuse_other_meanings(value: object) -> None:
    kind: type = type(value)
    if kind is np.ndarray or not _has_other_meaning(kind):
        return
    if isinstance(value, np.ma.MaskedArray):
        raise GraphError("a masked array cannot be traced, since its mask would be lost; use filled() and np.where")
    raise GraphError(
        f"a {kind.__name__} cannot be traced, since its own operations would be lost; convert it with "
        "np.asarray if its plain elements are what you mean"
    )


@lru_cache(maxsize=256)
def _has_other_meaning(kind: type) -> bool:
    if not issubclass(kind, np.ndarray):
        # Through these two methods, a type such as a pandas Series takes over the NumPy calls that it is given to.
        return hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")
    own_classes = [each for each in kind.__mro__ if each not in (np.memmap, np.ndarray, object)]
    replaced = {name for each in own_classes for name in vars(each)}.intersection(dir(np.ndarray))
    return bool(replaced - _HARMLESS)
