"""Importing this module fills the tracer's tables of NumPy's functions."""

from . import complex_numbers, fourier, indexing, numerics, products, reductions, searching, shapes, ufuncs  # noqa: F401
