"""The files of PyTorch's TunableOp, which list each product once, in BLAS's column-major terms.

A row is an operation and its sizes. A file of results adds the chosen routine and its time in milliseconds.
"""

import re

from tilewright.ir.errors import SpecError, quote

from ..tally import SkippedError, Tally
from .calls import BatchAxis, Call, column_major_call, operand_type

_SEPARATOR = re.compile(r"""["']?\s*[,;\t|]\s*["']?""")
_OPERATION = re.compile(r"""["']?(?P<kind>\w*?)TunableOp_(?P<type>[\w:<>]+)""", re.IGNORECASE)
_VALIDATOR = re.compile(rf"""["']?Validator{_SEPARATOR.pattern}""", re.IGNORECASE)
_SIZES = re.compile(
    r"(?P<transa>[nt])(?P<transb>[nt])_(?P<m>\d{1,19})_(?P<n>\d{1,19})_(?P<k>\d{1,19})"
    r"(?:_b_(?P<batch>\d{1,19}))?(?:_ld(?:_\d+){3})?"
)
_MILLISECONDS = re.compile(r"[0-9]{1,12}(?:[.,][0-9]+)?(?:e-[0-9]{1,2})?", re.IGNORECASE)
_OPTIONS_OF_KIND = {"gemm": "", "gemmstridedbatched": "", "gemmandbias": ":bias"}


def is_row(line: str) -> bool:
    return bool(_OPERATION.match(line) or _VALIDATOR.match(line))


def read_row(line: str, tally: Tally) -> None:
    """Count the product of a row. A `Validator` row only gives a version."""
    operation = _OPERATION.match(line)
    if not operation:
        return
    _, sizes, _, rest, *_ = (*_SEPARATOR.split(line, maxsplit=3), "", "", "")
    time = _MILLISECONDS.match(rest)
    seconds = float(time[0].replace(",", ".")) / 1000 if time else None
    try:
        call = _call(operation, sizes.strip("\"' "), line)
    except SkippedError as skipped:
        tally.skip(str(skipped), seconds=seconds)
    else:
        # The file does not say how often the program makes this call.
        tally.add(call.workload, None if call.repeats == 1 else call.repeats, seconds=seconds)


def _call(operation: re.Match[str], sizes_text: str, line: str) -> Call:
    type_name = operation["type"].rpartition("_")[0]  # The last part repeats the transpose flags.
    dtype = operand_type("f32" if type_name.lower() == "tf32" else type_name)
    options = _OPTIONS_OF_KIND.get(operation["kind"].lower())
    if dtype is None or options is None:
        raise SkippedError(f"TunableOp's {operation['kind'][:40]} in {type_name[:60]}")
    found = _SIZES.fullmatch(sizes_text.lower())
    if not found:
        raise SpecError(f"expected sizes such as tn_160_48_96, but found {quote(sizes_text)}")
    sizes = (int(found["m"]), int(found["n"]), int(found["k"]))
    # The strides appear only under PYTORCH_TUNABLEOP_BLAS_LOG=1.
    batch_axis = BatchAxis(int(found["batch"] or 1), "stride_a: 0," in line, "stride_b: 0," in line)
    return column_major_call((found["transa"], found["transb"]), sizes, batch_axis, f"{dtype}{options}")
