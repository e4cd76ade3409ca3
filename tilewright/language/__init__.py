"""A block-level language for kernels of your own. docs/language.md is the guide.

import tilewright.language as tl

@tl.kernel(grid=lambda x, BLOCK: tl.cdiv(x.size, BLOCK), choices={"BLOCK": [1024, 4096]}, reference=np.add)
def add(x, y, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < x.size) + tl.load(y + at, at < x.size), at < x.size)
"""

# fmt: off
# isort: skip_file
from tilewright.ir import dtypes as _types
from .definition import constexpr, kernel
from .functions import abs, ceil, clamp, cos, erf, exp, exp2, floor, fma, log, log2, maximum, minimum, rsqrt, sigmoid
from .functions import sin, sqrt, tanh, where
from .interpreter import range, static_range
from .operations import arange, argmax, argmin, cdiv, dot, full, load, max, min, next_power_of_2, num_programs
from .operations import program_id, static_assert, store, sum, trans, zeros

float16, bfloat16, float32, float64 = _types.F16, _types.BF16, _types.F32, _types.F64
int1, int8, int16, int32, int64 = _types.BOOL, _types.INT8, _types.INT16, _types.INT32, _types.INT64
uint8, uint16, uint32, uint64 = _types.UINT8, _types.UINT16, _types.UINT32, _types.UINT64

__all__ = [  # noqa: RUF022
    "kernel", "constexpr", "program_id", "num_programs", "range", "static_range", "static_assert",
    "arange", "zeros", "full", "load", "store", "trans", "dot", "sum", "max", "min", "argmax", "argmin",
    "where", "maximum", "minimum", "clamp", "abs", "floor", "ceil", "fma", "sqrt", "rsqrt", "exp", "exp2",
    "log", "log2", "sin", "cos", "tanh", "erf", "sigmoid", "cdiv", "next_power_of_2",
    "float16", "bfloat16", "float32", "float64", "int1", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64",
]
