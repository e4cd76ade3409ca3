"""Calls in BLAS's column-major terms: MKL_VERBOSE logs, and PyTorch's TunableOp files."""

import re
from functools import lru_cache

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

from ..tally import SkippedError

_MKL_CALL = re.compile(r"MKL_VERBOSE\s+(\w+)\(([^)]*)(\)?)", re.IGNORECASE)
_MKL_TYPES = {"SGEMM": "f32", "DGEMM": "f64", "GEMM_BF16BF16F32": "bf16", "SGEMV": "f32", "DGEMV": "f64"}

_SEPARATOR = r"""["']?\s*[,;\t|]\s*["']?"""
_TUNABLE_ROW = re.compile(rf"""["']?(\w*?)TunableOp_(\w+)(?:{_SEPARATOR}([^,;\t|"']*))?""", re.IGNORECASE)
_TUNABLE_SIZES = re.compile(r"([nt])([nt])_(\d+)_(\d+)_(\d+)(?:_b_(\d+))?(?:_ld(?:_\d+){3})?")
_TUNABLE_OPERATIONS = {"gemm": "", "gemmstridedbatched": "", "gemmandbias": ":bias"}
_TUNABLE_TYPES = {"float": "f32", "tf32": "f32", "double": "f64", "bfloat16": "bf16"}


def mkl_call(line: str) -> Workload | None:
    """The workload of one line of the log, or None if the line is a banner."""
    match = _MKL_CALL.search(line)
    if not match:
        return None
    routine, arguments = match[1].upper(), match[2].split(",")
    base = routine.removesuffix("_BATCH_STRIDED")
    if base not in _MKL_TYPES or (base != routine and "GEMV" in base):
        only_addresses = routine.endswith("GEMM_BATCH")
        raise SkippedError(f"MKL's {routine[:40]}" + (", which logs only addresses" if only_addresses else ""))
    if not match[3] or len(arguments) < 11:
        raise SpecError(f"the call of {routine} is cut short")
    if "GEMV" in base:
        # Read row-major, the matrix is `columns` by `rows`.
        flag, rows, columns = arguments[:3]
        sizes = (rows, "1", columns) if flag.strip().upper() == "N" else ("1", columns, rows)
        return _row_major("N", "N", *sizes, "1", _MKL_TYPES[base])
    return _row_major(*arguments[:5], arguments[-1] if base != routine else "1", _MKL_TYPES[base])


def is_tunable_row(line: str) -> bool:
    return bool(_TUNABLE_ROW.match(line) or re.match(rf"""["']?Validator{_SEPARATOR}""", line, re.IGNORECASE))


def tunable_call(line: str) -> Workload | None:
    """The workload of one row, or None for a `Validator` row."""
    match = _TUNABLE_ROW.match(line)
    if not match:
        return None
    operation, type_name = match[1].lower(), match[2].rpartition("_")[0]
    if operation not in _TUNABLE_OPERATIONS or type_name.lower() not in _TUNABLE_TYPES:
        raise SkippedError(f"TunableOp's {match[1][:40]} in {type_name[:40]}")
    sizes = _TUNABLE_SIZES.fullmatch((match[3] or "").strip().lower())
    if not sizes:
        raise SpecError(f"expected sizes such as tn_160_48_96, but found {quote(match[3] or '')}")
    options = _TUNABLE_TYPES[type_name.lower()] + _TUNABLE_OPERATIONS[operation]
    return _row_major(*sizes.groups("1"), options)


@lru_cache(maxsize=4096)
def _row_major(first: str, second: str, m: str, n: str, k: str, batch: str, options: str) -> Workload:
    """A column-major product is the row-major one with its operands swapped."""
    flags = {"ta": second.strip().upper(), "tb": first.strip().upper()}
    if not set(flags.values()) <= {"N", "T", "C"}:
        raise SpecError(f"expected the transpose flags N or T, but found {quote(first)} and {quote(second)}")
    if "0" in (m, n, k, batch):
        raise SkippedError("products with a size of 0")
    transposes = "".join(f":{name}" for name, flag in flags.items() if flag != "N")
    return parse_spec(f"matmul:{n}x{m}x{k}:batch={batch}:{options}{transposes}")
