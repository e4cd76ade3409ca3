"""A column-major call of BLAS as one of our row-major routines.

A column-major matrix is the row-major one's transpose. So the two factors of a product change places, and so do the
left with the right side and the upper with the lower triangle.
"""

import re
from collections.abc import Mapping

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import parse_spec
from tilewright.ir.update import Number

from ..tally import SkippedError
from .calls import Call

_LETTERS = {"trans": "NTC", "transa": "NTC", "transb": "NTC", "side": "LR", "uplo": "UL", "diag": "NU"}


def routine_call(operator: str, number: Number, arguments: Mapping[str, str]) -> Call:
    """`arguments` go by BLAS's names, in upper case. A batch of any routine but gemm is read as so many calls."""
    for name in arguments.keys() & _LETTERS.keys():
        if arguments[name] not in list(_LETTERS[name]):
            raise SpecError(f"{name} must be one of {', '.join(_LETTERS[name])}, not {quote(arguments[name])}")
    m, n, k, batch = (whole_number(name, arguments.get(name, "1")) for name in ("m", "n", "k", "batch"))
    if 0 in (m, n, k, batch):
        raise SkippedError("products with a size of 0")

    def is_given(name: str, letters: str) -> bool:
        return arguments.get(name, "?") in letters

    flags = {"right": is_given("side", "L"), "upper": is_given("uplo", "L"), "unit": is_given("diag", "U")}
    strides = {name: name for name in ("lda", "ldb", "ldc", "incx", "incy") if name in arguments}
    sizes, repeats = f"{n}x{m}", batch
    if operator == "gemm":
        flags |= {"ta": is_given("transb", "TC"), "conja": is_given("transb", "C")}
        flags |= {"tb": is_given("transa", "TC"), "conjb": is_given("transa", "C")}
        strides |= {"lda": "ldb", "ldb": "lda"}
        sizes, repeats = f"{n}x{m}x{k}:batch={batch}", 1
    elif operator == "gemv":
        flags |= {"ta": is_given("trans", "N"), "conja": is_given("trans", "C")}
    elif "trans" in arguments:
        flags["ta"], sizes = is_given("trans", "N"), f"{n}x{k}"
    else:
        flags |= {"ta": is_given("transa", "TC"), "conja": is_given("transa", "C")}
    options = [name for name, is_set in flags.items() if is_set]
    options += [f"{ours}={whole_number(its, arguments[its].removeprefix('-'))}" for ours, its in strides.items()]
    return Call(parse_spec(":".join([operator, sizes, number.name, *options])), repeats)


def whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise SpecError(f"{name} must be a whole number, not {quote(text)}")
    return int(text)
