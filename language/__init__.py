"""A block-level language for kernels of your own. docs/language.md is the guide.

import tilewright.language as tl

@tl.kernel(grid=lambda x, BLOCK: tl.cdiv(x.size, BLOCK), choices={"BLOCK": [1024, 4096]}, reference=np.add)
def add(x, y, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < x.size) + tl.load(y + at, at < x.size), at < x.size)
"""

from ..ir.dtypes import BF16 as bfloat16
from ..ir.dtypes import BOOL as int1
from ..ir.dtypes import F16 as float16
from ..ir.dtypes import F32 as float32
from ..ir.dtypes import F64 as float64
from ..ir.dtypes import INT8 as int8
from ..ir.dtypes import INT16 as int16
from ..ir.dtypes import INT32 as int32
from ..ir.dtypes import INT64 as int64
from ..ir.dtypes import UINT8 as uint8
from ..ir.dtypes import UINT16 as uint16
from ..ir.dtypes import UINT32 as uint32
from ..ir.dtypes import UINT64 as uint64
from .definition import constexpr, kernel
from .functions import (
    abs,
    ceil,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from .interpreter import range, static_range
from .operations import (
    arange,
    argmax,
    argmin,
    cdiv,
    dot,
    full,
    load,
    max,
    min,
    next_power_of_2,
    num_programs,
    program_id,
    static_assert,
    store,
    sum,
    trans,
    zeros,
)

__all__ = [
    *("kernel", "constexpr", "program_id", "num_programs", "range", "static_range", "static_assert"),
    *("arange", "zeros", "full", "load", "store", "trans", "dot", "sum", "max", "min", "argmax", "argmin"),
    *("where", "maximum", "minimum", "clamp", "abs", "floor", "ceil", "fma", "sqrt", "rsqrt", "exp", "exp2"),
    *("log", "log2", "sin", "cos", "tanh", "erf", "sigmoid", "cdiv", "next_power_of_2"),
    *("float16", "bfloat16", "float32", "float64", "int1", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
]
