"""The lines that MKL prints under MKL_VERBOSE=1. Each shows a routine's Fortran arguments, and then its time."""

import re
from functools import lru_cache

from tilewright.ir.dtypes import F16, F32, F64, DType
from tilewright.ir.errors import SpecError, quote
from tilewright.ir.routines import ROUTINES
from tilewright.ir.update import NUMBERS

from ..tally import SkippedError
from .calls import BatchAxis, Call, column_major_call, operand_type
from .routines import routine_call, whole_number

_BANNER = re.compile(r"oneMKL|Intel\(R\)|Detected", re.IGNORECASE)
_CALL = re.compile(r"(?P<routine>\w+)\((?P<arguments>[^)]*)(?P<end>\)?)", re.IGNORECASE)
_ADDRESS = re.compile(r"0x[0-9a-f]+", re.IGNORECASE)
_TIME = re.compile(r"\)\s+([0-9]{1,12}(?:[.,][0-9]+)?)(ns|us|ms|s)\b")
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}

# A routine has its type as a first letter, or as a suffix that names its operands' types and then its result's.
# The routines that end in _64 differ only in taking 64-bit integers.
_ROUTINE = re.compile(
    r"(?P<letter>[SDHCZ]?)(?P<operation>GEMM|GEMV|SYRK|HERK|SYMM|HEMM|TRMM|TRSM)"
    r"(?:_(?P<operands>[A-Z]+\d+)[A-Z]+\d+[A-Z]\d+)?"
    r"(?P<form>_BATCH_STRIDED|_BATCH|_COMPUTE)?(?:_64)?"
)
_TYPE_OF_LETTER = {"S": F32, "D": F64, "H": F16}

_INTEGER_GEMM = "transa transb offsetc m n k alpha a lda ao b ldb bo beta c ldc co"
_PARAMETERS = {
    "GEMM": "transa transb m n k alpha a lda b ldb beta c ldc",
    "GEMM_COMPUTE": "transa transb m n k a lda b ldb beta c ldc",
    "GEMM_BATCH_STRIDED": "transa transb m n k alpha a lda stridea b ldb strideb beta c ldc stridec batch",
    "GEMV": "trans m n alpha a lda x incx beta y incy",
    "GEMV_BATCH_STRIDED": "trans m n alpha a lda stridea x incx strideb beta y incy stridey batch",
    **dict.fromkeys(("SYRK", "HERK"), "uplo trans n k alpha a lda beta c ldc"),
    "SYRK_BATCH_STRIDED": "uplo trans n k alpha a lda stridea beta c ldc stridec batch",
    **dict.fromkeys(("SYMM", "HEMM"), "side uplo m n alpha a lda b ldb beta c ldc"),
    **dict.fromkeys(("TRMM", "TRSM"), "side uplo transa diag m n alpha a lda b ldb"),
    "TRSM_BATCH_STRIDED": "side uplo transa diag m n alpha a lda stridea b ldb strideb batch",
}


def logged_seconds(message: str) -> float | None:
    time = _TIME.search(message)
    return float(time[1].replace(",", ".")) * _SECONDS_PER_UNIT[time[2]] if time else None


def logged_call(message: str) -> Call | None:
    """The call in the text that follows MKL_VERBOSE, or None if that is a banner."""
    if _BANNER.match(message):
        return None
    match = _CALL.match(message)
    if not match:
        raise SpecError(f"{quote(message)} is not a whole call")
    # Addresses change from call to call. Without them, the calls in a long log are few enough to remember.
    arguments = _ADDRESS.sub("", match["arguments"]) if match["end"] else ""
    return _call(match["routine"].upper(), arguments)


@lru_cache(maxsize=4096)
def _call(routine: str, listed: str) -> Call:
    parts = _ROUTINE.fullmatch(routine)
    if parts and parts["form"] == "_BATCH":
        raise SkippedError(f"MKL's {routine[:40]}, which logs only addresses")
    parameters = _PARAMETERS.get(parts["operation"] + (parts["form"] or "")) if parts else None
    if parts and parameters:
        # A real gemm or gemv is read as a matmul, which is also what a model's products are.
        if parts["operation"] in ("GEMM", "GEMV") and (dtype := _operand_type(parts)):
            arguments = _arguments(routine, parameters if dtype.is_real else _INTEGER_GEMM, listed)
            return _gemv(arguments, dtype) if "trans" in arguments else _gemm(arguments, dtype)
        operator, number = parts["operation"].lower(), NUMBERS.get(parts["letter"].lower())
        if number and (number.is_complex or not ROUTINES[operator].needs_complex):
            return routine_call(operator, number, _arguments(routine, parameters, listed))
    raise SkippedError(f"MKL's {routine[:40]}")


def _arguments(routine: str, parameters: str, listed: str) -> dict[str, str]:
    names, values = parameters.split(), [value.strip().upper() for value in listed.split(",")]
    if len(values) < len(names):
        raise SpecError(f"the call of {routine} is cut short")
    return dict(zip(names, values, strict=False))


def _operand_type(routine: re.Match[str]) -> DType | None:
    return operand_type(routine["operands"]) if routine["operands"] else _TYPE_OF_LETTER.get(routine["letter"])


def _gemm(arguments: dict[str, str], dtype: DType) -> Call:
    # The flag P marks an operand that was packed beforehand. BLAS's first operand is our `b`, the weights.
    options = f"{dtype}:const" if arguments["transa"] == "P" else str(dtype)
    flags = (arguments["transa"].replace("P", "N"), arguments["transb"].replace("P", "N"))
    sizes = (_size(arguments, "m"), _size(arguments, "n"), _size(arguments, "k"))
    return column_major_call(flags, sizes, _batch_axis(arguments), options)


def _gemv(arguments: dict[str, str], dtype: DType) -> Call:
    """A product with one column. The matrix is read as it lies, so the vector goes before it or after it."""
    rows, columns, batch_axis = _size(arguments, "m"), _size(arguments, "n"), _batch_axis(arguments)
    if arguments["trans"] == "N":
        return column_major_call(("N", "N"), (rows, 1, columns), batch_axis, str(dtype))
    return column_major_call(("N", "N"), (1, columns, rows), batch_axis.swapped(), str(dtype))


def _batch_axis(arguments: dict[str, str]) -> BatchAxis:
    if "batch" not in arguments:
        return BatchAxis(1)
    return BatchAxis(_size(arguments, "batch"), arguments["stridea"] == "0", arguments["strideb"] == "0")


def _size(arguments: dict[str, str], name: str) -> int:
    return whole_number(name, arguments[name])
